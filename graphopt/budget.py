"""Holds the quality budget: over it, lossy passes step back, their most harmful layers first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphopt.ir import Graph
from graphopt.passes import Pass
from graphopt.report import Quality
from graphopt.runtime.model import Model

Recipe = tuple[Pass, ...]
_MARGIN = 0.8  # the best of many tries on one set looks better than it is, so a chosen one must clear the budget
_METRIC_MARGIN = 0.7  # restructured layers change many answers both ways, so their score on one set is noisy
_FORMATS_SHARE = 0.5  # of the budget, where layers are restructured too


def margin_for(has_metric: bool) -> float:
    """The share of the budget that a model may use if its layers are restructured."""
    return _METRIC_MARGIN if has_metric else _MARGIN


class Candidate(NamedTuple):
    recipe: Recipe
    graph: Graph
    model: Model
    quality: Quality
    seconds: float | None  # None if `model` only stands in for one that this machine cannot run
    release: Callable[[], None]  # forgets the work that was kept for it, once it is out of the running


@dataclass(frozen=True)
class Budget:
    max_drop: float | None
    attempt: Callable[[Recipe], Candidate]
    retreats: Callable[[Recipe, int], Sequence[Pass]]

    def best(self, recipe: Recipe) -> Candidate:
        """The first candidate that holds. If none does, the most careful.

        Number formats are settled first, on the model's own layers. Otherwise they would be blamed for the far larger
        loss of restructured ones.
        """
        if (max_drop := self.max_drop) is None:
            return self.attempt(recipe)
        ladders = {n: found for n, x in enumerate(recipe) if not x.after_fusion and (found := self.retreats(recipe, n))}
        undone = tuple(ladders[n][-1] if n in ladders else step for n, step in enumerate(recipe))
        best = self._formats(undone, max_drop, _FORMATS_SHARE if ladders else 1)
        if not ladders:
            return best
        if any(recipe[n].retreats_halve for n in ladders):  # such a pass refits weights, so none of that work is shared
            best.release()
        best = self.attempt(tuple(recipe[n] if n in ladders else step for n, step in enumerate(best.recipe)))
        allowed = max_drop * margin_for(bool(best.quality.metric))
        for position in reversed(ladders):
            if best.quality.drop > allowed:
                recipes = self._careful(best.recipe, position)
                best.release()
                if recipe[position].retreats_halve:
                    best = self._stride(recipes, allowed, best.quality.drop)
                else:
                    best = self._bisect(recipes, lambda x: x.quality.drop <= allowed, is_dear=True)
        return best

    def _formats(self, recipe: Recipe, max_drop: float, share: float) -> Candidate:
        def holds(candidate: Candidate, margin: float = _MARGIN) -> bool:
            """A part of the budget is held without labels, as a metric is too coarse to show so small a loss."""
            cheap, quality = min(step.budget_share for step in candidate.recipe), candidate.quality
            is_cheap = cheap == 1 or quality.label_free_drop <= cheap * max_drop * margin
            return quality.drop <= share * max_drop * margin and is_cheap

        best = self.attempt(recipe)
        for position in reversed([n for n, step in enumerate(recipe) if step.after_fusion]):
            if not holds(best, 1) and (recipes := self._careful(best.recipe, position)):
                best = self._gallop(recipes, holds)
        return best

    def _careful(self, recipe: Recipe, position: int) -> list[Recipe]:
        return [(*recipe[:position], step, *recipe[position + 1 :]) for step in self.retreats(recipe, position)]

    def _gallop(self, recipes: list[Recipe], holds: Callable[[Candidate], bool]) -> Candidate:
        """A few layers mostly do the harm, so the search doubles from the start and then halves."""
        failed, held = -1, 0
        while not holds(best := self.attempt(recipes[held])) and held < len(recipes) - 1:
            failed, held = held, min(2 * held + 1, len(recipes) - 1)
        return self._bisect(recipes[failed + 1 : held + 1], holds, best) if holds(best) else best

    def _stride(self, recipes: list[Recipe], allowed: float, drop: float) -> Candidate:
        """As many steps at once as the drop must be halved."""
        halvings = math.log2(min(drop / max(allowed, 1e-12), 1e9))
        position = min(max(round(halvings), 1), len(recipes)) - 1
        candidate = self.attempt(recipes[position])
        if (drop := candidate.quality.drop) <= allowed or not (rest := recipes[position + 1 :]):
            return candidate
        candidate.release()
        del candidate
        return self._stride(rest, allowed, drop)

    def _bisect(
        self,
        recipes: list[Recipe],
        holds: Callable[[Candidate], bool],
        last: Candidate | None = None,
        is_dear: bool = False,
    ) -> Candidate:
        """The first that holds, or the last. Candidates that are dear have weights of their own, and share little."""
        failed, held = -1, len(recipes) - 1
        while held - failed > 1:
            middle = (failed + held) // 2
            if holds(candidate := self.attempt(recipes[middle])):
                beaten, last, held = last, candidate, middle
            else:
                beaten, failed = candidate, middle
            if beaten and is_dear:
                beaten.release()
        return last or self.attempt(recipes[-1])
