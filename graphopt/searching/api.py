"""`search`: from a PyTorch model to the fastest compiled one that many tries can find."""

import contextlib
import dataclasses
import hashlib
import itertools
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import graphopt
from graphopt import api
from graphopt.backends.base import Backend
from graphopt.budget import Candidate
from graphopt.building import Building
from graphopt.errors import OptionError
from graphopt.ir import Graph
from graphopt.passes import parse
from graphopt.quality import Judge, Metric
from graphopt.report import Quality
from graphopt.runtime.model import Model, thread_count
from graphopt.searching.cluster import Cluster, connect
from graphopt.searching.evolution import Method
from graphopt.searching.finalists import Finalists, Point, front_of
from graphopt.searching.journal import Journal
from graphopt.searching.schedule import Schedule, SketchAll
from graphopt.searching.sketches import Sketcher
from graphopt.targets import Target

_ROUND = 4  # children that are tried together, at the least
_CONSISTENT = 1.5  # times the error on the rows that chose a model: more than that on new rows does not confirm it


@torch.inference_mode(False)
def search(
    model: torch.nn.Module,
    samples: Iterable[Any],
    max_drop: float = 0.01,
    metric: Metric | None = None,
    time_limit: float = 600,
    target: str = "cpu",
    *,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    ray: str | None = None,
    backend: str = "auto",
    max_length: int | None = None,
    output_kinds: Mapping[str, str] | str | None = None,
    tokenizer: Any = None,
    threads: int | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Model:
    """As `optimize`, but it chooses the passes, layer by layer, in `time_limit` seconds.

    A search that is killed goes on from its `checkpoint` folder. `ray` is the address of a cluster, such as "auto".
    """
    started = time.monotonic()
    _check_options(max_drop, metric, time_limit, seed)
    machine, threads, cluster = Target(target, backend), thread_count(threads), ray and connect(ray)
    traced = api.traced(model, samples, max_length, progress)
    fresh = _held_back(traced)
    building, (chosen, *_) = api.building_for(
        model, traced, machine, max_drop, metric, output_kinds, tokenizer, threads, progress
    )
    subject = _digest(building, [graphopt.__version__, max_drop, bool(metric), time_limit, target, backend, seed])
    with tempfile.TemporaryDirectory() as scratch:
        journal = Journal(Path(checkpoint or scratch), subject, started)
        schedule = Schedule(building, chosen, journal, time_limit, seed)
        schedule.warm_start()
        schedule.thin()
        with _sketching(building, schedule.space.graph, cluster) as (sketch_all, workers):
            evolution = schedule.evolution(sketch_all, Method())
            schedule.run(evolution, journal.recall("round", lambda: max(workers, _ROUND)))
        real = traced.context.real_positions
        kinds = api.stated_kinds(model, output_kinds)
        confirming = Judge.of_original(traced.original, traced.signature, traced.graph, fresh, real, kinds, None)
        point, best, confirmed = _winner(building, chosen, journal, schedule.finalists, confirming)
    finalists = schedule.finalists
    view = {
        "candidates": sum(bool(member.estimates) for member in evolution.members.values()),
        "finalists": len(finalists.points),
        "crashes": [*schedule.space.failures, *finalists.failures],
        "seconds": journal.clock,
        "confirmed": dataclasses.asdict(confirmed),
        "front": [
            {name: getattr(x, name) for name in ("speedup", "bytes", "drop", "recipe")} | {"chosen": x is point}
            for x in front_of(finalists.points, point)
        ],
    }
    return api.finished(model, building, machine, chosen, best, point.recipe, [], {"search": view})


def _check_options(max_drop: float, metric: Metric | None, time_limit: float, seed: int) -> None:
    api.check_budget(max_drop, metric)
    if max_drop is None:
        raise OptionError("a search needs a budget: max_drop is a share from 0 to 1")
    if not (isinstance(time_limit, int | float) and 0 < time_limit < math.inf):
        raise OptionError(f"time_limit is a number of seconds above 0, not {time_limit!r}")
    if not isinstance(seed, int):
        raise OptionError(f"seed is a whole number, not {seed!r}")


def _held_back(traced: api.Traced) -> list[Any]:
    """Samples that nothing is fitted to or chosen by: new ones or, failing that, some of those that would judge."""
    fresh = list(itertools.islice(traced.context.unread, wanted := -(-len(traced.judging) // 2)))
    if len(traced.judging) < 2 and not fresh:
        raise OptionError("a search needs more samples, to confirm its choice on; give a few thousand rows")
    return fresh + [traced.judging.pop() for _ in range(0 if 2 * len(fresh) >= wanted else max(wanted * 2 // 3, 1))]


def _digest(building: Building, options: list[Any]) -> str:
    digest = hashlib.sha256(f"{options} {building.graph}".encode())
    samples = (x for sample in building.judge.samples for x in sample.values())
    for tensor in (*(node.tensor for node in building.graph.find("constant")), *samples):
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


@contextlib.contextmanager
def _sketching(building: Building, graph: Graph, ray: Any) -> Iterator[tuple[SketchAll, int]]:
    """And how many can be sketched at once."""
    sketcher = Sketcher(graph, building.context, building.judge)
    if not ray:
        yield lambda tasks, seconds: map(sketcher, tasks), 1
        return
    with contextlib.closing(Cluster(ray, sketcher)) as cluster:
        yield cluster.sketch_all, len(cluster.workers)


def _winner(
    building: Building, backend: Backend, journal: Journal, finalists: Finalists, confirming: Judge
) -> tuple[Point, Candidate, Quality]:
    """The fastest that holds on the new rows too. A metric has none, so there the error must be as it was."""
    for point in finalists.holding():
        best = building.measured(backend, tuple(map(parse, point.recipe)), journal.kept(point.name))
        confirmed, budget = confirming(best.model, building.max_drop), building.max_drop or 0
        most = max(budget, _CONSISTENT * point.label_free_drop) if building.judge.has_metric else budget
        if point.is_safe or confirmed.drop <= most:
            break
    return point, best, confirmed
