"""Fitted layers as nodes: the router, its gates, and each expert's capacity."""

from collections.abc import Sequence

import torch

from graphopt.ir import Graph, Node, build, routing
from graphopt.ir.build import cast, constant, elementwise, reshape
from graphopt.ir.sizes import product
from graphopt.passes.routed.fitting import Affine, Layer

_LEAST_CAPACITY = 4.0


def _stacked(layers: Sequence[Layer]) -> list[Node]:
    return [constant(torch.cat(parts)) for parts in zip(*((*layer.up, *layer.down) for layer in layers))]


def dense(ffn: Node, layer: Layer) -> Node:
    return ffn.but(args=(ffn.args[0], *_stacked([layer])))


def scores(ffn: Node, router: Affine) -> Node:
    origin = f"{ffn.origin.partition(' > ')[0]}.router"
    return build.linear(ffn.args[0], constant(router.weight), constant(router.bias)).but(origin=origin)


def routed(ffn: Node, experts: Sequence[Layer], choices: Node, gates: Node | None) -> Node:
    args = ffn.args[0], *_stacked(experts), choices, gates
    return ffn.but(op="experts", args=args, attrs={**ffn.attrs, "count": len(experts)})


def probability_gates(scores: Node, choices: Node, usual: float) -> Node:
    """One expert's gate is its probability over the `usual` one. The gates of several add up to one."""
    if choices.shape[-1] > 1:
        return build.along_last("softmax", routing.chosen(scores, choices), -1)
    return elementwise("div", build.reduce("amax", build.along_last("softmax", scores, -1), -1), usual)


def within_capacity(graph: Graph, choices: Node, count: int, factor: float) -> Node | None:
    """1 for a choice that finds a slot, and 0 for one that overflows. None where a row has one token, which fits.

    Slots are counted for each sequence, and fill in the order of position. Padding takes none.
    """
    k, tokens = choices.shape[-1], product(choices.shape[:-1])
    layout = next((x for x in graph.find("token_layout") if x.attrs["count"] == tokens), None)
    if tokens == layout.shape[0] if layout else choices.rank != 3:
        return None
    choices = reshape(choices, (tokens, k)) if layout else choices
    is_chosen = elementwise("eq", reshape(choices, (*choices.shape, 1)), constant(torch.arange(count)))
    wanted = reshape(build.reduce("sum", cast(is_chosen, torch.float32), -2), (*choices.shape[:-1], count))
    if layout:
        real = cast(reshape(layout.args[0], (*layout.shape, 1)), torch.float32)
        wanted = elementwise("mul", build.unpack(wanted, layout, 0.0), real)
    total = build.reduce("sum", build.reduce("sum", wanted, 1), 2)
    slots = elementwise("floor", elementwise("div", elementwise("mul", total, float(factor)), float(count)))
    fits = elementwise("le", build.along_last("cumsum", wanted, 1), elementwise("maximum", slots, _LEAST_CAPACITY))
    fits = cast(fits, torch.float32)
    return routing.chosen(build.pack(fits, layout) if layout else fits, choices)
