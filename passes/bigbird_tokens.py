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


def with_global_tokens(graph: Graph, table: Node, crossover: int) -> Graph:
    """In a row of more than `crossover` tokens, those of `table` go just before the first, and share its position."""
    (layout, start), added = entry(graph), table.shape[0]
    (batch, length), count = layout.shape, layout.attrs["count"]
    flags = cast(layout.args[0], torch.int64)
    first, is_long = build.reduce("argmax", flags, 1), elementwise("gt", build.reduce("sum", flags, 1), crossover)
    rows, old, new = reshape(build.arange(batch), (batch, 1)), build.arange(length), build.arange(length + added)
    number = elementwise("sub", new, first)
    is_added = elementwise("logical_and", elementwise("ge", number, 0), elementwise("lt", number, added))
    shift = elementwise("mul", cast(is_long, torch.int64), added)  # a short row stays as it is, with more padding
    number = elementwise("minimum", elementwise("maximum", number, 0), shift)
    sources = elementwise("sub", new, number)
    is_added = elementwise("logical_and", is_added, is_long)
    is_inside = elementwise("lt", sources, cast(length, torch.int64))
    sources = elementwise("minimum", sources, cast(length - 1, torch.int64))
    places = elementwise("add", old, elementwise("mul", cast(elementwise("ge", old, first), torch.int64), shift))

    def moved(grid: Node, positions: Node) -> Node:
        return Node("index", (grid, (rows, positions)), (*positions.shape, *grid.shape[2:]), grid.dtype)

    def widened(flag: Node | None, for_added: bool = False) -> Node | None:
        is_kept = (
            is_inside if for_added else elementwise("logical_and", is_inside, elementwise("logical_not", is_added))
        )
        return flag and elementwise("logical_and", moved(flag, sources), is_kept)

    wider = build.token_layout(widened(layout.args[0], True), widened(layout.args[1]), symbol("tokens_and_added"))  # type: ignore[arg-type]

    def packed(grid: Node) -> Node:
        return build.pack(reshape(grid, (*wider.shape, 1)), wider)

    def recounted(value: Any) -> Any:
        return wider.attrs["count"] if is_symbolic(value) and value == count else value

    offered = (node for node in graph.nodes if node.op != "input")

    def rule(node: Node) -> Node:
        was = next(offered)
        if node.op == "pack" and node.args[1] is layout:
            node = build.pack(moved(node.args[0], sources), wider)
        elif node.op == "unpack" and node.args[1] is layout:
            return moved(build.unpack(node.args[0], wider, node.attrs["fill"]), places)
        elif node.op == "attention" and node.args[4] is not layout:  # one query in each row
            few = node.args[4].but(args=(widened(node.args[4].args[0]), None))
            node = node.but(args=(*node.args[:4], few, wider))
        elif node.op == "attention":
            node = node.but(args=(*node.args[:4], wider, wider), shape=(wider.attrs["count"], node.shape[1]))
        elif node.op != "token_layout" and node.shape[:1] == (count,):
            node = node.but(args=map_leaves(recounted, node.args), shape=map_leaves(recounted, node.shape))
        if was is not start:
            return node
        ids = reshape(packed(elementwise("minimum", number, added - 1)), node.shape[:1])
        return elementwise("where", packed(is_added), build.embedding(table, ids), node)

    return graph.rewrite(rule)


def corrections(graph: Graph, trained_length: int) -> Tensor:
    layout, start = entry(graph)
    return torch.zeros(compute(layout.shape[1], graph.limits) - trained_length, start.shape[1])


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
