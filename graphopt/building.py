"""Builds candidates of one traced model on any back end, and finds the best that holds the budget."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from graphopt.assets import to_bytes
from graphopt.backends.base import Backend, Job
from graphopt.budget import Budget, Candidate, Recipe
from graphopt.decoding import Decoding, decoding_of, measured, roles_in
from graphopt.errors import GraphError, GraphoptError, OptionError, QualityError
from graphopt.ir import Graph
from graphopt.ir.serial import Constants, to_json
from graphopt.passes import Context, Fuse, Pass, apply_all
from graphopt.passes.routed.view import routed_view
from graphopt.quality import Judge
from graphopt.report import EXACT_DROP
from graphopt.runtime.model import Model
from graphopt.runtime.runner import Runner
from graphopt.runtime.signature import Signature

_CLEARLY = 0.9  # a second back end must take no more than this share of the first's time
_CACHE_SHARE = 0.25  # of the budget


def graph_after(graph: Graph, context: Context, steps: Recipe) -> Graph:
    """Recipes that begin alike share that work."""
    if not steps:
        return graph
    return context.once(
        ("graph", steps), lambda: apply_all(steps[-1:], graph_after(graph, context, steps[:-1]), context)
    )


def settled(asked: Recipe, graph_after: Callable[[Recipe], Graph], context: Context, must_change: bool) -> Recipe:
    recipe: Recipe = ()
    for step in asked:
        before = graph_after(recipe)
        recipe = (*recipe, step.settled(before, context))
        if must_change and step.needs and graph_after(recipe).outputs == before.outputs:
            raise OptionError(f"the {step.name} pass changes nothing in this model: {step.needs}")
    return recipe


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

    def __post_init__(self) -> None:
        self.attempt_seconds = 0.0  # the least that building and measuring a graph has taken
        self._roles, self._resumed = roles_in(self.graph, self.signature, self.context), {Recipe()}

    def graph_after(self, steps: Recipe) -> Graph:
        return graph_after(self.graph, self.context, steps)

    def resume(self, steps: Recipe, graph: Graph) -> None:
        """Takes a graph that was kept for what these steps give, so that they are not taken again."""
        self._resumed.add(steps)
        self.context.once(("graph", steps), lambda: graph)

    def job(self, graph: Graph, decoding: Decoding | None = None) -> Job:
        to_json(graph, constants := Constants())
        samples, parts = self.context.samples or self.judge.samples, decoding.parts if decoding else {}
        return Job(graph, constants, self.signature, samples, self.threads, self._is_exact(graph), parts)

    def _is_exact(self, graph: Graph) -> bool:
        return graph.outputs == self.graph_after((Fuse(),)).outputs and not graph.find("dequantize_weight")

    def model(self, job: Job, runner: Runner, decoding: Decoding | None = None) -> Model:
        described = {"graph": to_json(job.graph, job.constants), "signature": self.signature.to_json()}
        described |= {"decoder": decoding.roles.to_json()} if decoding else {}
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
        ours, theirs = self.judge.times(first.model, second.model)
        self.context.note(
            "part of the work has no tuned kernel, so both back ends were timed: "
            f"{1e3 * ours:.3g} ms on tvm, {1e3 * theirs:.3g} ms on onnxruntime"
        )
        return (backends[1], second) if theirs < _CLEARLY * ours else (backends[0], first)

    def finished(self, best: Candidate, backend: Backend) -> tuple[Model, dict[str, dict[str, Any]]]:
        """The model to return, which generates if it can, and the view of that."""
        decoding, views = None, {}
        for decoding in self._decodings(best.graph, best.recipe, backend):
            if decoding.refusal:
                self.context.note(f"generate takes a whole forward pass for each token, as {decoding.refusal}")
                break
            model, is_real = self.built(best.graph, backend, decoding)
            view = {"cache_bits": decoding.cache_bits, **measured(model, self.graph, self.judge.samples)}
            if self._cache_holds(best, view):
                views = {"decoding": view}
                if is_real:
                    return model, views
                break
        if not decoding and best.seconds is not None:
            return best.model, views
        job = self.job(best.graph, decoding)
        return self.model(job, backend.build(job), decoding), views

    def _decodings(self, graph: Graph, recipe: Recipe, backend: Backend) -> Iterator[Decoding]:
        """From the fastest to the most careful."""
        if not self._roles:
            return
        is_rounded = graph.find("quantize") and all(getattr(step, "cache_bits", 8) != 32 for step in recipe)
        for bits in (bits for bits in backend.cache_bits if bits == 32 or is_rounded):
            yield decoding_of(graph, self.signature, self._roles, bits)
        reason = "with a cache its scores differ" if backend.cache_bits else "PyTorch runs it"
        yield Decoding(self._roles, refusal=reason)

    def _cache_holds(self, best: Candidate, view: Mapping[str, Any]) -> bool:
        """A cache in float32 may add only the noise of rounding in another order. One in 8 bits must come cheap."""
        added = view["stepped"] - view["forward"]
        if view["cache_bits"] == 32:
            return added <= EXACT_DROP + view["forward"]
        budget = math.inf if self.max_drop is None else self.max_drop
        return added <= min(_CACHE_SHARE * budget, budget - best.quality.drop)

    def built(self, graph: Graph, backend: Backend, decoding: Decoding | None = None) -> tuple[Model, bool]:
        """A model to measure, and whether it is the real one and no stand-in."""
        stand_in = backend.stand_in(job := self.job(graph, decoding))
        return self.model(job, stand_in or backend.build(job), decoding), not stand_in

    def effective(self, recipe: Recipe) -> list[Pass]:
        """Without the passes that stepped back until they changed nothing, which a second build would refuse."""
        start = max(count for count in range(len(recipe) + 1) if recipe[:count] in self._resumed)
        outputs = [self.graph_after(recipe[:count]).outputs for count in range(start, len(recipe) + 1)]
        later = zip(recipe[start:], outputs, outputs[1:])
        return [*recipe[:start], *(step for step, before, after in later if before != after)]

    def views(self, recipe: Recipe, backend: Backend) -> dict[str, dict[str, Any]]:
        own = routed_view(self.graph, {}, self.context) if self.graph.find("experts") else None
        views = {"experts": own} if own else {}
        for position, step in enumerate(recipe):
            if view := step.view(self.graph_after(recipe[:position]), self.context):
                views[step.name] = view
                if control := step.control():
                    quality = self.attempt(backend, (*recipe[:position], control, *recipe[position + 1 :])).quality
                    view["control"] = asdict(quality)
        return views

    def _best(self, recipe: Recipe, backend: Backend) -> Candidate:
        best = Budget(self.max_drop, functools.partial(self.attempt, backend), self._retreats).best(recipe)
        quality = best.quality
        if self._is_exact(best.graph):
            if not quality.is_exact:
                raise GraphError(f"in float32 the compiled model differs from the original: {quality.outputs}")
        elif quality.drop > (math.inf if self.max_drop is None else self.max_drop):
            raise QualityError(
                f"the drop is {quality.drop:.3g}, over max_drop, and these passes cannot step back further"
            )
        return best

    def attempt(self, backend: Backend, steps: Recipe) -> Candidate:
        self.progress("compiling")
        known = self.context.known()
        candidate = self.measured(backend, steps, self.graph_after(steps))
        return candidate._replace(release=functools.partial(self.context.forget, self.context.known() - known))

    def measured(self, backend: Backend, steps: Recipe, graph: Graph) -> Candidate:
        self.context.check_time()
        decoding = next(self._decodings(graph, steps, backend), None) if self.judge.has_metric else None
        start = time.monotonic()
        model, is_real = self.built(graph, backend, decoding)
        self.progress("measuring")
        quality = self.judge(model, self.max_drop)
        self.attempt_seconds = min(self.attempt_seconds or math.inf, time.monotonic() - start)
        return Candidate(steps, graph, model, quality, self.judge.seconds if is_real else None, lambda: None)

    def settled(self, asked: Recipe, must_change: bool = False) -> Recipe:
        return settled(asked, self.graph_after, self.context, must_change)

    def _retreats(self, steps: Recipe, position: int) -> Sequence[Pass]:
        step, before = steps[position], steps[:position]
        return self.context.once(
            ("retreats", before, step), lambda: step.retreats(self.graph_after(before), self.context)
        )
