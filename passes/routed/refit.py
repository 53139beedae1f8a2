"""What pruning and experts share: a width for each layer, the fit from the first layer to the last, and stepping back.

A layer is fitted on what the changed layers before it give, and towards the original's residual stream after it, so it
makes up for their errors too.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from graphopt.errors import InputError, OptionError, QualityError
from graphopt.ir import Graph, Node
from graphopt.ir.interpreter import bind_all
from graphopt.ir.sizes import compute, product, symbol
from graphopt.ir.work import multiplications
from graphopt.passes.base import Context, Pass
from graphopt.passes.harm import estimate_harm
from graphopt.passes.routed import nodes
from graphopt.passes.routed.fitting import Layer, Rows, narrowed, neuron_worth
from graphopt.passes.routed.replay import Replay

_SHARES = (1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 3 / 4)  # of all layers' work: the steps back
_LEAST_SHARE, _MOST_SHARE = 1 / 32, 0.85  # of one layer's; with more, it stays dense
SURVEY_TOKENS = 6144
_MOST_MULTIPLICATIONS = 1.3e12  # in one run over the samples; with the next, it bounds a fit's time and memory
_MOST_HIDDEN_VALUES = 2**28
PRUNING_TOKENS = 2**14  # one layer gains little from more
WEIGHT_ROWS = 24  # reading a weight from memory takes about as long as multiplying so many rows by it


class Evidence(NamedTuple):
    samples: Sequence[Mapping[str, Tensor]]
    rows: dict[Node, int]  # that pass through each layer
    rows_a_call: dict[Node, float]


def feed_forwards(graph: Graph) -> list[Node]:
    return [node for node in graph.find("ffn") if all(x.op == "constant" for x in node.operands[1:])]


def width_of(ffn: Node, keep: float = 1) -> int:
    """A multiple of 16, which fills the kernels' vectors, unless that would be far from what was asked."""
    whole, width = ffn.args[3].shape[1], keep * ffn.args[3].shape[1]
    return whole if keep == 1 else min(round(width / 16) * 16, whole) if width >= 64 else max(round(width), 1)


def fewest_rows(ffn: Node) -> int:
    """To fit one expert to."""
    return max(width_of(ffn) // 4, 128)


def gather(graph: Graph, context: Context, tokens: int) -> Evidence:
    """Samples with this many tokens in the busiest layer, or all that there are."""
    return context.once(("evidence", graph, tokens), lambda: _gather(graph, context, tokens))


def _gather(graph: Graph, context: Context, tokens: int) -> Evidence:
    samples, rows, sequences = [], dict.fromkeys(feed_forwards(graph), 0), 0
    for sample in context.plenty():
        samples.append(sample)
        sizes = bind_all(graph, sample)[1]
        rows = {node: count + compute(product(node.shape[:-1]), sizes) for node, count in rows.items()}
        sequences += sizes.get(symbol("batch"), 1)
        if max(rows.values()) >= tokens:
            break
    return Evidence(samples, rows, {node: count * context.batch / max(sequences, 1) for node, count in rows.items()})


@dataclass(frozen=True)
class Refit(Pass):
    keep: float | tuple[float, ...] | None = None  # the share of neurons that a token runs; or one for each layer
    tokens: int | None = None  # to fit to

    needs = "it has no feed-forward layer, or `keep` leaves them whole"
    needs_own_samples = retreats_halve = True

    def __post_init__(self) -> None:
        self._check("keep", lambda x: 0 < x <= 1, "a share above 0 and up to 1")
        self._check("tokens", lambda x: x >= 1 and x == int(x), "a whole number from 1", for_each_layer=False)

    def _check(self, option: str, is_valid: Any, wording: str, for_each_layer: bool = True) -> None:
        if for_each_layer and isinstance(value := getattr(self, option), list):
            object.__setattr__(self, option, tuple(value))
        value = getattr(self, option)
        parts = value if for_each_layer and isinstance(value, tuple) else () if value is None else (value,)
        if not all(isinstance(x, int | float) and math.isfinite(x) and is_valid(x) for x in parts):
            raise OptionError(f"{self.name}: {option} is {wording}, not {value!r}")

    def _each(self, option: str, graph: Graph) -> dict[Node, Any]:
        value, layers = getattr(self, option), feed_forwards(graph)
        if isinstance(value, tuple) and len(value) != len(layers):
            raise OptionError(f"{self.name}: {option} has {len(value)} values, for {len(layers)} feed-forward layers")
        return dict(zip(layers, value)) if isinstance(value, tuple) else dict.fromkeys(layers, value)

    def _tokens_needed(self, graph: Graph) -> int:
        return max(map(fewest_rows, feed_forwards(graph)))

    def _tokens_wanted(self, graph: Graph, context: Context) -> int:
        return PRUNING_TOKENS

    def _fit(self, graph: Graph, ffn: Node, rows: Rows, keep: float) -> Node:
        raise NotImplementedError

    def _tokens(self, graph: Graph, context: Context) -> int:
        needed = self._tokens_needed(graph)
        breadth = 3 * self.keep if isinstance(self.keep, float) else 1  # wide layers have more weights to fit
        affordable = _affordable(graph, context) * min(max(breadth, 1), 1.5)
        tokens = int(
            self.tokens or max(needed, min(self._tokens_wanted(graph, context), affordable, context.most_tokens))
        )
        if tokens < needed:
            raise OptionError(f"{self.name} needs {needed:,} tokens to fit to, so tokens cannot be {tokens:,}")
        if (found := max(gather(graph, context, tokens).rows.values())) < needed:
            raise InputError(
                f"{self.name} needs {needed:,} tokens to fit to, and the samples give {found:,}. Three quarters of a "
                f"small set are held back, so give {4 * needed:,} tokens or more; tens of thousands do best"
            )
        return tokens

    def settled(self, graph: Graph, context: Context) -> Self:
        if not (layers := feed_forwards(graph)):
            return self
        rows = gather(graph, context, tokens := self._tokens(graph, context)).rows
        keeps = self._each("keep", graph) if self.keep else _shares(graph, context, _SHARES[0])
        if scarce := [node for node in layers if rows[node] < fewest_rows(node) and keeps[node] < 1]:
            context.note(f"{scarce[0].origin}: left dense, as too few of the samples' tokens pass through it")
        return dataclasses.replace(self, keep=tuple(1 if x in scarce else keeps[x] for x in layers), tokens=tokens)

    @property
    def narrows(self) -> bool:
        return any(keep != 1 for keep in (self.keep if isinstance(self.keep, tuple) else [self.keep]))

    def _changed(self, graph: Graph) -> dict[Node, float]:
        return {node: keep for node, keep in self._each("keep", graph).items() if keep < 1}

    def apply(self, graph: Graph, context: Context) -> Graph:
        return graph.replace(self.settled(graph, context).fitted(graph, context))

    def fitted(self, graph: Graph, context: Context) -> dict[Node, Node]:
        return context.once(("fitted", graph, self), lambda: dict(self._fit_in_turn(graph, context)))

    def _fit_in_turn(self, graph: Graph, context: Context) -> Iterator[tuple[Node, Node]]:
        if not (changed := self._changed(graph)):
            return
        samples = gather(graph, context, int(self.tokens or 1)).samples
        targets, replay = _targets(graph, samples, context), Replay(graph, samples, context.check_time)
        for ffn, keep in changed.items():
            x, *before = replay.rows([ffn.args[0], *stream_around(graph, ffn)[1:]])
            after = targets[ffn][: len(x)].float()
            rows = Rows(x, after - sum(before), row_weights(ffn, after), survey(graph, context)[ffn].worth)
            new = self._fit(graph, ffn, rows, keep)
            yield ffn, new
            if ffn is not list(changed)[-1]:
                replay.replace(ffn, new)

    def _widened(self, keeps: Sequence[float]) -> Self:
        return dataclasses.replace(self, keep=tuple(keeps))

    def retreats(self, graph: Graph, context: Context) -> list[Pass]:
        if not self._changed(graph):
            return []
        own, costs = self._each("keep", graph), _costs(graph, context)
        spent = sum(costs[node] * keep for node, keep in own.items()) / sum(costs.values())
        wider = (_shares(graph, context, share) for share in _SHARES if share > 1.2 * spent)
        keeps = dict.fromkeys(tuple(max(own[node], shares[node]) for node in own) for shares in wider)
        return [self._widened(keep) for keep in {**keeps, (1,) * len(own): None}]


def _affordable(graph: Graph, context: Context) -> int:
    sizes, layers = bind_all(graph, context.example)[1], feed_forwards(graph)
    work, tokens = multiplications(graph, sizes), max(compute(product(x.shape[:-1]), sizes) for x in layers)
    run = sum(work.get(node, 0) for node in graph.nodes[: graph.nodes.index(layers[-1]) + 1])
    return int(min(_MOST_MULTIPLICATIONS * tokens / max(run, 1), _MOST_HIDDEN_VALUES / max(map(width_of, layers))))


def stream_around(graph: Graph, ffn: Node) -> list[Node]:
    """The residual stream after a layer and before it; or, if the layer is not added to one, only its result."""
    match graph.users[ffn]:
        case [Node(op="add") as after] if len(set(after.operands)) == 2:
            if (before := next(x for x in after.operands if x is not ffn)).shape == ffn.shape:
                return [after, before]
    return [ffn]


def _targets(graph: Graph, samples: Sequence[Mapping[str, Tensor]], context: Context) -> dict[Node, Tensor]:
    """The original's stream after each layer, so that a layer makes up for earlier passes too.

    A layer that one of those made or trained has no twin there, and then the graph's own streams are taken.
    """
    original, layers = context.original or graph, feed_forwards(graph)
    theirs = {x.origin: x for x in feed_forwards(original)}
    twins = [theirs.get(x.origin) for x in layers]
    are_same = (x and (x.shape, x.args[1:]) == (y.shape, y.args[1:]) for x, y in zip(twins, layers))
    if len(theirs) < len(feed_forwards(original)) or not all(are_same):
        return _streams(graph, samples, context)
    streams = _streams(original, samples, context)
    return {node: streams[theirs[node.origin]] for node in layers}


def _streams(graph: Graph, samples: Sequence[Mapping[str, Tensor]], context: Context) -> dict[Node, Tensor]:
    """Samples are always taken from the start, so the streams of more of them will do."""
    known: dict[int, dict[Node, Tensor]] = context.once(("streams", graph), dict)
    if max(known, default=0) < len(samples):
        replay = Replay(graph, samples, context.check_time)
        known[len(samples)] = {
            ffn: replay.rows(stream_around(graph, ffn)[:1])[0].bfloat16() for ffn in feed_forwards(graph)
        }
    return known[max(known)]


def row_weights(ffn: Node, after: Tensor) -> Tensor:
    """A few tokens, such as a text's first, are a hundred times the size of the rest. The next norm levels that."""
    sizes = after.norm(dim=1)
    if not sizes.isfinite().all():
        raise QualityError(f"the result of {ffn.origin} is not finite on the samples, so nothing can be fitted to it")
    return ((2 * sizes.median() + 1e-12) / (sizes + 1e-12)).clamp(max=1).square()


def _costs(graph: Graph, context: Context) -> dict[Node, float]:
    rows = gather(graph, context, SURVEY_TOKENS).rows_a_call
    return {node: (count + WEIGHT_ROWS) * product(node.args[1].shape) for node, count in rows.items()}


def _shares(graph: Graph, context: Context, total: float) -> dict[Node, float]:
    """Each layer's `keep`, so that all do this share of their work. A layer's grows with the harm of narrowing it."""
    costs, harms = _costs(graph, context), context.once(("narrowing", graph), lambda: _harms(graph, context))
    cost, merit = torch.tensor([*costs.values()]), torch.tensor([harms[x] / costs[x] for x in costs]).double()
    merit = (merit / merit.max().clamp(min=1e-300)).clamp(min=1e-4).sqrt()  # damped, as it is only an estimate
    options = (torch.logspace(-2, 2, 400)[:, None] * merit).clamp(_LEAST_SHARE, 1)
    best = options[((options * cost).sum(1) / cost.sum() - total).abs().argmin()]
    return {x: 1 if keep > _MOST_SHARE else round(keep * 32) / 32 for x, keep in zip(costs, best.tolist())}


def survey(graph: Graph, context: Context) -> dict[Node, Rows]:
    """What each of the original's layers does to a few thousand tokens."""

    def layers() -> Iterator[tuple[Node, Rows]]:
        replay = Replay(graph, gather(graph, context, SURVEY_TOKENS).samples)
        for ffn in feed_forwards(graph):
            x, y, after = (z[:SURVEY_TOKENS] for z in replay.rows([ffn.args[0], ffn, stream_around(graph, ffn)[0]]))
            weight = row_weights(ffn, after)
            yield ffn, Rows(x, y, weight, neuron_worth(Layer.of(ffn), x, after, weight))

    return context.once(("survey", graph), lambda: dict(layers()))


def _harms(graph: Graph, context: Context) -> dict[Node, float]:
    surveyed = survey(graph, context).items()
    pruned = {ffn: nodes.dense(ffn, narrowed(Layer.of(ffn), rows, width_of(ffn, 0.25))) for ffn, rows in surveyed}
    return {node: harm.error for node, harm in estimate_harm(graph, pruned, context, SURVEY_TOKENS // 4).items()}
