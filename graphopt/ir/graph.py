"""Nodes, graphs, and the two ways to change a graph: `rewrite` and `replace`."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from graphopt.ir.sizes import Shape, Size, plain, symbols_in


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for part in value:
            yield from leaves(part)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    return tuple(map_leaves(function, part) for part in value) if isinstance(value, tuple | list) else function(value)


@dataclass(eq=False, repr=False)
class Node:
    """One tensor: `op(*args, **attrs)`. Passes make new nodes and never change one."""

    op: str
    args: tuple[Any, ...]  # nodes, numbers, sizes, None, and tuples of those
    shape: Shape
    dtype: torch.dtype
    attrs: Mapping[str, Any] = field(default_factory=dict)  # never nodes
    origin: str = ""  # the path of the module that it came from

    def __post_init__(self) -> None:
        self.shape = tuple(map(plain, self.shape))

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        return tuple(leaf for leaf in leaves(self.args) if isinstance(leaf, Node))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def tensor(self) -> torch.Tensor:
        """A constant's value."""
        return self.attrs["value"]

    @property
    def symbols(self) -> list[Size]:
        return symbols_in(leaves((self.shape, self.args, tuple(self.attrs.values()))))

    def but(self, **changes: Any) -> Node:
        return dataclasses.replace(self, **changes)

    def with_operands(self, function: Callable[[Node], Node]) -> Node:
        changed = {operand: function(operand) for operand in self.operands}
        if all(old is new for old, new in changed.items()):
            return self
        return self.but(args=map_leaves(lambda arg: changed[arg] if isinstance(arg, Node) else arg, self.args))

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}" + (f" in {self.origin}" if self.origin else "")


def ancestry(
    roots: Iterable[Node], operands: Callable[[Node], Iterable[Node]] = lambda node: node.operands
) -> list[Node]:
    """The roots and all that they read, each node after its operands."""
    order, seen = [], set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        node, pending = stack[-1]
        if (operand := next(pending, None)) is None:
            stack.pop()
            if node is not None:
                order.append(node)
        elif operand not in seen:
            seen.add(operand)
            stack.append((operand, iter(operands(operand))))
    return order


class Interner:
    """Maps nodes that compute the same thing in the same way to one node."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Node] = {}
        self._shared: dict[Node, Node] = {}

    def __call__(self, root: Node) -> Node:
        for node in ancestry([root], lambda node: () if node in self._shared else node.operands):
            if node not in self._shared:
                rebuilt = node.with_operands(self._shared.__getitem__)
                shared = self._by_key.setdefault(self._key(rebuilt), rebuilt)
                self._shared[node] = self._shared[shared] = shared
        return self._shared[root]

    @staticmethod
    def _key(node: Node) -> Hashable:
        if node.op == "constant":
            content = node.tensor.numpy().tobytes() if node.tensor.numel() <= 4096 else id(node.tensor)
            return node.shape, node.dtype, content
        args = map_leaves(lambda arg: arg if isinstance(arg, Node) else repr(arg), node.args)
        return node.op, args, node.shape, node.dtype, tuple(sorted(node.attrs.items()))


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """What the outputs read is the graph, so dead nodes need no removing."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    limits: Mapping[Size, int] = field(default_factory=dict)  # the largest value of each input's symbols

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestry((*self.inputs, *self.outputs))

    @cached_property
    def users(self) -> Mapping[Node, list[Node | None]]:
        """The readers of each node. None stands for the caller, who reads the outputs."""
        users: dict[Node, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
        for output in self.outputs:
            users[output].append(None)
        return users

    def find(self, *ops: str) -> list[Node]:
        return [node for node in self.nodes if node.op in ops]

    def with_outputs(self, outputs: Iterable[Node]) -> Graph:
        return dataclasses.replace(self, outputs=tuple(outputs))

    def rewrite(self, rule: Callable[[Node], Node | None]) -> Graph:
        """Offers each node, its operands already rewritten, to `rule`, which returns a replacement or None."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            rebuilt = node.with_operands(new.__getitem__)
            new[node] = rebuilt if node.op == "input" else inherit(rule(rebuilt) or rebuilt, node.origin)
        return self.with_outputs(new[output] for output in self.outputs)

    def replace(self, replacements: Mapping[Node, Node]) -> Graph:
        """Swaps nodes for expressions over this graph's other nodes. For rules that must know a node's users."""
        new: dict[Node, Node] = {}
        for old, replacement in replacements.items():
            inherit(replacement, old.origin)

        def sources(node: Node) -> tuple[Node, ...]:
            return (replacements[node],) if node in replacements else node.operands

        for node in ancestry(self.outputs, sources):
            new[node] = new[replacements[node]] if node in replacements else node.with_operands(new.__getitem__)
        return self.with_outputs(new[output] for output in self.outputs)

    def __str__(self) -> str:
        from graphopt.ir.text import to_text

        return to_text(self)


def rewired(root: Node, old: Node, new: Node) -> Node:
    """An expression over `old`, as one over `new`."""
    twins = {old: new}
    for node in ancestry([root], lambda node: () if node is old else node.operands):
        twins[node] = twins.get(node) or node.with_operands(twins.__getitem__)
    return twins[root]


def named(nodes: Iterable[Node]) -> dict[str, Node]:
    """Each under its origin, with a number if an earlier one has that too."""
    found, counts = {}, Counter[str]()
    for node in nodes:
        counts[node.origin] += 1
        found[node.origin + (f"#{counts[node.origin]}" if counts[node.origin] > 1 else "")] = node
    return found


def inherit(root: Node, origin: str) -> Node:
    """Gives an origin to the nodes that a rule has just made."""
    if origin:
        for node in ancestry([root], lambda node: () if node.origin else node.operands):
            if not node.origin and node.op != "input":
                node.origin = origin
    return root
