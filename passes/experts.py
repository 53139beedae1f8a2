"""Routed experts: a router sends each token to its own few neurons.

narrow:  ffn(x) -> expert[argmax(R x)](x)                    each is a narrow layer, fitted to its own tokens
split:   ffn(x) -> shared(x) + sum(expert[top_k(R x)](x))    each neuron is kept once, so the weights do not grow
upcycle: ffn(x) -> sum(gate * ffn[top_k(R x)](x))            each is a copy, which saves nothing until it is trained
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from graphopt.errors import OptionError
from graphopt.ir import Graph, Node, routing
from graphopt.ir.build import elementwise
from graphopt.ir.graph import inherit, named, rewired
from graphopt.passes.base import Context, Genes, Pass
from graphopt.passes.prune import Prune
from graphopt.passes.routed import fitting, nodes
from graphopt.passes.routed.fitting import Layer, Rows
from graphopt.passes.routed.refit import (
    PRUNING_TOKENS,
    SURVEY_TOKENS,
    WEIGHT_ROWS,
    Refit,
    feed_forwards,
    fewest_rows,
    gather,
    survey,
    width_of,
)
from graphopt.passes.routed.view import routed_view

_METHODS = ("narrow", "split", "upcycle")
_MOST_CHOSEN = 32  # experts, unless more are asked for
_MOST_GROWTH = 8  # of a layer's weights, likewise
_TOKENS_EACH = 4096  # are sought; with fewer in all, half as many will do
_UPCYCLED = 8
_KEEPS, _SKETCHED = (1, 1 / 2, 3 / 8, 1 / 4, 3 / 16, 1 / 8, 1 / 16, 1 / 32), 8  # a search's widths, and experts
_LANES = 16  # a router scores so many experts at once


@dataclass(frozen=True)
class Experts(Refit):
    count: int | tuple[int, ...] | None = None  # or one for each layer; with 1, a narrow layer is only pruned
    method: str | None = None  # "narrow", or "split" if top_k is above 1
    top_k: int | None = None  # the experts that a token runs
    gates: bool | None = None  # weigh an expert by its probability, so that training moves the router; None: upcycled
    capacity: float | None = None  # an expert takes this many times its even share of a sequence, and skips the rest

    def __post_init__(self) -> None:
        super().__post_init__()
        most = routing.MOST_EXPERTS
        self._check("count", lambda x: 1 <= x <= most and x == int(x), f"a whole number from 1 to {most}")
        self._check("top_k", lambda x: 1 <= x <= 16 and x == int(x), "a whole number from 1 to 16", False)
        self._check("capacity", lambda x: x > 0, "a factor above 0", False)
        self._check("gates", lambda x: x in (0, 1), "true or false", False)
        object.__setattr__(self, "method", self.method or ("split" if (self.top_k or 1) > 1 else "narrow"))
        counts = self.count if isinstance(self.count, tuple) else [self.count or most]
        refusals = {
            f"method is one of {', '.join(_METHODS)}, not {self.method!r}": self.method not in _METHODS,
            "narrow experts take one token each; for top_k, use the split method": (
                self.method == "narrow" and (self.top_k or 1) > 1
            ),
            "split experts are parts of one layer, and so have no gates": self.method == "split" and self.gates,
            "upcycled experts are whole copies, so leave keep unset": self.method == "upcycle" and self.keep,
            "count must be above top_k": self.method != "narrow" and any(1 < x <= (self.top_k or 1) for x in counts),
        }
        if reason := next((reason for reason, applies in refusals.items() if applies), None):
            raise OptionError(f"experts: {reason}")

    def _tokens_needed(self, graph: Graph) -> int:
        counts = self._each("count", graph)
        if self.method == "narrow":
            return max(fewest_rows(node) * int(count or 2) for node, count in counts.items())
        return super()._tokens_needed(graph) * (4 if self.method == "split" else 1)

    def _tokens_wanted(self, graph: Graph, context: Context) -> int:
        if self.method != "narrow":
            return 2 * PRUNING_TOKENS if self.method == "split" else _TOKENS_EACH
        asked, busy = self._each("count", graph), gather(graph, context, _TOKENS_EACH).rows_a_call
        return max(4, *(int(asked[node] or _worth_reading(busy[node])) for node in asked)) * _TOKENS_EACH

    def settled(self, graph: Graph, context: Context) -> Self:
        if not feed_forwards(graph):
            return self
        if self.method == "upcycle":
            tokens = self._tokens(graph, context)
            return dataclasses.replace(self, count=self.count or max(_UPCYCLED, 2 * (self.top_k or 1)), tokens=tokens)
        step = super().settled(graph, context)
        if self.method == "split" or not step.tokens:
            return step
        _, rows, busy = gather(graph, context, step.tokens)

        def count(ffn: Node, asked: int | None, keep: float) -> int:
            useful = min(2 * rows[ffn] // _TOKENS_EACH, _worth_reading(busy[ffn]), _MOST_GROWTH // keep)
            useful = min(round(useful / _LANES) * _LANES, _MOST_CHOSEN) if useful > _LANES else useful
            return int(max(min(asked or max(useful, 2), rows[ffn] // fewest_rows(ffn)), 1)) if keep < 1 else 1

        counts = self._each("count", graph)
        return dataclasses.replace(
            step, count=tuple(count(x, counts[x], k) for x, k in step._each("keep", graph).items())
        )

    def _changed(self, graph: Graph) -> dict[Node, float]:
        if self.method == "upcycle":
            return {node: 1 for node, count in self._each("count", graph).items() if count > 1}
        return super()._changed(graph)

    def retreats(self, graph: Graph, context: Context) -> list[Pass]:
        return [] if self.method == "upcycle" else super().retreats(graph, context)

    def _widened(self, keeps: Sequence[float]) -> Self:
        if self.method == "split" or not isinstance(self.count, tuple):
            return super()._widened(keeps)
        counts = (min(count, int(_MOST_GROWTH / keep)) for count, keep in zip(self.count, keeps))
        return dataclasses.replace(self, keep=tuple(keeps), count=tuple(counts))

    def _fit(self, graph: Graph, ffn: Node, rows: Rows, keep: float) -> Node:
        layer, width, asked = Layer.of(ffn), width_of(ffn, keep), self._each("count", graph)[ffn]
        if asked == 1:
            return nodes.dense(ffn, fitting.narrowed(layer, rows, width))
        count, k, gates, shared = int(asked or 0), int(self.top_k or 1), None, None
        if self.method == "split":
            count, size, common, k = _split_sizes(layer.width, width, count, int(self.top_k or 0))
            router, shared, experts = fitting.split_experts(layer, rows, count, size, common, k)
        elif self.method == "narrow":
            router = fitting.narrowing_router(layer, rows, count, width)
        else:
            router, experts = fitting.clustering_router(rows.x, count), [layer] * count
        choices = routing.choose(scores := nodes.scores(ffn, router), k)
        probability, chosen = router(rows.x).softmax(1).max(1)
        if self.gates or (self.gates is None and self.method == "upcycle"):
            gates = nodes.probability_gates(scores, choices, float(probability.mean()))
            gate = probability / probability.mean()
            rows = rows._replace(y=rows.y / gate[:, None], weight=rows.weight * gate.square())
        if self.method == "narrow":
            experts = fitting.narrow_experts(layer, rows, chosen, count, width)
        if self.capacity and (fits := nodes.within_capacity(graph, choices, count, self.capacity)):
            gates = elementwise("mul", gates, fits) if gates else fits
        new = nodes.routed(ffn, experts, choices, gates)
        if shared:
            origin = " > ".join(f"{name}.shared" for name in ffn.origin.split(" > "))
            new = elementwise("add", nodes.dense(ffn, shared).but(origin=origin), new)
        return inherit(new, ffn.origin)

    def genes(self, graph: Graph, context: Context) -> dict[str, tuple[Any, ...]]:
        if not (layers := named(feed_forwards(graph))):
            return {}
        self._tokens(graph, context)
        return {
            name: tuple({width_of(x, keep): keep for keep in reversed(_KEEPS)}.values())[::-1]
            for name, x in layers.items()
        }

    def with_genes(self, genes: Genes, graph: Graph, context: Context) -> Pass:
        return Experts(tuple(genes.get(name, 1) for name in named(feed_forwards(graph))))

    def own_genes(self, graph: Graph, context: Context) -> Genes:
        return dict(zip(named(feed_forwards(graph)), self._each("keep", graph).values()))

    def sketch(self, genes: Genes, graph: Graph, context: Context) -> Graph:
        """With a few experts, fitted to the original's layer on a few thousand tokens."""
        original, layers = context.original or graph, named(feed_forwards(graph))

        def fitted(ffn: Node, keep: float) -> Node:
            rows, busy = survey(original, context)[ffn], gather(original, context, SURVEY_TOKENS).rows_a_call[ffn]
            count = max(min(len(rows.x) // fewest_rows(ffn), _worth_reading(busy), round(2 / keep), _SKETCHED), 1)
            return Experts(count=count)._fit(original, ffn, rows, keep)

        changes = {}
        for name, old in (
            (name, old) for name, old in named(feed_forwards(original)).items() if name in genes and name in layers
        ):
            new = context.once(("sketch", old, genes[name]), functools.partial(fitted, old, genes[name]))
            changes[layers[name]] = rewired(new, old.args[0], layers[name].args[0])
        return graph.replace(changes)

    def view(self, graph: Graph, context: Context) -> dict[str, Any] | None:
        return routed_view(graph, self.fitted(graph, context), context)

    def control(self) -> Pass | None:
        return None if self.method == "upcycle" else Prune(self.keep, min(self.tokens or 1, PRUNING_TOKENS))


def _worth_reading(rows_a_call: float) -> int:
    """A call reads every expert that it uses, so with too many it would wait for memory."""
    return min(max(int(2 * rows_a_call / WEIGHT_ROWS), 2), _MOST_CHOSEN)


def _split_sizes(whole: int, width: int, count: int, k: int) -> tuple[int, int, int, int]:
    """The count of experts, their size, the shared one's, and k. Left to choose, half of the width is shared."""
    ratio = (2 * whole - width) / width
    k = k or (max(round(count / ratio), 1) if count else min(max(round(width / 192), 2), 8))
    count = count or min(max(round(k * ratio), k + 1), routing.MOST_EXPERTS)
    size = min((whole - width) // (count - k), (width - 1) // k)
    size -= size % 16 * (size >= 32)
    if size < 1:
        raise OptionError(f"experts: {width} of {whole} neurons cannot be split into {k} of {count}; ask for fewer")
    return count, size, width - k * size, k
