"""Shares a search's time between `optimize`'s own recipes, thinning, evolution, and finalists."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from graphopt.backends.base import Backend
from graphopt.budget import Candidate, Recipe
from graphopt.building import Building
from graphopt.errors import InputError, OptionError
from graphopt.passes import BigBird, Distil, Experts, Fuse, Int8, Pass, parse
from graphopt.passes.base import OutOfTime
from graphopt.samples import tokens_in
from graphopt.searching.evolution import Evolution, Genome, Member, Method, Screen
from graphopt.searching.finalists import Finalists, Point
from graphopt.searching.journal import Journal
from graphopt.searching.seeds import with_fewer_heads
from graphopt.searching.sketches import STAGE_TOKENS, Task
from graphopt.searching.space import Space
from graphopt.searching.thinning import NEAR_MISS, Thinned, blocks, leaving, thinnest

SketchAll = Callable[[list[Task], float], Iterable[Any]]  # within so many seconds

# Shares of the time limit.
_WARM_START, _FIRST_EVOLUTION, _LATER_EVOLUTION, _ONE_FIT, _TRAINING = 0.4, 0.08, 0.02, 0.12, 0.09
_GENTLE_RATE = 0.002  # of training, for a finalist that is already close


class Schedule:
    def __init__(self, building: Building, backend: Backend, journal: Journal, limit: float, seed: int) -> None:
        self._building, self._backend, self._journal, self._limit, self._seed = building, backend, journal, limit, seed
        self.finalists, self._end, self._training_helps = Finalists(building, backend, journal), math.inf, True
        fused, self._known = building.graph_after((Fuse(),)), dict[Genome, Point]()
        self._int8 = Int8().settled(fused, building.context) if backend.has_int8 else None
        self.space, self._training = Space(building, self._int8), Distil(_TRAINING * limit, weights="layers")

    @property
    def _left(self) -> float:
        return self._end - self._journal.clock

    @contextlib.contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        self._building.context.deadline = time.monotonic() + min(seconds, self._left)
        try:
            yield
        finally:
            self._building.context.deadline = math.inf

    def warm_start(self) -> None:
        """The default, which is built whatever the limit, and then each pass that restructures layers."""
        building, journal = self._building, self._journal
        pace = journal.recall(
            "pace", lambda: building.judge.original_seconds / tokens_in(building.graph, building.judge.samples)
        )
        building.context.most_tokens, start = _ONE_FIT * self._limit / pace, journal.clock
        self._optimized()
        self._weigh_rounding()
        self._end = self._limit - journal.recall(
            "reserve", lambda: 2 * building.attempt_seconds + building.judge.original_seconds
        )
        self._finalist_seconds = journal.clock - start + _ONE_FIT / 2 * self._limit
        for step in (step for step in (BigBird(), Experts()) if any(name == step.name for name, _ in self.space.sites)):
            with self._within(_WARM_START * self._limit - (journal.clock - start)):
                self._optimized(step)

    def _optimized(self, *steps: Pass) -> None:
        def best() -> Candidate:
            try:
                recipe = self._building.settled((*steps, Fuse(), *([Int8()] if self._int8 else [])))
            except (InputError, OptionError) as error:  # it does not suit this model, which is no crash
                raise OutOfTime from error
            return self._building.fastest(recipe, [self._backend])[1]

        with self._building.context.forgetting(self._building.graph):
            point = self.finalists.add(best, is_safe=True)
        if point:
            self._known.setdefault(self.space.genome(tuple(map(parse, point.recipe))), point)

    def thin(self) -> None:
        """If that gives the fastest model so far, evolution goes on from it."""
        building, finalists, points = self._building, self.finalists, dict[Recipe, Point]()
        depth, rounding = len(blocks(building.graph)), [self._int8] if self._int8 else []

        def attempt(start: Thinned, count: int) -> Thinned | None:
            steps = [leaving(count, start.graph)] * (count < len(blocks(start.graph)))
            recipe, name = (*start.recipe, *steps, self._training), f"thinned-{len(points)}"

            def make() -> Candidate:
                self._journal.keep(name, building.graph_after(recipe))
                return building.attempt(self._backend, (*recipe, Fuse(), *rounding))

            can_win = depth / count > finalists.holding()[0].speedup
            if not (can_win and building.context.spare and self._left > 1.5 * self._training.seconds):
                return None
            with building.context.forgetting(building.graph), self._within(math.inf):
                building.resume(start.recipe, start.graph)
                if not (point := finalists.add(make, modelled=depth / count)):
                    return None
            points[recipe] = point
            return Thinned(recipe, self._journal.kept(name), finalists.overdraft(point))

        best = thinnest(building.graph, attempt)
        if (point := points.get(best.recipe)) and point is finalists.holding()[0]:
            building.resume(best.recipe, best.graph)
            harms, self.space = self.space.harms, Space(building, self._int8, best.recipe)
            self.space.harms, self._known = harms, {self.space.genome((Fuse(), *rounding)): point}

    def evolution(self, sketch_all: SketchAll, method: Method) -> Evolution:
        """Its first allowance comes from the fastest recipe that is known."""

        def recalled(tasks: list[Task]) -> list[Any]:
            return self._journal.recall_all(tasks, lambda new: sketch_all(new, self._left))

        screen = functools.partial(self.space.estimates, sketch_all=recalled)
        evolution = Evolution(
            self.space.sites, screen, len(STAGE_TOKENS), self.finalists.allowed or 1e-9, self._seed, method
        )
        genome, point = max(self._known.items(), key=lambda pair: pair[1].speedup)
        with self._within(math.inf):
            self._weigh_experts(screen)
        with self._within(_FIRST_EVOLUTION * self._limit):
            seeds = with_fewer_heads(genome, self.space.sites, screen)
        with self._within(math.inf):
            evolution.begin([(0,) * len(self.space.sites), *self._known, *seeds])
        if point is not self.finalists.points[0] and (member := evolution.members.get(genome)) and member.estimates:
            self._adjust(evolution, member, point)
        else:
            evolution.set_allowance(evolution.allowance * (4 if self._building.judge.has_metric else 1.5))
        return evolution

    def _weigh_rounding(self) -> None:
        """Each layer's share of the error that the default was measured to have."""
        if int8 := self._int8:
            fused, (genome, default) = self._building.graph_after((Fuse(),)), next(iter(self._known.items()))
            self.space.harms = harms = self._journal.recall("harms", lambda: int8.harms(fused, self._building.context))
            scale = default.label_free_drop / (
                self.space.rounding_error(self.space.genes(genome).get("int8", {})) or math.inf
            )
            self.space.harms = {layer: harm * scale for layer, harm in harms.items()}

    def _weigh_experts(self, screen: Screen) -> None:
        """Or the search would widen them, and cut what a sketch shows truly."""
        for genome, point in self._known.items():
            if "experts" in self.space.structure(genome):
                self.space.fidelity = 1
                (sketch,) = screen([genome], len(STAGE_TOKENS) - 1)
                self.space.fidelity = (
                    min(max(point.label_free_drop / max(sketch.error, 1e-12), 0.2), 1) if sketch else 1
                )

    def evolve(self, evolution: Evolution, seconds: float, size: int) -> None:
        until = self._journal.clock + min(seconds, self._left)
        with self._within(math.inf):
            for _ in range(10_000):  # children that differ only in their bits take no time
                if self._journal.clock >= until or not evolution.round(size):
                    return

    def run(self, evolution: Evolution, size: int) -> None:
        seconds = min(_FIRST_EVOLUTION * self._limit, self._left / 2)
        while self._left > self._finalist_seconds / 2:
            self.evolve(evolution, seconds, size)
            if not (member := self._promising(evolution)):
                return
            self._try(evolution, member)
            each = 1.1 * self._finalist_seconds
            if not (count := self._left // (each + _LATER_EVOLUTION * self._limit)) and self._left < each / 1.2:
                return
            seconds = self._left / max(count, 1) - each

    def _promising(self, evolution: Evolution) -> Member | None:
        """The fittest that is new, and that is modelled as faster than the best so far."""
        members = evolution.members
        held = (members.get(genome) for genome, point in self._known.items() if self.finalists.holds(point))
        cheapest = min((x.latest.cost for x in held if x and x.estimates), default=math.inf)
        built = [*map(self.space.structure, self._known)]
        new = (x for x in evolution.ranked() if self.space.structure(x.genome) not in built)
        return next((x for x in new if x.latest.cost < 0.98 * cheapest), None)

    def _try(self, evolution: Evolution, member: Member) -> None:
        """The last hurdle: one that nearly holds earns training, until that once fails to help."""
        start, (genome, first) = self._journal.clock, next(iter(self._known.items()))
        known = evolution.members.get(genome)
        modelled = first.speedup * (known.latest.cost / member.latest.cost if known and known.estimates else 1)

        def built(training: Pass | None) -> Point | None:
            with self._within(math.inf):
                recipe: Callable[[], Recipe] = functools.partial(self.space.recipe, member.genome, training)
                return self.finalists.add(lambda: self._building.attempt(self._backend, recipe()), modelled=modelled)

        with self._building.context.forgetting(self.space.graph):
            point = built(None)
            self._finalist_seconds = self._journal.clock - start
            gentle = Distil(self._training.seconds / 2, rate=_GENTLE_RATE, weights="layers")
            is_near = point and 1 < self.finalists.overdraft(point) <= NEAR_MISS
            can_train = self.space.base or self.space.structure(member.genome).keys() - {"experts"}
            has_time = self._left > self._finalist_seconds + gentle.seconds
            if point and is_near and can_train and has_time and self._training_helps:
                trained = built(gentle) or point
                self._training_helps, point = trained.label_free_drop < point.label_free_drop, trained
        if point:
            self._known[member.genome] = point
            self._adjust(evolution, member, point)
        else:
            member.estimates.clear()
            evolution.set_allowance(evolution.allowance)

    def _adjust(self, evolution: Evolution, member: Member, point: Point) -> None:
        """A sketch's error is not the real drop, but grows with it."""
        finalists = self.finalists
        factor = (finalists.allowed / max(finalists.likely_drop(point), finalists.allowed / 3, 1e-12)) ** 0.6
        factor = max(factor, 1.1) if finalists.holds(point) else min(max(factor, 0.4), 0.85)
        evolution.set_allowance(max(member.latest.error * factor, 1e-9))
