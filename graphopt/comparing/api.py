"""`compare`: from some models and their inputs to a `Comparison`."""

import contextlib
import datetime
import math
import os
import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime
import torch

import graphopt
from graphopt.comparing import calls as inputs
from graphopt.comparing.agreement import Agreement, is_finite
from graphopt.comparing.calls import Call
from graphopt.comparing.contenders import Compiled, Contender, Eager, is_loaded, open_contender
from graphopt.comparing.footprint import peak_bytes
from graphopt.comparing.gains import EXACT
from graphopt.comparing.intervals import speedup
from graphopt.comparing.ops import time_ops
from graphopt.comparing.results import Build, Comparison, Entry, Machine, Result, Workload
from graphopt.comparing.timing import race, shares
from graphopt.errors import GraphoptError, InputError, OptionError
from graphopt.quality import Metric, call_metric, drop_of, original_score
from graphopt.runtime import processor
from graphopt.runtime.model import Model, thread_count

STAGES = ("opening the models", "measuring memory", "measuring quality", "timing", "timing ops")
_BATCH = 8
Costs = tuple[int, float | None]  # peak bytes, and seconds to load


def compare(
    models: Mapping[str, Any],
    samples: Any = None,
    *,
    batch_sizes: Sequence[int] = (),
    lengths: Sequence[int] = (),
    metric: Metric | None = None,
    threads: int | None = None,
    rows: int | None = None,
    seconds: float = 2.0,
    each_pass: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
) -> Comparison:
    """Runs the models turn by turn on the same inputs and threads, and measures each against the first.

    A model is a `torch.nn.Module`, a graphopt model, or the path of a saved folder or an ONNX file. `samples` are
    calls, or a function from a batch size to calls. Each model is timed for `seconds` on each workload. `each_pass`
    builds the models that lie between the first and each graphopt model, to show what each pass bought.
    """
    _check_options(models, [*batch_sizes, *lengths, *([] if rows is None else [rows])], seconds)
    given = (model.threads for model in models.values() if isinstance(model, Model))
    threads, sources = thread_count(next(given, None) if threads is None else threads), dict(models)
    progress("opening the models")
    contenders = _each(sources, lambda _, source: open_contender(source, threads))
    workloads = _workloads(list(contenders.values()), samples, batch_sizes, lengths, rows)
    main = next(iter(workloads.values()))
    if each_pass:
        between = _between(contenders, _to_fit(samples, main), threads)
        sources, contenders = sources | between, contenders | {name: Compiled(x) for name, x in between.items()}
    notes = ["The inputs are random, so the drops say little about real ones."] if samples is None else []
    for name, contender in contenders.items():
        notes += [f"{name}: {x}" for x in contender.model.report.warnings] if isinstance(contender, Compiled) else []
    largest = max((call for calls in workloads.values() for call in calls), key=lambda call: call.cost)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        for contender in contenders.values():
            stack.enter_context(contender.running())
        progress("measuring memory")
        costs = _each(contenders, lambda name, contender: _costs(sources[name], contender, largest, threads))
        progress("measuring quality")
        scores = _scores(contenders, metric)
        measures = {name: _agreements(contenders, calls, notes) for name, calls in workloads.items()}
        progress("timing")
        timed = [_workload(name, x, contenders, measures[name], scores, seconds) for name, x in workloads.items()]
    progress("timing ops")
    entries = [_entry(name, x, costs[name], main, seconds / 2, name not in models) for name, x in contenders.items()]
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return Comparison(_machine(threads), date, entries, timed, list(dict.fromkeys(notes)))


def _check_options(models: Any, counts: Sequence[Any], seconds: Any) -> None:
    if not isinstance(models, Mapping) or not models or not all(isinstance(name, str) for name in models):
        raise OptionError('models maps names to models, as in {"before": model, "after": fast}')
    if not all(isinstance(count, int | np.integer) and count >= 1 for count in counts):
        raise OptionError(f"batch sizes, lengths and rows are whole numbers from 1, not {counts}")
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise OptionError(f"seconds is a number from 0, not {seconds!r}")


def _each(models: Mapping[str, Any], work: Callable[[str, Any], Any]) -> dict[str, Any]:
    """An error names the model that it came from."""
    results = {}
    for name, model in models.items():
        try:
            results[name] = work(name, model)
        except GraphoptError as error:
            raise type(error)(f"{name}: {error}") from error
        except Exception as error:
            if not isinstance(model, Eager):
                raise
            raise InputError(f"{name} fails on these inputs: {type(error).__name__}: {error}") from error
    return results


def _workloads(
    contenders: Sequence[Contender], samples: Any, batch_sizes: Sequence[int], lengths: Sequence[int], rows: int | None
) -> dict[str, list[Call]]:
    parameters = contenders[0].parameters
    if samples is None:
        surest_first = sorted(contenders, key=lambda x: (not isinstance(x, Compiled), isinstance(x, Eager)))
        if not (signatures := [x.signature for x in surest_first if x.signature]):
            raise InputError("none of the models says what its inputs are; give some samples, or --data")
        return inputs.grid(signatures[0], batch_sizes, lengths, rows)
    if callable(samples) and not lengths:
        return {
            f"batch {size}": inputs.from_samples(samples(size), parameters, rows) for size in batch_sizes or [_BATCH]
        }
    calls = inputs.from_samples(samples(_BATCH) if callable(samples) else samples, parameters, rows)
    return inputs.grid(calls, batch_sizes, lengths, rows) if batch_sizes or lengths else {"samples": calls}


def _to_fit(samples: Any, calls: Sequence[Call]) -> Callable[[], Any]:
    """All the samples where they can be read again, as a pass may need more than a workload has."""
    if samples is None or isinstance(samples, Iterator):
        samples = [args or kwargs for args, kwargs in (call.arguments for call in calls)]
    return lambda: samples(_BATCH) if callable(samples) else samples


def _between(contenders: Mapping[str, Contender], samples: Callable[[], Any], threads: int) -> dict[str, Model]:
    """The first model, built with each shorter beginning of each recipe."""
    first = next(iter(contenders.values()))
    recipes = [contender.model.report.recipe for contender in contenders.values() if isinstance(contender, Compiled)]
    if not isinstance(first, Eager) or not recipes:
        raise OptionError("to time each pass, give the PyTorch model first, and then one that graphopt built from it")
    built: dict[str, Model] = {}
    for recipe in [whole[:count] for whole in recipes for count in range(len(whole))]:
        if recipe not in recipes:
            recipes.append(recipe)
            name = unique(" + ".join([EXACT, *(step["pass"] for step in recipe)]), [*contenders, *built])
            built[name] = graphopt.optimize(first.model, samples(), recipe, max_drop=None, threads=threads)
    return built


def unique(name: str, taken: Sequence[str]) -> str:
    return next(x for x in (name, *(f"{name} ({n + 2})" for n in range(len(taken)))) if x not in taken)


def _costs(source: Any, contender: Contender, largest: Call, threads: int) -> Costs:
    """Those of a second copy, so that no model pays for imports or a cold disk."""
    load_seconds = None

    def load() -> Contender:
        nonlocal load_seconds
        start = time.perf_counter()
        copy = open_contender(source, threads)
        load_seconds = time.perf_counter() - start
        return copy

    if isinstance(source, str | os.PathLike):
        return peak_bytes(lambda: ((copy := load()), copy.bind(largest)())), load_seconds
    if not is_loaded(source):
        load()
    return contender.size() + peak_bytes(contender.bind(largest)), load_seconds


def _scores(contenders: Mapping[str, Contender], metric: Metric | None) -> list[float]:
    if metric is None:
        return []
    first, *others = (contender.model for contender in contenders.values())
    return [original_score(metric, first), *(call_metric(metric, model) for model in others)]


def _agreements(contenders: Mapping[str, Contender], calls: Sequence[Call], notes: list[str]) -> list[dict[str, Any]]:
    """Call by call, so that memory stays level. This is each model's warm-up too."""
    (first_name, first), *others = contenders.items()
    agreements = {name: Agreement(first, other) for name, other in others}
    for call in calls:
        answers = _each(contenders, lambda _, contender, call=call: contender.answer(call))  # type: ignore[misc]
        for name, agreement in agreements.items():
            agreement.add(call, answers[first_name], answers[name])
    measures = {name: agreement.measures() for name, agreement in agreements.items()}
    for name, found in measures.items():
        if not found:
            notes.append(f"{name} has no output like those of {first_name}, so their answers were not compared.")
        elif not is_finite(found):
            notes.append(f"{name} or {first_name} gave answers that are not finite, or that differ in shape.")
    return [{}, *(found if is_finite(found) else {} for found in measures.values())]


def _workload(
    name: str,
    calls: Sequence[Call],
    contenders: Mapping[str, Contender],
    measures: Sequence[dict[str, Any]],
    scores: Sequence[float],
    seconds: float,
) -> Workload:
    timings = race([[contender.bind(call) for call in calls] for contender in contenders.values()], seconds)
    rows_timed = sum(calls[number].rows for share in shares(len(calls)) for number in share)
    results = []
    for number, (model, timing) in enumerate(zip(contenders, timings)):
        pair = [scores[0], scores[number]] if scores else None
        drop = drop_of(measures[number], pair) if number and (pair or measures[number]) else math.nan
        p50, p90, p99 = timing.percentiles(50, 90, 99)
        results.append(
            Result(
                model,
                p50,
                p90,
                p99,
                rows_per_second=rows_timed / sum(timing.rounds),
                timed_calls=sum(map(len, timing.calls.values())),
                rounds=timing.rounds,
                baseline=next(iter(contenders)) if number else None,
                speedup=speedup(timings[0].rounds, timing.rounds) if number else None,
                drop=_finite(drop),
                outputs=measures[number],
                score=_finite(pair[1]) if pair else None,
            )
        )
    lengths = [call.length for call in calls if call.length]
    extremes = [min(lengths), max(lengths)] if lengths else []
    return Workload(name, sum(call.rows for call in calls), len(calls), extremes, inputs.fingerprint(calls), results)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _entry(
    name: str, contender: Contender, costs: Costs, calls: Sequence[Call], seconds: float, is_intermediate: bool
) -> Entry:
    build, ops = None, []
    if isinstance(contender, Compiled):
        report, ops = contender.model.report, time_ops(contender.model, calls, seconds)
        drop = _finite(report.quality.drop)
        build = Build(report.recipe, report.layers, report.notes, report.original_bytes, drop, report.views)
    return Entry(name, contender.runs_on, contender.size(), *costs, build, ops, is_intermediate)


def _machine(threads: int) -> Machine:
    versions = {library.__name__: str(library.__version__) for library in (graphopt, torch, onnxruntime, np)}
    return Machine(
        processor.model_name(),
        processor.usable_cores(),
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        platform.platform(),
        threads,
        {**versions, "python": platform.python_version()},
    )
