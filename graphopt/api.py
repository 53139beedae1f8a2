"""`optimize`, `trace` and `trainable`: from a PyTorch model to a compiled one."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphopt import assets, samples, summary, tiling
from graphopt.assets import to_bytes
from graphopt.backends.base import Backend
from graphopt.budget import Candidate, Recipe
from graphopt.building import Building, graph_after, settled
from graphopt.errors import InputError, OptionError
from graphopt.ir import Graph
from graphopt.ir.trainable import TrainableGraph
from graphopt.passes import Context, Fuse, Int8, Pass, apply_exact, parse
from graphopt.quality import Evidence, Judge, Metric, output_kinds_of
from graphopt.report import Report, Speed, layer_rows, table
from graphopt.runtime.model import Model, thread_count
from graphopt.runtime.signature import Signature
from graphopt.targets import Target
from graphopt.tracing.capture import Captured, capture
from graphopt.tracing.original import Original
from graphopt.training import Trainable

STAGES = ("tracing", "rewriting", "running the original", "compiling", "measuring")
Kinds = Mapping[str, str] | str | None
_PEEKED = 16  # samples whose shapes show which axes vary


@torch.inference_mode(False)  # ranking layers needs gradients
def optimize(
    model: torch.nn.Module,
    samples: Iterable[Any],
    passes: Sequence[str | Pass | dict[str, Any]] | None = None,
    max_drop: float | None = 0.01,
    metric: Metric | None = None,
    target: str = "cpu",
    backend: str = "auto",
    *,
    max_length: int | None = None,
    output_kinds: Kinds = None,
    tokenizer: Any = None,
    threads: int | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Model:
    """The fastest version of `model` that is shown to lose at most `max_drop` of its quality.

    `samples` are calls to the model. `passes=[]` keeps float32 results; None adds int8. `metric(model)` is your own
    score, where higher is better. `tokenizer` is saved with the model, and `progress` is told each of `STAGES`.
    """
    check_budget(max_drop, metric)
    machine, threads, asked = Target(target, backend), thread_count(threads), _recipe(passes)
    found = traced(model, samples, max_length, progress, asked)
    if (is_rounded := bool(found.graph.find("dequantize_weight"))) and passes:
        raise OptionError("this model was trained with int8, so no pass can change it; leave passes unset")
    building, backends = building_for(
        model, found, machine, max_drop, metric, output_kinds, tokenizer, threads, progress
    )
    if is_rounded or not backends[0].has_int8:
        asked = tuple(step for step in asked if not isinstance(step, Int8))
    recipe = building.settled(asked, must_change=bool(passes))
    chosen, best = building.fastest(recipe, backends)
    written = [step.to_json() for step in building.effective(best.recipe) if not isinstance(step, Fuse)]
    notes, views = summary.left_alone(best.graph, recipe, best.recipe), building.views(best.recipe, chosen)
    return finished(model, building, machine, chosen, best, written, notes, views)


def building_for(
    model: torch.nn.Module,
    found: Traced,
    machine: Target,
    max_drop: float | None,
    metric: Metric | None,
    output_kinds: Kinds,
    tokenizer: Any,
    threads: int,
    progress: Callable[[str], None],
) -> tuple[Building, list[Backend]]:
    original, signature, graph, context, judging = found
    files, backends = _assets(model) | assets.tokenizer_assets(tokenizer), machine.backends(graph, context)
    context.seven_bits_are_faster = backends[0].seven_bits_are_faster
    progress("running the original")
    kinds = stated_kinds(model, output_kinds)
    judge = Judge.of_original(original, signature, graph, judging, context.real_positions, kinds, metric)
    context.kinds = judge.kinds
    return Building(graph, signature, context, judge, max_drop, files, threads, progress), backends


def stated_kinds(model: torch.nn.Module, output_kinds: Kinds) -> Kinds:
    return model.output_kinds if isinstance(model, Trainable) and output_kinds is None else output_kinds


def finished(
    model: torch.nn.Module,
    building: Building,
    machine: Target,
    backend: Backend,
    best: Candidate,
    recipe: list[dict[str, Any]],
    notes: list[str],
    views: dict[str, dict[str, Any]],
) -> Model:
    """The chosen candidate, with its report."""
    job, (fast, own_views), judge, speed = (
        building.job(best.graph),
        building.finished(best, backend),
        building.judge,
        None,
    )
    if best.seconds is not None:
        seconds = judge.times(fast)[0] if machine.device == "cuda" else best.seconds  # a GPU's first pass tunes
        speed = Speed(judge.original_seconds, seconds, building.threads, fast.runner.processor, fast.instruction_set)
    report = Report(
        recipe=recipe,
        layers=summary.layer_counts(building.graph, best.graph),
        notes=building.context.notes + notes + backend.notes(job),
        quality=best.quality,
        speed=speed,
        original_bytes=sum(x.nbytes for x in (*model.parameters(), *model.buffers())),
        bytes=summary.weight_bytes(best.graph),
        warnings=summary.moved_embeddings(best.graph, best.quality),
        views=views | own_views,
    )
    fast.files |= {"report.json": to_bytes(report.to_json()), "recipe.json": to_bytes(report.recipe)}
    fast.evidence = Evidence(judge, job.samples)
    return fast


def trace(model: torch.nn.Module, samples: Iterable[Any], *, max_length: int | None = None) -> Graph:
    """The model's graph after the exact rewrites, as a pass of your own receives it."""
    return traced(model, samples, max_length, lambda stage: None).graph


@torch.inference_mode(False)
def trainable(
    model: torch.nn.Module,
    samples: Iterable[Any],
    passes: Sequence[str | Pass | dict[str, Any]] = (),
    *,
    balance: float = 0.01,
    jitter: float = 0.01,
    max_length: int | None = None,
) -> Trainable:
    """A copy of `model` with `passes` applied and no budget held, to train and then give to `optimize`.

    `balance` weighs the routers' balance losses in its `auxiliary_loss`. `jitter` is the noise on a router's input.
    """
    steps = _recipe(passes or [])
    steps = steps[:-1] if isinstance(steps[-1], Fuse) else steps  # whole layers can still be restructured afterwards
    if not all(isinstance(x, int | float) and 0 <= x < math.inf for x in (balance, jitter)):
        raise OptionError(f"balance and jitter are numbers from 0, not {balance!r} and {jitter!r}")
    original, signature, graph, context, _ = traced(model, samples, max_length, lambda stage: None, steps)
    context.kinds = output_kinds_of(signature, graph, original, None)
    after = functools.partial(graph_after, graph, context)
    layers = TrainableGraph(after(settled(steps, after, context, must_change=True)), None, balance, jitter)
    return Trainable(layers, signature, context.real_positions, _assets(model), context.kinds)


def _assets(model: torch.nn.Module) -> dict[str, bytes]:
    return model.files if isinstance(model, Trainable) else assets.model_assets(model)


def inspect(model: torch.nn.Module, samples: Iterable[Any], graph: bool = False) -> str:
    """What graphopt recognises in a model and what it would leave alone, in words."""
    found = traced(model, samples, None, lambda stage: None)
    Target("cpu", "auto").backends(found.graph, found.context)  # notes the ops that have no kernel
    counts = {
        name: count for name, count in summary.layer_counts(found.graph, found.graph).items() if "int8" not in name
    }
    parts = [found.signature, table(layer_rows(counts, found.context.notes)), *([found.graph] if graph else [])]
    return "\n".join(map(str, parts))


class Traced(NamedTuple):
    original: Original
    signature: Signature
    graph: Graph
    context: Context
    judging: list[dict[str, torch.Tensor]]


def traced(
    model: torch.nn.Module,
    calls: Any,
    max_length: int | None,
    progress: Callable[[str], None],
    asked: Recipe = (),
) -> Traced:
    if max_length is not None and not (isinstance(max_length, int) and max_length >= 2):
        raise OptionError(f"max_length must be a whole number from 2, not {max_length!r}")
    if max_length is not None and isinstance(model, Trainable):
        raise OptionError("this model's max_length was set when it was made trainable; give it there")
    progress("tracing")
    rest: Iterator[Any] = samples.stream(calls)
    if isinstance(model, Trainable):
        rest = map(functools.partial(samples.by_name, model.signature), rest)
    if not (first := list(itertools.islice(rest, _PEEKED))):
        raise InputError("there are no samples; give at least one call to the model")
    original = Original(model, first[0])
    if positions := tiling.positions_in(asked, max_length):
        captured, tile = tiling.capture_tiled(original, [original.tensors(sample) for sample in first], positions)
    elif isinstance(model, Trainable):
        captured = Captured(model.graph, model.signature)
    else:
        captured = capture(original, [original.tensors(sample) for sample in first], max_length)
    checked = (samples.checked(sample, original, captured.signature) for sample in itertools.chain(first, rest))
    drawn = samples.draw(checked, captured.graph, captured.signature)
    progress("rewriting")
    whole = map(original.tensors, first)
    batch = statistics.mean(samples.rows_in(captured.graph, sample) for sample in whole)
    context = Context(drawn.judging[0], drawn.fitting, batch=batch, unread=drawn.rest, judging=drawn.judging)
    if isinstance(model, Trainable):  # it has had the exact rewrites
        context.original, context.real_positions = captured.graph, dict(model.real_positions)
    else:
        context.original = apply_exact(captured.graph, context)
    if positions:
        context.original = tiling.within_tiles(context.original, tile)
        original = tiling.TiledOriginal(original, context.original, captured.signature)
    return Traced(original, captured.signature, context.original, context, drawn.judging)


def check_budget(max_drop: float | None, metric: Metric | None) -> None:
    if max_drop is not None and not (isinstance(max_drop, int | float) and 0 <= max_drop <= 1):
        raise OptionError(f"max_drop is a share from 0 to 1, or None, not {max_drop!r}")
    if metric is not None and not callable(metric):
        raise OptionError(f"metric must be a function of the model, not {metric!r}")


def _recipe(passes: Sequence[str | Pass | dict[str, Any]] | None) -> Recipe:
    """Passes that restructure layers come before fusion, and those that change number formats after it."""
    passes = [passes] if isinstance(passes, str | Pass) else passes
    steps = [Int8()] if passes is None else [parse(step) for step in passes]
    return *(step for step in steps if not step.after_fusion), Fuse(), *(step for step in steps if step.after_fusion)
