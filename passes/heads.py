"""Fewer attention heads. The projection after them is refitted to make up for those that go.

linear(attention(q, k, v), O) -> linear(attention(q[kept], k[kept], v[kept]), O')
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphopt.errors import OptionError
from graphopt.ir import Graph, Node, build
from graphopt.ir.build import constant
from graphopt.passes.base import Context, Genes, Pass
from graphopt.passes.routed.fitting import regression
from graphopt.passes.sublayers import Sublayer, goal_of, projection_of, recorded, rows_of, sublayers

_SHARES = (1, 5 / 6, 2 / 3, 1 / 2, 1 / 3, 1 / 6)  # that a search tries


@dataclass(frozen=True)
class Heads(Pass):
    """Queries that share a key are kept or dropped together."""

    keep: float | tuple[float, ...] = 0.5  # the share of heads, or one for each layer

    needs = "it has no self-attention with several heads and projections of its own, or `keep` leaves them whole"
    needs_own_samples = True

    def __post_init__(self) -> None:
        if isinstance(self.keep, list):
            object.__setattr__(self, "keep", tuple(self.keep))
        if not all(isinstance(x, int | float) and 0 < x <= 1 for x in self._shares(1)):
            raise OptionError(f"heads: keep is a share above 0 and up to 1, not {self.keep!r}")

    def _shares(self, layers: int) -> tuple[float, ...]:
        return self.keep if isinstance(self.keep, tuple) else (self.keep,) * layers

    def apply(self, graph: Graph, context: Context) -> Graph:
        layers = _layers(graph)
        if len(shares := self._shares(len(layers))) != len(layers):
            raise OptionError(f"heads: keep has {len(shares)} values, for {len(layers)} attention layers")
        changes = {}
        for layer, share in zip(layers.values(), shares):
            if (count := max(round(share * _groups(layer)), 1)) < _groups(layer):
                key = "heads", graph, layer.result, count
                changes[layer.result] = context.once(key, lambda: _fitted(layer, count, graph, context))  # noqa: B023
        return graph.replace(changes)

    def retreats(self, graph: Graph, context: Context) -> list[Pass]:
        shares = self._shares(len(_layers(graph)))
        return [Heads(tuple(x + (1 - x) * step / 3 if step < 3 else 1 for x in shares)) for step in (1, 2, 3)]

    def genes(self, graph: Graph, context: Context) -> dict[str, tuple[Any, ...]]:
        counts = {name: _groups(layer) for name, layer in _layers(graph).items()}
        return {name: tuple(dict.fromkeys(max(round(x * n), 1) / n for x in _SHARES)) for name, n in counts.items()}

    def with_genes(self, genes: Genes, graph: Graph, context: Context) -> Pass:
        return Heads(tuple(genes.get(name, 1) for name in _layers(graph)))


def _groups(layer: Sublayer) -> int:
    return layer.attention.attrs["key_heads"] if layer.attention else 1


def _layers(graph: Graph) -> dict[str, Sublayer]:
    def can_narrow(attention: Node) -> bool:
        paths = [*map(projection_of, attention.args[:3])]
        own = {attention, *itertools.chain(*paths)}
        counts = [attention.attrs[name] for name in ("heads", "key_heads", "key_heads")]
        is_private = all(own.issuperset(graph.users[node]) for node in own - {attention})
        return is_private and all(map(_keeps_heads_apart, paths, counts))

    found = sublayers(graph).items()
    return {name: x for name, x in found if x.attention and _groups(x) > 1 and can_narrow(x.attention)}


def _keeps_heads_apart(path: list[Node], heads: int) -> bool:
    width, (*moves, source) = path[0].shape[-1], path
    if moves and (last := moves[-1]).op == "slice" and (last.attrs["dim"], last.attrs["step"]) == (1, 1):
        *moves, source = moves

    def is_apart(node: Node) -> bool:
        if node.shape[1:] == (heads, width // heads):
            return node.op != "slice" and all(heads not in x.shape[1:-1] for x in node.operands[1:])
        return node.shape[-1] == width and node.op in ("reshape", "pack", "unpack")

    return source.shape[1:] == (width,) and all(map(is_apart, moves))


def _columns(groups: Tensor, of: int, width: int) -> Tensor:
    return torch.arange(width).reshape(of, -1)[groups].flatten()


def _by_worth(layer: Sublayer, graph: Graph, context: Context) -> list[int]:
    """The groups of heads. The last is that whose loss the others could best make up for, and so on backwards."""
    assert layer.attention
    y, weight, spread = goal_of(layer, graph, context)
    x = rows_of(layer.attention, recorded(graph, context))
    x = ((x - x.mean(0)) * weight[:, None].sqrt()).double()
    gram, crossed = x.T @ x, x.T @ (y / spread * weight[:, None].sqrt()).double()
    gram.diagonal().add_(gram.diagonal().mean() * max(0.01, 0.4 * x.shape[1] / len(x)) + 1e-12)
    left, dropped, size = list(range(_groups(layer))), list[int](), x.shape[1] // _groups(layer)
    while left:
        columns = _columns(torch.tensor(left), _groups(layer), x.shape[1])
        inverse = torch.linalg.inv(gram[columns][:, columns])
        weights, blocks = (
            (inverse @ crossed[columns]).split(size),
            inverse.unflatten(0, (-1, size)).unflatten(2, (-1, size)),
        )
        losses = [float((own * torch.linalg.solve(blocks[n, :, n], own)).sum()) for n, own in enumerate(weights)]
        dropped.append(left.pop(losses.index(min(losses))))
    return dropped[::-1]


def _fitted(layer: Sublayer, count: int, graph: Graph, context: Context) -> Node:
    assert layer.attention
    order = context.once(("head order", graph, layer.result), lambda: _by_worth(layer, graph, context))
    kept, (y, weight, _) = torch.tensor(sorted(order[:count])), goal_of(layer, graph, context)
    columns = _columns(kept, _groups(layer), layer.attention.shape[1])
    heads = rows_of(layer.attention, recorded(graph, context))[:, columns]
    out = regression(heads, y, weight, layer.result.args[1].tensor[:, columns])
    narrow = _narrowed(layer.attention, kept, _groups(layer))
    return build.linear(narrow, constant(out.weight), constant(out.bias)).but(origin=layer.result.origin)


def _narrowed(attention: Node, kept: Tensor, groups: int) -> Node:
    def fewer(size: int) -> int:
        return size // groups * len(kept)

    paths, rows, starts = [*map(projection_of, attention.args[:3])], dict[Node, Tensor](), []
    for path in paths:
        first = path[-2].attrs["start"] if path[-2:-1] and path[-2].op == "slice" else 0
        starts.append(len(before := rows.get(path[-1], kept[:0])))
        rows[path[-1]] = torch.cat([before, first + _columns(kept, groups, path[0].shape[1])])
    linears = {}
    for old, own in rows.items():
        weight, bias = (x and constant(x.tensor[own]) for x in old.args[1:3])
        linears[old] = build.linear(old.args[0], weight, bias).but(origin=old.origin)
    parts = []
    for (*moves, source), start in zip(paths, starts):
        width = (moves or [source])[0].shape[1]
        new = build.narrow(linears[source], 1, start, fewer(width))
        for node in (node for node in reversed(moves) if node.op != "slice"):
            axis = node.rank - 1 if node.shape[-1] == width else 1
            shape = build.resized(node.shape, axis, fewer(node.shape[axis]))
            new = (
                build.reshape(new, shape) if node.op == "reshape" else node.but(args=(new, *node.args[1:]), shape=shape)
            )
        parts.append(new)
    attrs: Mapping[str, Any] = {**attention.attrs, "heads": fewer(attention.attrs["heads"]), "key_heads": len(kept)}
    if (bias := attention.args[3]) and bias.rank > 2 and bias.shape[-3] > 1:
        indices = (*[None] * (bias.rank - 3), constant(_columns(kept, groups, bias.shape[-3])))
        bias = Node("index", (bias, indices), build.resized(bias.shape, bias.rank - 3, attrs["heads"]), bias.dtype)
    shape = attention.shape[0], fewer(attention.shape[1])
    return attention.but(args=(*parts, bias, *attention.args[4:]), shape=shape, attrs=attrs)
