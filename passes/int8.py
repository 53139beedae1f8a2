"""Min/max int8, with explicit nodes that back ends fuse into integer kernels.

linear(x, W) -> linear(dequantize(quantize(x, minmax(x))), dequantize_weight(round(W / scale), scale))
embedding(T, ids) -> embedding(dequantize_weight(round(T / scale), scale), ids)
attention(q, k, v) -> attention(q, k, v, half)
"""

import dataclasses
import fnmatch
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt.errors import OptionError, QualityError
from graphopt.ir import Graph, Node
from graphopt.ir.build import constant, elementwise
from graphopt.ir.ops import VIEWS
from graphopt.ir.sizes import product
from graphopt.passes.base import Context, Pass
from graphopt.passes.calibration import Activations, observe, rank_by_harm
from graphopt.passes.smoothing import Smoothing, choose_smoothing

_DEEPEST = 2**16  # more inputs than this could overflow a 32-bit sum


@dataclass(frozen=True)
class Int8(Pass):
    ranges: str = "token"  # or "fixed": one range for each layer, from the samples
    smoothing: float | None = None  # the share of each channel's spread that moves into the weights; None: chosen
    keep_float: tuple[str, ...] = ()  # layers as the report names them; * is a wildcard

    after_fusion = True
    NARROWEST = 16  # fewer outputs than this, as in a classifier's head, cost no time and decide the answer
    needs = f"it has no attention, no table of words, and no linear layer with {NARROWEST} outputs or more"

    def __post_init__(self) -> None:
        if self.ranges not in ("token", "fixed"):
            raise OptionError(f"int8's ranges are 'token' or 'fixed', not {self.ranges!r}")
        if self.smoothing is not None and not (isinstance(self.smoothing, int | float) and 0 <= self.smoothing <= 1):
            raise OptionError(f"int8's smoothing is a number from 0 to 1, not {self.smoothing!r}")
        names = (self.keep_float,) if isinstance(self.keep_float, str) else tuple(self.keep_float)
        object.__setattr__(self, "keep_float", names)

    def apply(self, graph: Graph, context: Context) -> Graph:
        return graph.replace({node: self._quantized(node, graph, context) for node in self._chosen(graph).values()})

    def retreats(self, graph: Graph, context: Context) -> list[Pass]:
        chosen = self._chosen(graph)
        order = rank_by_harm(graph, {node: self._quantized(node, graph, context) for node in chosen.values()}, context)
        names = sorted(chosen, key=lambda name: order.index(chosen[name]))
        return [dataclasses.replace(self, keep_float=(*self.keep_float, *names[: n + 1])) for n in range(len(names))]

    def _chosen(self, graph: Graph) -> dict[str, Node]:
        every = layers(graph)
        kept: set[str] = set()
        for pattern in self.keep_float:
            if not (matches := [pattern] if pattern in every else fnmatch.filter(every, pattern)):
                raise OptionError(f"int8 has no layer {pattern!r} to keep in float; its first are {list(every)[:3]}")
            kept.update(matches)
        return {name: node for name, node in every.items() if name not in kept}

    def _quantized(self, node: Node, graph: Graph, context: Context) -> Node:
        key = "int8", self.ranges, self.smoothing, node
        if key not in context.cache:
            if node.op == "attention":
                context.cache[key] = node.but(attrs={**node.attrs, "half": True})
            elif node.op == "embedding":
                context.cache[key] = node.but(args=(_weight(node.args[0].tensor, node, context), node.args[1]))
            else:
                context.cache[key] = self._linear(node, graph, context)
        return context.cache[key]

    def _linear(self, node: Node, graph: Graph, context: Context) -> Node:
        x, weight, bias, residual = node.args
        seen = observe(graph, context).get(x) if self.smoothing != 0 or self.ranges == "fixed" else None
        if self.ranges == "fixed" and not seen:
            raise OptionError("fixed ranges need samples to fit to, besides those that judge: give two rows or more")
        is_tied = len(graph.users[weight]) > 1  # smoothing would make a second copy
        smoothing = choose_smoothing(seen, weight.tensor, self.smoothing, self.ranges) if seen and not is_tied else None
        values = weight.tensor
        if smoothing:
            x = elementwise("add", elementwise("mul", x, constant(smoothing.factor)), constant(smoothing.offset))
            bias = constant(values @ smoothing.centre + (bias.tensor if bias else 0))
            values = values / smoothing.factor
        bounds = constant(_fixed(seen, smoothing)) if seen and self.ranges == "fixed" else None
        bounds = bounds or Node("minmax", (x,), (*x.shape[:-1], 2), x.dtype)
        codes = Node("quantize", (x, bounds), x.shape, torch.uint8)
        return node.but(
            args=(Node("dequantize", (codes, bounds), x.shape, x.dtype), _weight(values, node, context), bias, residual)
        )


def layers(graph: Graph) -> dict[str, Node]:
    """The nodes that int8 can change, each under a name of its own."""
    found, counts = {}, Counter[str]()
    for node in filter(_can_change, graph.nodes):
        counts[node.origin] += 1
        found[node.origin + (f"#{counts[node.origin]}" if counts[node.origin] > 1 else "")] = node
    return found


def _can_change(node: Node) -> bool:
    if node.op == "linear":
        weight = node.args[1]
        return weight.op == "constant" and weight.shape[0] >= Int8.NARROWEST and weight.shape[1] <= _DEEPEST
    if node.op == "embedding":
        table, ids = node.args
        while ids.op in VIEWS or ids.op in ("pack", "cast"):
            ids = ids.args[0]
        holds_words = ids.op == "input" and min(table.shape) >= Int8.NARROWEST  # position tables are small and touchy
        return table.op == "constant" and table.dtype == torch.float32 and (holds_words or product(table.shape) > 2**20)
    return node.op == "attention" and not node.attrs.get("half")


def _weight(values: Tensor, layer: Node, context: Context) -> Node:
    key = "int8 weight", values  # tied weights stay one tensor
    if key in context.cache:
        return context.cache[key]
    scale = torch.maximum(values.amax(1), -values.amin(1)) / 127
    if not scale.isfinite().all():
        raise QualityError(f"the weights of {layer.origin} are not finite, so they have no range")
    codes = (values / scale.clamp(min=1e-30)[:, None]).round_().to(torch.int8)
    result = Node("dequantize_weight", (constant(codes), constant(scale)), values.shape, torch.float32)
    if any(x.op == "constant" and x.tensor is values for x in layer.operands):
        context.cache[key] = result
    return result


def _fixed(seen: Activations, smoothing: Smoothing | None) -> Tensor:
    low, high = (smoothing(bound) if smoothing else bound for bound in (seen.low, seen.high))
    return torch.stack([low.min(), high.max()])
