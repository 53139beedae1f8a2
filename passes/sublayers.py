"""The branches that are added to a residual stream, and what the samples put through them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphopt.errors import InputError
from graphopt.ir import Graph, Node, Size, evaluate
from graphopt.ir.graph import named
from graphopt.ir.interpreter import bind_all
from graphopt.passes.base import Context
from graphopt.passes.rough import RoughProducts
from graphopt.passes.routed.refit import feed_forwards, gather, row_weights, stream_around

_TOKENS, _FEWEST_ROWS = 8192, 32
_MOVES = ("slice", "reshape", "pack", "unpack", "rotary", "norm")


class Sublayer(NamedTuple):
    result: Node  # [tokens, width]: a feed-forward layer, or the linear after an attention
    x: Node  # what it reads
    attention: Node | None = None


class Call(NamedTuple):
    values: dict[Node, Tensor]
    sizes: dict[Size, int]

    def known(self, *nodes: Node | None) -> dict[Node, Tensor]:
        found = {node: self.values[node] for node in nodes if node}
        return {node: x.float() if x.is_floating_point() else x for node, x in found.items()}


def projection_of(node: Node) -> list[Node]:
    """The nodes from a query, a key or a value back to the linear that makes it. Empty if there is none."""
    path = [node]
    while path[-1].op in _MOVES:
        path.append(path[-1].args[0])
    is_plain = path[-1].op == "linear" and all(x.op == "constant" for x in path[-1].operands[1:])
    return path if is_plain else []


def sublayers(graph: Graph) -> dict[str, Sublayer]:
    """Feed-forward layers, and self-attention on packed tokens."""
    found = {node: Sublayer(node, node.args[0]) for node in feed_forwards(graph) if node.rank == 2}
    for node in graph.find("attention") if found else ():
        paths, (out, *others) = [*map(projection_of, node.args[:3])], graph.users[node]
        if not all([*paths, *node.args[4:6], out and projection_of(out)[:1] == [out]]) or others or node.args[6:]:
            continue
        is_own = node.args[4].shape == node.args[5].shape and node.args[4].attrs["count"] in (
            node.args[5].attrs["count"],
            node.args[4].shape[0],
        )
        if out and out.op == "linear" and is_own and paths[1][-1].args[0] is paths[2][-1].args[0]:
            found[node] = Sublayer(out, paths[1][-1].args[0], node)
    return {name: found[node] for name, node in named(graph.find("ffn", "attention")).items() if node in found}


def layout_of(graph: Graph, rows: Node) -> Node | None:
    return next((x for x in graph.find("token_layout") if x.attrs["count"] == rows.shape[0]), None)


def samples_for_sketches(graph: Graph, context: Context) -> Sequence[Mapping[str, Tensor]]:
    return gather(graph, context, _TOKENS).samples if feed_forwards(graph) else ()


def recorded(graph: Graph, context: Context) -> list[Call]:
    """Each sublayer's input, attention and result, and the stream after it, over a few thousand tokens."""

    def record(sample: Mapping[str, Tensor]) -> Call:
        context.check_time()
        values, sizes = bind_all(graph, sample)
        found = evaluate(watched, values, sizes)
        return Call({node: x.bfloat16() if x.is_floating_point() else x for node, x in zip(watched, found)}, sizes)

    def calls() -> list[Call]:
        with RoughProducts():
            return [*map(record, samples_for_sketches(graph, context))]

    parts = (x for layer in sublayers(graph).values() for x in (*layer, stream_around(graph, layer.result)[0]) if x)
    watched = list(dict.fromkeys([*parts, *graph.find("token_layout")]))
    return context.once(("sublayers", graph), calls)


def rows_of(node: Node, calls: list[Call]) -> Tensor:
    return torch.cat([call.values[node] for call in calls]).float()


def goal_of(layer: Sublayer, graph: Graph, context: Context) -> tuple[Tensor, Tensor, Tensor]:
    """The rows that a sublayer gives, how much each counts, and the spread of each channel of the stream."""
    calls = recorded(graph, context) if context.samples else []
    if sum(len(call.values[layer.result]) for call in calls) < _FEWEST_ROWS:
        raise InputError(f"{layer.result.origin} needs {_FEWEST_ROWS} rows to be fitted to; give more samples")
    stream = rows_of(stream_around(graph, layer.result)[0], calls)
    weight = row_weights(layer.result, stream)
    spread = (stream * weight[:, None].sqrt()).std(0)
    return rows_of(layer.result, calls), weight, spread.clamp(min=float(spread.mean()) / 10 + 1e-12)
