"""How far a compiled model is from the original. No labels are needed, every output counts, and padding never does."""

import copy
import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphopt.comparing.timing import race
from graphopt.errors import OptionError, QualityError
from graphopt.ir import Graph, Node, evaluate
from graphopt.ir.interpreter import bind
from graphopt.ir.ops import MASKED
from graphopt.report import Quality
from graphopt.runtime import outputs
from graphopt.runtime.model import Model
from graphopt.runtime.runner import Runner
from graphopt.runtime.signature import Signature
from graphopt.tracing.original import Inputs, Original

Metric = Callable[[Any], float]
Sums = dict[str, float]
KINDS = ("scores", "values")
_TIMED_SECONDS = 0.5


class Tally:
    """Adds up how far one output is from the right answers, call by call."""

    def __init__(self, kind: str) -> None:
        (self._sum, self._finish), self._total = _MEASURES[kind], Counter[str]()

    def add(self, found: Tensor, wanted: Tensor, real: Tensor | None) -> None:
        if found.shape != wanted.shape:  # a size that depends on the data has changed
            found = torch.full(wanted.shape, math.nan)
        self._total.update(
            self._sum(found, wanted, (torch.tensor(True) if real is None else real).expand(wanted.shape))
        )

    def measures(self) -> dict[str, float]:
        return self._finish(self._total)  # type: ignore[arg-type]


class Judge:
    """Holds the right answers on the judging samples, and measures candidates against them.

    `real` has, for each sample and each output with padding, where there is none.
    """

    def __init__(
        self,
        signature: Signature,
        samples: Sequence[Inputs],
        answers: Sequence[Sequence[Tensor]],
        real: Sequence[Mapping[int, Tensor]],
        kinds: Sequence[str],
    ) -> None:
        self.samples, self._answers, self._real, self.kinds = samples, answers, real, list(kinds)
        self._names = list(outputs.names(signature.structure))
        self._calls = [signature.check(sample) for sample in samples]
        self.original_seconds = self.seconds = self._score = math.nan
        self._metric: Metric | None = None

    @classmethod
    def of_original(
        cls,
        original: Original,
        signature: Signature,
        graph: Graph,
        samples: Sequence[Inputs],
        real_positions: Mapping[int, Node],
        kinds: Mapping[str, str] | str | None,
        metric: Metric | None,
    ) -> Judge:
        stated = output_kinds_of(signature, graph, original, kinds)
        real = [dict(zip(real_positions, evaluate(real_positions.values(), *bind(graph, x)))) for x in samples]
        start = time.perf_counter()
        judge = cls(signature, samples, [original(sample) for sample in samples], real, stated)
        judge.original_seconds, judge._metric = time.perf_counter() - start, metric
        if metric:
            with original.inference():
                judge._score = original_score(metric, original.scored)
        return judge

    @property
    def has_metric(self) -> bool:
        return self._metric is not None

    def times(self, *models: Model) -> list[float]:
        """The seconds that each takes over the samples. They take turns, since a machine's own speed drifts."""
        runs = [[functools.partial(model.runner.run, *call) for call in self._calls] for model in models]
        return [sum(map(min, timings.calls.values())) for timings in race(runs, _TIMED_SECONDS)]

    def first(self, share: float) -> Judge:
        """Of this share of the samples, and with no metric."""
        part = copy.copy(self)
        part._calls, part._metric = self._calls[: math.ceil(share * len(self._calls))], None
        return part

    def measures(self, runner: Runner) -> dict[str, dict[str, float]]:
        tallies = [Tally(kind) for kind in self.kinds]
        start = time.perf_counter()
        results = [runner.run(*call) for call in self._calls]
        self.seconds = time.perf_counter() - start
        for found, answers, real in zip(results, self._answers, self._real):
            for number, tally in enumerate(tallies):
                tally.add(torch.from_numpy(found[number]), answers[number], real.get(number))
        return {name: tally.measures() for name, tally in zip(self._names, tallies)}

    def __call__(self, model: Model, max_drop: float | None) -> Quality:
        measures = self.measures(model.runner)
        scores = [self._score, call_metric(self._metric, model)] if self._metric else None
        lengths = [sizes["length"] for _, sizes in self._calls if "length" in sizes]
        return Quality(
            drop=drop_of(measures, scores),
            max_drop=max_drop,
            outputs=measures,
            rows=sum(sizes.get("batch", 1) for _, sizes in self._calls),
            lengths=[min(lengths), max(lengths)] if lengths else [],
            metric=scores,
        )


class Evidence(NamedTuple):
    judge: Judge
    fitting: Sequence[Mapping[str, Tensor]]


def kinds_in(quality: Quality) -> list[str]:
    """The kind of each output, from the measures that were taken of it."""
    kinds = {"KL divergence": "scores", "relative error": "values", "share changed": "ids"}
    return [next(kinds[name] for name in measures if name in kinds) for measures in quality.outputs.values()]


def drop_of(measures: Mapping[str, Mapping[str, float]], scores: Sequence[float] | None) -> float:
    """The share of the user's score that is lost or, without one, the worst of the measures."""
    drops = [(scores[0] - scores[1]) / abs(scores[0])] if scores else [x for m in measures.values() for x in m.values()]
    return math.inf if any(map(math.isnan, drops)) else max(drops)


def is_computed(output: Tensor) -> Tensor:
    """In a compiled model's output, padding is a token of zeros, or a score that can never win."""
    return (output != 0).any(-1, keepdim=True) & ~(output <= -MASKED)


def guess_kind(name: str, shape: Sequence[Any], model: Any) -> str:
    """Of a floating-point output."""
    problem = getattr(getattr(model, "config", None), "problem_type", None)
    is_choice = name.endswith("logits") and problem in (None, "single_label_classification")
    return "scores" if is_choice and len(shape) > 1 and shape[-1] != 1 else "values"


def original_score(metric: Metric, model: Any) -> float:
    if not math.isfinite(score := call_metric(metric, model)) or score == 0:
        raise QualityError(f"the metric gives {score} for the original, so no share of it can be lost")
    return score


def call_metric(metric: Metric, model: Any) -> float:
    score = metric(model)
    try:
        return float(score)
    except (TypeError, ValueError) as error:
        raise QualityError(f"the metric must return one number, not {type(score).__name__}") from error


def output_kinds_of(
    signature: Signature, graph: Graph, original: Original, stated: Mapping[str, str] | str | None
) -> list[str]:
    names = list(outputs.names(signature.structure))
    stated = dict.fromkeys(names, stated) if isinstance(stated, str) else dict(stated or {})
    for name, kind in stated.items():
        if name not in names or kind not in KINDS:
            raise OptionError(f"output_kinds maps outputs ({', '.join(names)}) to one of {KINDS}, not {name} to {kind}")
    return [
        stated.get(name) or guess_kind(name, node.shape, original.model) if node.dtype.is_floating_point else "ids"
        for name, node in zip(names, graph.outputs)
    ]


def _sum_scores(found: Tensor, wanted: Tensor, real: Tensor) -> Sums:
    rows = real.any(-1)
    new, old = (x.masked_fill(~real, -math.inf)[rows].log_softmax(-1) for x in (found, wanted))
    truth = old.exp()
    return {
        "rows": len(truth),
        "best": float(truth.amax(-1).sum()),
        "chosen": float(truth.gather(-1, new.argmax(-1, keepdim=True)).sum()),
        "divergence": float((truth * (old - new)).where(truth > 0, 0).sum()),
    }


def _from_scores(total: Sums) -> dict[str, float]:
    """The original's probabilities are taken as the truth, so a flip between near ties costs little."""
    lost = 1 - total["chosen"] / total["best"] if total["best"] else 0.0
    return {"expected accuracy lost": lost, "KL divergence": total["divergence"] / max(total["rows"], 1)}


def _sum_values(found: Tensor, wanted: Tensor, real: Tensor) -> Sums:
    counted = real & (wanted.abs() < MASKED)
    new, old = found[counted].double(), wanted[counted].double()
    return {
        "count": len(old),
        "sum": float(old.sum()),
        "squares": float(old @ old),
        "error": float((new - old).square().sum()),
    }


def _from_values(total: Sums) -> dict[str, float]:
    spread = total["squares"] - total["sum"] ** 2 / max(total["count"], 1)
    spread = spread if spread > 1e-9 * total["squares"] else total["squares"]  # a single value has no variance
    return {"relative error": total["error"] / 2 / (spread or 1)}


def _sum_ids(found: Tensor, wanted: Tensor, real: Tensor) -> Sums:
    return {"count": int(real.sum()), "changed": int(((found != wanted) & real).sum())}


_MEASURES: dict[str, tuple[Callable[[Tensor, Tensor, Tensor], Sums], Callable[[Sums], dict[str, float]]]] = {
    "scores": (_sum_scores, _from_scores),
    "values": (_sum_values, _from_values),
    "ids": (_sum_ids, lambda total: {"share changed": total["changed"] / max(total["count"], 1)}),
}
