"""Builds candidates of one traced model on any back end, and finds the best that holds the budget."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from graphopt.assets import to_bytes
from graphopt.backends.base import Backend, Job
from graphopt.budget import Budget, Candidate, Recipe
from graphopt.errors import GraphError, GraphoptError, QualityError
from graphopt.ir import Graph
from graphopt.ir.serial import Constants, to_json
from graphopt.passes import Context, Fuse, Pass, apply_all
from graphopt.passes.routed.view import routed_view
from graphopt.quality import Judge
from graphopt.runtime.model import Model
from graphopt.runtime.runner import Runner
from graphopt.runtime.signature import Signature

_CLEARLY = 0.9  # a second back end must take no more than this share of the first's time


def graph_after(graph: Graph, context: Context, steps: Recipe) -> Graph:
    """Recipes that begin alike share that work."""
    if not steps:
        return graph
    return context.once(
        ("graph", steps), lambda: apply_all(steps[-1:], graph_after(graph, context, steps[:-1]), context)
    )


@dataclass
class Building:
    graph: Graph
    signature: Signature
    context: Context
    judge: Judge
    max_drop: float | None
    files: Mapping[str, bytes]
    threads: int
    progress: Callable[[str], None]

    def graph_after(self, steps: Recipe) -> Graph:
        return graph_after(self.graph, self.context, steps)

    def job(self, graph: Graph) -> Job:
        to_json(graph, constants := Constants())
        samples = self.context.samples or self.judge.samples
        return Job(graph, constants, self.signature, samples, self.threads, self._is_exact(graph))

    def _is_exact(self, graph: Graph) -> bool:
        return graph.outputs == self.graph_after((Fuse(),)).outputs

    def model(self, job: Job, runner: Runner) -> Model:
        described = {"graph": to_json(job.graph, job.constants), "signature": self.signature.to_json()}
        return Model({**self.files, **{f"{name}.json": to_bytes(data) for name, data in described.items()}}, runner)

    def fastest(self, recipe: Recipe, backends: Sequence[Backend]) -> tuple[Backend, Candidate]:
        first = self._best(recipe, backends[0])
        if len(backends) == 1:
            return backends[0], first
        try:
            second = self._best(recipe, backends[1])
        except GraphoptError as error:
            self.context.note(f"ONNX Runtime was not timed: {error}")
            return backends[0], first
        ours, theirs = map(min, zip(*([self.judge.time(x.model) for x in (first, second)] for _ in range(3))))
        self.context.note(
            "part of the work has no tuned kernel, so both back ends were timed: "
            f"{1e3 * ours:.3g} ms on tvm, {1e3 * theirs:.3g} ms on onnxruntime"
        )
        return (backends[1], second) if theirs < _CLEARLY * ours else (backends[0], first)

    def effective(self, recipe: Recipe) -> list[Pass]:
        """Without the passes that stepped back until they changed nothing, which a second build would refuse."""
        outputs = [self.graph_after(recipe[:count]).outputs for count in range(len(recipe) + 1)]
        return [step for step, before, after in zip(recipe, outputs, outputs[1:]) if before != after]

    def views(self, recipe: Recipe, backend: Backend) -> dict[str, dict[str, Any]]:
        own = routed_view(self.graph, {}, self.context) if self.graph.find("experts") else None
        views = {"experts": own} if own else {}
        for position, step in enumerate(recipe):
            if view := step.view(self.graph_after(recipe[:position]), self.context):
                views[step.name] = view
                if control := step.control():
                    quality = self._attempt(backend, (*recipe[:position], control, *recipe[position + 1 :])).quality
                    view["control"] = asdict(quality)
        return views

    def _best(self, recipe: Recipe, backend: Backend) -> Candidate:
        best = Budget(self.max_drop, functools.partial(self._attempt, backend), self._retreats).best(recipe)
        quality = best.quality
        if self._is_exact(best.graph):
            if not quality.is_exact:
                raise GraphError(f"in float32 the compiled model differs from the original: {quality.outputs}")
        elif quality.drop > (math.inf if self.max_drop is None else self.max_drop):
            raise QualityError(
                f"the drop is {quality.drop:.3g}, over max_drop, and these passes cannot step back further"
            )
        return best

    def _attempt(self, backend: Backend, steps: Recipe) -> Candidate:
        self.progress("compiling")
        known = self.context.known()
        job = self.job(self.graph_after(steps))
        stand_in = backend.stand_in(job)
        model = self.model(job, stand_in or backend.build(job))
        self.progress("measuring")
        quality = self.judge(model, self.max_drop)
        release = functools.partial(self.context.forget, self.context.known() - known)
        return Candidate(steps, job.graph, model, quality, None if stand_in else self.judge.seconds, release)

    def _retreats(self, steps: Recipe, position: int) -> Sequence[Pass]:
        step, before = steps[position], steps[:position]
        return self.context.once(
            ("retreats", before, step), lambda: step.retreats(self.graph_after(before), self.context)
        )
