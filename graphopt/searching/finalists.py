"""Candidates that are built in earnest, measured and timed, and what they say of the error that a sketch may have."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from graphopt.backends.base import Backend
from graphopt.budget import Candidate, margin_for
from graphopt.building import Building
from graphopt.passes import Fuse
from graphopt.passes.base import OutOfTime
from graphopt.runtime.memory import give_back
from graphopt.runtime.model import Model
from graphopt.searching.journal import Journal
from graphopt.summary import weight_bytes


@dataclass(frozen=True)
class Point:
    name: str  # under which the journal keeps its graph
    recipe: list[dict[str, Any]]
    speedup: float  # over `optimize`'s default
    bytes: int
    drop: float
    label_free_drop: float
    is_safe: bool  # `optimize` would return it, and has applied its own margins

    def beats(self, other: Point) -> bool:
        mine, theirs = ((-x.speedup, x.bytes, x.drop) for x in (self, other))
        return mine != theirs and all(x <= y for x, y in zip(mine, theirs))


class Finalists:
    def __init__(self, building: Building, backend: Backend, journal: Journal) -> None:
        self._building, self._backend, self._journal = building, backend, journal
        self.points, self.failures, self._tried = list[Point](), list[str](), 0
        self.allowed = (building.max_drop or 0) * margin_for(building.judge.has_metric)
        self._default: Model | None = None

    def add(self, make: Callable[[], Candidate], is_safe: bool = False, modelled: float = 1) -> Point | None:
        """None if it crashed or ran out of time. The `modelled` speed-up stands where none can be timed."""
        name, self._tried = f"finalist-{self._tried}", self._tried + 1
        found = self._journal.recall(name, lambda: self._measured(name, make, is_safe, modelled))
        if found and "failed" not in found:
            self.points.append(Point(**found))
            return self.points[-1]
        self.failures += filter(None, [found["failed"] if found else "it killed the process"])
        return None

    def _measured(self, name: str, make: Callable[[], Candidate], is_safe: bool, modelled: float) -> dict[str, Any]:
        building = self._building
        try:
            best = make()
            recipe = [step.to_json() for step in building.effective(best.recipe) if not isinstance(step, Fuse)]
            speedup, quality = (
                modelled if best.seconds is None or not self.points else self._speedup(best.model),
                best.quality,
            )
            point = Point(
                name, recipe, speedup, weight_bytes(best.graph), quality.drop, quality.label_free_drop, is_safe
            )
            if is_safe or quality.drop <= self.allowed:
                self._journal.keep(name, best.graph)
            return asdict(point)
        except OutOfTime:
            return {"failed": ""}
        except Exception as error:
            if not self.points:  # the default must be built
                raise
            return {"failed": f"{type(error).__name__}: {error}"[:200]}
        finally:
            give_back()

    def _speedup(self, model: Model) -> float:
        self._default = self._default or self._building.built(self._journal.kept(self.points[0].name), self._backend)[0]
        before, after = self._building.judge.times(self._default, model)
        return before / after

    def likely_drop(self, point: Point) -> float:
        """A metric is noisy, so its drop is weighed with that which the other finalists suggest for such an error."""
        if not self._building.judge.has_metric:
            return point.drop
        near = [x for x in self.points if x.label_free_drop <= 3 * point.label_free_drop]
        slope = sum(x.drop for x in near) / max(sum(x.label_free_drop for x in near), 1e-12)
        return (point.drop + slope * point.label_free_drop) / 2

    def overdraft(self, point: Point) -> float:
        """Above 1 if it is over the budget."""
        return max(point.drop, self.likely_drop(point)) / max(self.allowed, 1e-12)

    def holds(self, point: Point) -> bool:
        return point.is_safe or self.overdraft(point) <= 1

    def holding(self) -> list[Point]:
        """The fastest first."""
        return sorted(filter(self.holds, self.points), key=lambda point: -point.speedup)


def front_of(points: Sequence[Point], chosen: Point) -> list[Point]:
    kept = (x for x in points if x is chosen or not any(other.beats(x) for other in points))
    return sorted(kept, key=lambda x: x.speedup)
