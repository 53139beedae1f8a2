"""Min/max int8, with explicit nodes that back ends fuse into integer kernels.

linear(x, W) -> linear(dequantize(quantize(x, minmax(x))), dequantize_weight(round(W / scale), scale))
embedding(T, ids) -> embedding(dequantize_weight(round(T / scale), scale), ids)
attention(q, k, v) -> attention(q, k, v, half, and integer if rows are long)
"""

import dataclasses
import fnmatch
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphopt.errors import OptionError, QualityError
from graphopt.ir import Graph, Node, routing
from graphopt.ir.build import constant, elementwise, linear, loads_of
from graphopt.ir.graph import named
from graphopt.ir.ops import VIEWS
from graphopt.ir.sizes import product
from graphopt.ir.trainable import weights_of
from graphopt.passes.attention import judged_lengths, suits_integers
from graphopt.passes.base import Context, Genes, Pass
from graphopt.passes.calibration import Activations, extremes, observe
from graphopt.passes.distillation import Distil
from graphopt.passes.fuse import Fuse
from graphopt.passes.harm import cheapest_cures, estimate_harm
from graphopt.passes.rounding import round_weights
from graphopt.passes.smoothing import Smoothing, centring, choose_smoothing

_DEEPEST = 2**16  # more inputs than this could overflow a 32-bit sum
_SHALLOWEST = 192  # with fewer inputs, seven bits are no faster
_MEASURING_STEPS, _TRAINING_STEPS, _TRAINING_RATE = 200, 100, 3e-4
_LONG = 768  # tokens; in shorter rows, 8-bit attention saves too little to be worth its error


@dataclass(frozen=True)
class Int8(Pass):
    """Layers are named as the report names them, and * is a wildcard."""

    ranges: str = "token"  # or one for each layer: "fixed", measured on the samples, or "learnt" by training on them
    steps: int | None = None  # of that measuring or training
    smoothing: float | None = None  # the share of each channel's spread that moves into the weights; None: chosen
    bits: int | None = None  # 8, or 7, which some processors multiply faster; None: 7 if this one does
    attention_bits: int | None = None  # 16, or 8, which is faster on long rows; None: 8 if the samples have those
    cache_bits: int | None = None  # 32 keeps the keys and values of `generate` in float; None: 8 if that comes cheap
    keep_8_bits: tuple[str, ...] = ()
    keep_float: tuple[str, ...] = ()

    after_fusion = True
    NARROWEST = 16  # fewer outputs than this, as in a classifier's head, cost no time and decide the answer
    needs = f"it has no attention, no table of words, and no linear layer with {NARROWEST} outputs or more"

    def __post_init__(self) -> None:
        if self.ranges not in ("token", "fixed", "learnt"):
            raise OptionError(f"int8's ranges are 'token', 'fixed' or 'learnt', not {self.ranges!r}")
        if self.steps is not None and not (
            isinstance(self.steps, int | float) and self.steps >= 1 and self.ranges != "token"
        ):
            raise OptionError(f"int8's steps are a count from 1, for fixed or learnt ranges, not {self.steps!r}")
        if self.smoothing is not None and not (isinstance(self.smoothing, int | float) and 0 <= self.smoothing <= 1):
            raise OptionError(f"int8's smoothing is a number from 0 to 1, not {self.smoothing!r}")
        if self.bits not in (None, 7, 8):
            raise OptionError(f"int8's bits are 7 or 8, not {self.bits!r}")
        if self.attention_bits not in (None, 8, 16):
            raise OptionError(f"int8's attention_bits are 8 or 16, not {self.attention_bits!r}")
        if self.cache_bits not in (None, 8, 32):
            raise OptionError(f"int8's cache_bits are 8 or 32, not {self.cache_bits!r}")
        for option in ("keep_8_bits", "keep_float"):
            names = getattr(self, option)
            object.__setattr__(self, option, (names,) if isinstance(names, str) else tuple(names))

    @property
    def budget_share(self) -> float:
        """The last bit buys less time than the others did, so it must come cheap."""
        return 0.2 if self.bits == 7 else 1.0

    def settled(self, graph: Graph, context: Context) -> Int8:
        narrow = dataclasses.replace(self, bits=7)
        is_safe = self.ranges == "token" and self.smoothing != 0 and len(context.samples) > 0
        has_use = self.bits != 8 and 7 in narrow._bits(graph).values()
        is_wanted = has_use and (self.bits == 7 or (is_safe and context.seven_bits_are_faster()))
        is_long = max(judged_lengths(graph, context), default=0) >= _LONG
        attention_bits = self.attention_bits or (8 if is_long else 16)
        return dataclasses.replace(self, bits=7 if is_wanted else 8, attention_bits=attention_bits)

    def apply(self, graph: Graph, context: Context) -> Graph:
        rounded = graph.replace(self._changes(graph, context))
        if self.ranges != "learnt" or not rounded.find("quantize"):
            return rounded
        training = Distil(steps=int(self.steps or _TRAINING_STEPS), rate=_TRAINING_RATE)
        return training.train(rounded, context.original or graph, weights_of(rounded), context.plenty(), context)

    def retreats(self, graph: Graph, context: Context) -> list[Pass]:
        """First back to 8 bits, then to float."""
        names, bits = {node: name for name, node in layers(graph).items()}, self._bits(graph)
        harms = estimate_harm(graph, self._changes(graph, context), context)
        narrow = [names[node] for node in harms if bits[node] == 7]
        counts = sorted({len(narrow) * third // 3 for third in (1, 2)} - {0})  # each try costs a build
        wide = dataclasses.replace(self, bits=8, keep_8_bits=())
        floats = ((*self.keep_float, *(names[node] for node in undone)) for undone in cheapest_cures(harms))
        return [
            *(dataclasses.replace(self, keep_8_bits=(*self.keep_8_bits, *narrow[:n])) for n in counts),
            *([wide] if narrow else []),
            *(dataclasses.replace(wide, keep_float=kept) for kept in floats),
        ]

    def genes(self, graph: Graph, context: Context) -> dict[str, tuple[Any, ...]]:
        least = self.own_genes(graph, context)
        return {name: (32, *range(8, least[name] - 1, -1)) for name in least}

    def with_genes(self, genes: Genes, graph: Graph, context: Context) -> Pass:
        """A layer that has no gene of its own, as an earlier pass made it, gets the fewest bits."""
        known = layers(Fuse().apply(context.original or graph, context))
        bits = {name: genes.get(name, 32) for name in layers(graph) if name in known}
        wide, kept = (tuple(name for name in bits if bits[name] == count) for count in (8, 32))
        return dataclasses.replace(self, keep_8_bits=wide if self.bits == 7 else (), keep_float=kept)

    def own_genes(self, graph: Graph, context: Context) -> Genes:
        bits = self._bits(graph)
        return {name: bits[node] for name, node in layers(graph).items() if node in bits}

    def harms(self, graph: Graph, context: Context) -> dict[str, float]:
        """Each layer's, at 8 bits. They are estimates, and have no unit."""
        if not (every := layers(graph)):
            return {}
        harms = estimate_harm(graph, dataclasses.replace(self, bits=8)._changes(graph, context), context)
        return {name: harms[node].error for name, node in every.items()}

    def _bits(self, graph: Graph) -> dict[Node, int]:
        """The layers to change, and the bits that each gets."""
        every = layers(graph)
        wide, kept = (_matching(patterns, every) for patterns in (self.keep_8_bits, self.keep_float))

        def gains(node: Node) -> bool:  # a tied weight may be a table of words too
            return (
                node.op == "linear" and min(node.args[1].shape) >= _SHALLOWEST and len(graph.users[node.args[1]]) == 1
            )

        chosen = (node for node in every.values() if node not in kept)
        return {node: 7 if self.bits == 7 and node not in wide and gains(node) else 8 for node in chosen}

    def _changes(self, graph: Graph, context: Context) -> dict[Node, Node]:
        def changed(node: Node, bits: int) -> Node:
            if node.op == "attention":
                is_integer = self.attention_bits == 8 and suits_integers(node)
                return node.but(attrs={**node.attrs, "half": True} | ({"integer": True} if is_integer else {}))
            if node.op == "embedding":
                return node.but(args=(_weight(node.args[0], bits, context), node.args[1]))
            return self._linear(node, bits, graph, context)

        options = self.ranges, self.steps, self.smoothing, self.attention_bits
        return {
            node: context.once(("int8", *options, bits, node), partial(changed, node, bits))
            for node, bits in self._bits(graph).items()
        }

    def _linear(self, node: Node, bits: int, graph: Graph, context: Context) -> Node:
        x, weight, bias, *rest = node.args
        ranges = "token" if self.ranges == "token" else "fixed"
        seen = observe(graph, context).get(x) if self.smoothing != 0 or ranges == "fixed" else None
        if ranges == "fixed" and not seen:
            raise OptionError("fixed ranges need samples to fit to, besides those that judge: give two rows or more")
        is_sparse, smoothing = (
            bool(seen and seen.is_sparse and not loads_of(node) and not node.attrs.get("gated")),
            None,
        )
        bits = 8 if is_sparse else bits
        if seen and len(graph.users[weight]) == 1:
            choose = partial(choose_smoothing, seen, weight.tensor, self.smoothing, ranges)
            smoothing = context.once(("smoothing", ranges, self.smoothing, seen, weight), choose)
        elif seen and self.smoothing != 0:
            smoothing = centring(seen, weight.tensor)
        if smoothing:
            bias = constant(weight.tensor @ smoothing.centre + (bias.tensor if bias else 0))
            if count := len(smoothing.outliers):
                outliers = Node(
                    "index",
                    (x, (*[None] * (x.rank - 1), constant(smoothing.outliers))),
                    (*x.shape[:-1], count),
                    x.dtype,
                    origin=node.origin,
                )
                bias = linear(outliers, constant(weight.tensor[:, smoothing.outliers]), bias, loads=loads_of(node))
            x = elementwise("add", elementwise("mul", x, constant(smoothing.factor)), constant(smoothing.offset))
        steps = int(self.steps if self.steps and self.ranges == "fixed" else _MEASURING_STEPS)
        bounds = (
            constant(_fixed(extremes(graph, context, steps)[node.args[0]], smoothing)) if ranges == "fixed" else None
        )
        bounds = bounds or Node("minmax", (x,), (*x.shape[:-1], 2), x.dtype, origin=node.origin)
        codes = Node("quantize", (x, bounds), x.shape, torch.uint8, {"bits": bits}, node.origin)
        rounded = Node(
            "dequantize", (codes, bounds), x.shape, x.dtype, {"bits": bits} | ({"sparse": True} if is_sparse else {})
        )
        return node.but(args=(rounded, _weight(weight, bits, context, seen, smoothing), bias, *rest))


def _matching(patterns: tuple[str, ...], every: dict[str, Node]) -> set[Node]:
    found: set[Node] = set()
    for pattern in patterns:
        if not (matches := [pattern] if pattern in every else fnmatch.filter(every, pattern)):
            raise OptionError(f"int8 has no layer {pattern!r}; its first are {', '.join(list(every)[:3])}")
        found.update(every[name] for name in matches)
    return found


def layers(graph: Graph) -> dict[str, Node]:
    """The nodes that int8 can change, each under a name of its own."""
    routers = routing.routers(graph)
    return named(node for node in graph.nodes if _can_change(node) and node not in routers)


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


def _weight(
    weight: Node, bits: int, context: Context, seen: Activations | None = None, smoothing: Smoothing | None = None
) -> Node:
    smoothing = smoothing if smoothing and smoothing.moves_weights else None

    def rounded() -> Node:
        values, limit = weight.tensor * smoothing.inverse if smoothing else weight.tensor, 2 ** (bits - 1) - 1
        scale = torch.maximum(values.amax(1), -values.amin(1)) / limit
        if not scale.isfinite().all():
            raise QualityError(f"the weights of {weight.origin} are not finite, so they have no range")
        rows = smoothing(seen.rows) if seen and smoothing and bits == 7 else None  # with 8 it is not worth the time
        codes = round_weights(values / scale.clamp(min=1e-30)[:, None], limit, rows)
        return Node("dequantize_weight", (constant(codes), constant(scale)), values.shape, torch.float32)

    return context.once(("int8 weight", bits, weight, smoothing), rounded)  # tied ones stay one


def _fixed(seen: Activations, smoothing: Smoothing | None) -> Tensor:
    low, high = (smoothing(bound) if smoothing else bound for bound in (seen.low, seen.high))
    return torch.stack([low.min(), high.max()])
