"""A sublayer becomes something cheaper, such as one of the Evolved Transformer's parts (So et al. 2019).

identity: its mean, so the stream passes      linear: linear(x)
conv:     linear(depthwise(x))                swish:  linear(silu(linear(x)))
glu:      linear(sigmoid(linear(x)) * linear(x))          branches: conv and glu, side by side

A part is distilled from the sublayer's own inputs and results, and its last linear is then solved for.
"""

import fnmatch
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphopt.errors import OptionError
from graphopt.ir import Graph, Node, build, evaluate
from graphopt.ir.build import constant, elementwise
from graphopt.ir.graph import inherit
from graphopt.passes.base import Context, Genes, Pass
from graphopt.passes.rough import RoughProducts
from graphopt.passes.routed.fitting import regression
from graphopt.passes.routed.refit import stream_around
from graphopt.passes.sublayers import Call, Sublayer, goal_of, layout_of, recorded, rows_of, sublayers

PARTS = ("identity", "linear", "conv", "glu", "swish", "branches")
_MIXING = ("conv", "branches")
_TAPS = 9
_STEPS, _STEP_ROWS, _RATE = 48, 384, 0.05


@dataclass(frozen=True)
class Replace(Pass):
    """Layers are named as the report names them, and * is a wildcard."""

    layers: tuple[str, ...] = ()
    by: str | tuple[str, ...] = "identity"  # one of `PARTS`, or one for each of the layers

    needs = "`layers` names none of its attention or feed-forward layers"
    needs_own_samples = True

    def __post_init__(self) -> None:
        layers = (self.layers,) if isinstance(self.layers, str) else tuple(self.layers)
        parts = tuple(self.by) if isinstance(self.by, tuple | list) else (self.by,) * len(layers)
        if len(parts) != len(layers) or not all(part in PARTS for part in parts):
            raise OptionError(f"replace: by is one of {', '.join(PARTS)}, or one for each layer, not {self.by!r}")
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "by", parts)

    def apply(self, graph: Graph, context: Context) -> Graph:
        return self._applied(graph, graph, context)

    def _applied(self, graph: Graph, fitted_on: Graph, context: Context) -> Graph:
        layers, changes = sublayers(graph), {}
        for pattern, part in zip(self.layers, self.by):
            if not (names := [pattern] if pattern in layers else fnmatch.filter(layers, pattern)):
                raise OptionError(f"replace has no layer {pattern!r}; its first are {', '.join(list(layers)[:2])}")
            for name in names:
                if part not in parts_for(layers[name], graph):
                    raise OptionError(
                        f"replace: {name} can be {', '.join(parts_for(layers[name], graph))}, but not {part}"
                    )
                fit = functools.partial(_fitted, sublayers(fitted_on)[name], part, fitted_on, context)
                weights = context.once(("part", fitted_on, name, part), fit)
                changes[layers[name].result] = inherit(_built(layers[name], part, graph, weights), f"{name}.{part}")
        return graph.replace(changes)

    def retreats(self, graph: Graph, context: Context) -> list[Pass]:
        return [Replace(self.layers[count:], self.by[count:]) for count in range(1, len(self.layers) + 1)]

    def genes(self, graph: Graph, context: Context) -> dict[str, tuple[Any, ...]]:
        return {name: (None, *parts_for(layer, graph)) for name, layer in sublayers(graph).items()}

    def with_genes(self, genes: Genes, graph: Graph, context: Context) -> Replace:
        return Replace(tuple(genes), tuple(genes.values()))

    def sketch(self, genes: Genes, graph: Graph, context: Context) -> Graph:
        return self.with_genes(genes, graph, context)._applied(graph, context.original or graph, context)


def parts_for(layer: Sublayer, graph: Graph) -> tuple[str, ...]:
    """A causal model gets no convolution, and only a branch that is added to a stream can be left out."""
    is_causal = any(node.attrs.get("right") == 0 for node in graph.find("attention"))
    layout = layout_of(graph, layer.x)
    can_mix = not is_causal and layout and layout.attrs["count"] != layout.shape[0]
    barred = [*_MIXING * (not can_mix), *["identity"] * (len(stream_around(graph, layer.result)) == 1)]
    return tuple(part for part in PARTS if part not in barred)


def _hidden(layer: Sublayer, part: str, graph: Graph, weight: Callable[[str], Node]) -> Node:
    own, wanted = layer.attention.args[5:3:-1] if layer.attention else (layout_of(graph, layer.x),) * 2
    x = layer.x if own is wanted else build.pack(build.unpack(layer.x, own, 0.0), wanted)
    parts = [x] if part == "linear" else []
    if part in _MIXING:
        grid, attrs = build.unpack(layer.x, own, 0.0), {"stride": (1,), "dilation": (1,), "padding": (_TAPS // 2,)}
        taps = Node(
            "windows", (grid,), (*own.shape, _TAPS, x.shape[1]), x.dtype, {"kernel": (_TAPS,), **attrs, "fill": 0.0}
        )
        mixed = build.reduce("sum", elementwise("mul", taps, weight("taps")), 2)
        parts.append(build.pack(build.reshape(mixed, grid.shape), wanted))
    if part in ("glu", "swish", "branches"):
        parts.append(
            build.linear(x, weight("up"), weight("bias"), *(("silu", False) if part == "swish" else ("sigmoid", True)))
        )
    return build.cat(parts, 1)


def _built(layer: Sublayer, part: str, graph: Graph, weights: dict[str, Node]) -> Node:
    if part == "identity":
        return weights["mean"]  # the sum that it goes into spreads it over the tokens
    return build.linear(_hidden(layer, part, graph, weights.__getitem__), weights["down"], weights["mean"])


def _fitted(layer: Sublayer, part: str, graph: Graph, context: Context) -> dict[str, Node]:
    y, row_weights, spread = goal_of(layer, graph, context)
    if part == "identity":
        return {"mean": constant(row_weights @ y / row_weights.sum())}
    calls, weights = recorded(graph, context), dict[str, Node]()
    first = _first_weights(rows_of(layer.x, calls))
    hidden = _hidden(layer, part, graph, lambda name: weights.setdefault(name, constant(first[name])))
    trained = {node: node.tensor.clone().requires_grad_() for node in weights.values()}

    def features(call: Call) -> Tensor:
        return evaluate([hidden], call.known(layer.x, *graph.find("token_layout")) | trained, call.sizes)[0]

    @torch.no_grad()
    def solved() -> tuple[Tensor, Tensor]:
        return regression(torch.cat([*map(features, calls)]), y, row_weights)

    with RoughProducts():
        if trained:
            down, counts = [x.requires_grad_() for x in solved()], [len(call.values[layer.result]) for call in calls]
            goals = zip(calls, y.split(counts), row_weights.split(counts))
            _train(
                [*trained.values(), *down],
                itertools.cycle(goals),
                lambda call, y, weight: (
                    weight * ((torch.nn.functional.linear(features(call), *down) - y) / spread).square().mean(1)
                ),
            )
        matrix, mean = solved()
    found = {name: constant(trained[node].detach()) for name, node in weights.items()}
    return found | {"down": constant(matrix), "mean": constant(mean)}


def _first_weights(x: Tensor) -> dict[str, Tensor]:
    width, spread = x.shape[1], x.std(0).clamp(min=float(x.std()) / 10 + 1e-12)
    up = torch.randn(width + width % 2, width, generator=torch.Generator().manual_seed(0)) / spread / width**0.5
    taps = torch.full((_TAPS, width), 1 / _TAPS).index_fill(0, torch.tensor(_TAPS // 2), 0.5)
    return {"up": up, "bias": -up @ x.mean(0), "taps": taps}


@torch.enable_grad()
def _train(weights: list[Tensor], goals: Any, errors: Callable[..., Tensor]) -> None:
    groups = [{"params": [x], "lr": _RATE * float(x.detach().square().mean().sqrt())} for x in weights]
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, _STEPS)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        rows = 0
        while rows < _STEP_ROWS:
            (found := errors(*next(goals))).sum().backward()
            rows += max(len(found), _STEP_ROWS // 16)
        optimizer.step()
        schedule.step()
