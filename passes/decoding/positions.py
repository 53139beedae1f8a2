"""What a model works out from positions alone, such as rotary angles and biases, for a few positions only.

f(arange(length))[positions] -> f(positions)
"""

from collections.abc import Mapping
from typing import Any

from graphopt.ir import Node, Size, build
from graphopt.ir.build import reshape, resized
from graphopt.ir.graph import leaves, map_leaves
from graphopt.ir.ops import ELEMENTWISE, REDUCTIONS, VIEWS
from graphopt.ir.sizes import is_symbolic, plain, product, symbols_in

_ALONG_ONE_AXIS = {*REDUCTIONS, "slice", "cat", "softmax", "cumsum"}
_PLACEWISE = {*VIEWS, *ELEMENTWISE, *_ALONG_ONE_AXIS, "input", "constant", "arange", "embedding", "index"}
_PLACEWISE |= {"dequantize_weight", "linear", "norm"}


class Refusal(Exception):
    """Why a graph cannot keep a cache."""


def with_sizes(node: Node, sizes: Mapping[Size, Size]) -> Node:
    def changed(value: Any) -> Any:
        return plain(value.xreplace(sizes)) if is_symbolic(value) else value

    if not sizes.keys() & set(node.symbols):
        return node
    attrs = {name: map_leaves(changed, attr) for name, attr in node.attrs.items()}
    return node.but(args=map_leaves(changed, node.args), shape=map_leaves(changed, node.shape), attrs=attrs)


def check_ignores_length(node: Node, length: Size) -> None:
    """A cached key is right only if later tokens change nothing that it was made from."""
    values = [*node.args] if node.op in ELEMENTWISE else [node.attrs["start"]] if node.op == "slice" else []
    if node.op in _ALONG_ONE_AXIS - {"cumsum", "slice"}:
        values += [x.shape[node.attrs["dim"]] for x in node.operands]
    if node.op not in _PLACEWISE or length in symbols_in(leaves(values)):
        raise Refusal(f"{node.op} in {node.origin} may mix tokens, or depend on how many there are")


class Positions:
    """`inputs` gives, for each input that has a value for every token, the values at these positions."""

    def __init__(self, positions: Node, inputs: Mapping[Node, Node]) -> None:
        self._positions, self._inputs, (self._count,) = positions, inputs, positions.shape
        self._done: dict[tuple[Node, int], Node] = {}

    def at(self, node: Node, axis: int) -> Node:
        """The node with one entry for each position along `axis`, unless it broadcasts there."""
        if axis < 0 or node.shape[axis] == 1:
            return node
        if (node, axis) not in self._done:
            shape = resized(node.shape, axis, self._count)
            self._done[node, axis] = self._moved_in(node, axis, shape) or self._looked_up(node, axis, shape)
        return self._done[node, axis]

    def _moved_in(self, node: Node, axis: int, shape: tuple[Size, ...]) -> Node | None:
        x = node.operands[0] if node.operands else node
        if node in self._inputs or node.op == "arange":
            return reshape(self._inputs.get(node, self._positions), shape)
        if node.op in ELEMENTWISE:
            return node.with_operands(lambda x: self.at(x, axis + x.rank - node.rank)).but(shape=shape)
        if node.op in _ALONG_ONE_AXIS and node.attrs["dim"] != axis:
            return node.with_operands(lambda x: self.at(x, axis)).but(shape=shape)
        match node.op:
            case "expand":
                return build.expand(self.at(x, axis + x.rank - node.rank), shape)
            case "permute":
                return build.permute(self.at(x, node.args[1][axis]), node.args[1])
            case "reshape":
                ends = [(product(x.shape[:n]), size) for n, size in enumerate(x.shape)]
                if (own := (product(node.shape[:axis]), node.shape[axis])) in ends:
                    return reshape(self.at(x, ends.index(own)), shape)
            case "slice" if node.attrs["start"] == 0 and node.attrs["step"] == 1:
                return self.at(x, axis)
            case "embedding" if axis < node.rank - 1:
                return build.embedding(x, self.at(node.args[1], axis))
            case "index" if len(node.args[1]) == 1 and axis < node.args[1][0].rank:
                return node.but(args=(x, (self.at(node.args[1][0], axis),)), shape=shape)
        return None

    def _looked_up(self, node: Node, axis: int, shape: tuple[Size, ...]) -> Node:
        return Node("index", (node, (*[None] * axis, self._positions)), shape, node.dtype, origin=node.origin)
