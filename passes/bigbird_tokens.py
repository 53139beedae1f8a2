"""The two parts of BigBird that are trained: added global tokens, and positions that a model never had.

    f(tokens) -> drop_added(f(added + tokens))          embed(token) -> embed(token) + correction[position]

Only the new vectors are trained, and only long rows get them, so a short row's result stays the original's.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphopt.errors import OptionError
from graphopt.ir import Graph, Node, Size, ancestry, build, evaluate
from graphopt.ir.build import cast, constant, elementwise, reshape
from graphopt.ir.graph import map_leaves
from graphopt.ir.interpreter import bind
from graphopt.ir.sizes import compute, is_symbolic, symbol
from graphopt.passes.attention import row_lengths
from graphopt.passes.base import Context
from graphopt.passes.bigbird_extras import is_causal
from graphopt.passes.distillation import Distil

_RATE = 0.03  # the largest step, as a share of an embedding's usual size
_SPREAD = 0.1  # of added tokens at the start; equal ones would stay equal


def entry(graph: Graph) -> tuple[Node, Node]:
    """The layout of an encoder's tokens, and the widest of the tensors that they start as."""
    attentions = graph.find("attention")
    layouts = {node.args[5] for node in attentions}
    if len(layouts) > 1 or None in layouts or any(node.args[3] or is_causal(node) for node in attentions):
        raise OptionError("global tokens and more positions need an encoder that skips its padding and has no bias")
    (layout,), sources = layouts, ancestry(attentions[:1])
    starts = [x for x in sources if x.op in ("embedding", "pack") and x.dtype.is_floating_point]
    return layout, max((x for x in starts if x.shape[:-1] == (layout.attrs["count"],)), key=lambda x: x.shape[1])


def global_tokens(graph: Graph, count: int, context: Context) -> Tensor:
    """Before training, they lie around the samples' mean token."""
    (tokens,) = evaluate([entry(graph)[1]], *bind(graph, next(iter(context.samples), context.example)))
    noise = torch.randn(count, tokens.shape[1], generator=torch.Generator().manual_seed(0))
    return tokens.mean(0) + _SPREAD * tokens.std() * noise


class _Insertion:
    """Makes room for `added` tokens just before the first of each row of more than `crossover`."""

    def __init__(self, layout: Node, added: int, crossover: int) -> None:
        (batch, length), flags = layout.shape, cast(layout.args[0], torch.int64)
        first, is_long = build.reduce("argmax", flags, 1), elementwise("gt", build.reduce("sum", flags, 1), crossover)
        self._rows, old, new = (
            reshape(build.arange(batch), (batch, 1)),
            build.arange(length),
            build.arange(length + added),
        )
        shift = elementwise("mul", cast(is_long, torch.int64), added)  # a short row only gets more padding
        number = elementwise("sub", new, first)
        self.is_added = _both(elementwise("ge", number, 0), elementwise("lt", number, shift))
        passed = elementwise("minimum", elementwise("maximum", number, 0), shift)
        self.number, sources = elementwise("minimum", passed, added - 1), elementwise("sub", new, passed)
        self._is_inside = elementwise("lt", sources, cast(length, torch.int64))
        self._sources = elementwise("minimum", sources, cast(length - 1, torch.int64))
        self._places = elementwise(
            "add", old, elementwise("mul", cast(elementwise("ge", old, first), torch.int64), shift)
        )
        real, wanted = layout.args
        real = _both(self.widened(real), self._is_inside)
        self.layout = build.token_layout(real, wanted and self.without_added(wanted), symbol("tokens_and_added"))

    def _at(self, grid: Node, positions: Node) -> Node:
        return Node("index", (grid, (self._rows, positions)), (*positions.shape, *grid.shape[2:]), grid.dtype)

    def widened(self, grid: Node) -> Node:
        """An added token gets the values of the row's first, such as its position."""
        return self._at(grid, self._sources)

    def narrowed(self, grid: Node) -> Node:
        return self._at(grid, self._places)

    def without_added(self, flags: Node) -> Node:
        return _both(self.widened(flags), _both(self._is_inside, elementwise("logical_not", self.is_added)))

    def packed(self, grid: Node) -> Node:
        return build.pack(reshape(grid, (*self.layout.shape, 1)), self.layout)


def _both(x: Node, y: Node) -> Node:
    return elementwise("logical_and", x, y)


def with_global_tokens(graph: Graph, table: Node, crossover: int) -> Graph:
    layout, start = entry(graph)
    room, count = _Insertion(layout, table.shape[0], crossover), layout.attrs["count"]

    def recounted(value: Any) -> Any:
        return value.xreplace({count: room.layout.attrs["count"]}) if is_symbolic(value) else value

    def moved(node: Node) -> Node:
        if node.op == "pack" and node.args[1] is layout:
            return build.pack(room.widened(node.args[0]), room.layout)
        if node.op == "unpack" and node.args[1] is layout:
            return room.narrowed(build.unpack(node.args[0], room.layout, node.attrs["fill"]))
        if node.op == "attention":
            few = node.args[4]
            queries = (
                room.layout
                if few is layout
                else few.but(args=(room.without_added(few.args[0]), None), shape=room.layout.shape)
            )
            node = node.but(args=(*node.args[:4], queries, room.layout))
        if node.op in ("token_layout", "constant") or not (count.is_Symbol or node.shape[:1] == (count,)):
            return node
        attrs = {name: map_leaves(recounted, attr) for name, attr in node.attrs.items()}
        changed = node.but(args=map_leaves(recounted, node.args), shape=map_leaves(recounted, node.shape), attrs=attrs)
        return node if (changed.args, changed.shape) == (node.args, node.shape) else changed

    offered = (node for node in graph.nodes if node.op != "input")

    def rule(node: Node) -> Node:
        node = moved(node)
        if next(offered) is not start:
            return node
        added = build.embedding(table, reshape(room.packed(room.number), node.shape[:1]))
        return elementwise("where", room.packed(room.is_added), added, node)

    return graph.rewrite(rule)


def corrections(graph: Graph) -> Tensor:
    """For each position past the first tile."""
    (layout, start), tile = entry(graph), max(x.attrs.get("pattern", [0])[0] for x in graph.find("attention"))
    return torch.zeros(compute(layout.shape[1], graph.limits) - tile, start.shape[1])


def with_corrections(graph: Graph, table: Node) -> Graph:
    """The last positions that the graph takes each get a row of `table` added."""
    layout, start = entry(graph)
    known: Size = compute(layout.shape[1], graph.limits) - table.shape[0]
    number = elementwise("sub", build.arange(layout.shape[1]), known)
    number = build.pack(build.expand(reshape(number, (1, layout.shape[1], 1)), (*layout.shape, 1)), layout)
    rows = build.embedding(table, reshape(elementwise("maximum", number, 0), start.shape[:1]))
    correction = elementwise("mul", rows, cast(elementwise("ge", number, 0), rows.dtype))
    return graph.replace({start: elementwise("add", start.but(), correction)})


def trained(
    table: Tensor, student: Callable[[Node], Graph], teacher: Graph, crossover: int, how: Distil, context: Context
) -> Node:
    """The table, after the student that reads it has been distilled on long samples."""
    node, start = constant(table), entry(teacher)[1]
    usual = float(evaluate([start], *bind(teacher, context.example))[0].std())
    how = dataclasses.replace(how, rate=_RATE * usual / max(float(table.square().mean().sqrt()), 1e-3))
    samples = (x for x in context.plenty() if max(row_lengths(teacher, [x])) > crossover)
    before = student(node)
    after = how.train(before, teacher, [node], samples, context)
    return after.nodes[before.nodes.index(node)]
