"""What each pass bought: a model against the one that was compared with it and has the most of its passes."""

from collections.abc import Iterator
from typing import NamedTuple

from graphopt.comparing.intervals import Speedup, speedup
from graphopt.comparing.results import Comparison, Entry, Result

EXACT = "exact rewrites"


class Gain(NamedTuple):
    passes: list[str]
    before: Entry
    after: Entry
    speedup: Speedup
    drops: tuple[float | None, float | None]


def gains(comparison: Comparison) -> Iterator[Gain]:
    """On the first workload, the fewest passes first."""
    results: dict[str, Result] = {result.model: result for result in comparison.workloads[0].results}
    for after in sorted(comparison.models, key=lambda entry: len(_passes(entry))):
        earlier = (x for x in comparison.models if _is_kin(x, after) and set(_passes(x)) < set(_passes(after)))
        if before := max(earlier, key=lambda entry: len(_passes(entry)), default=None):
            old, new = results[before.name], results[after.name]
            added = [name for name in _passes(after) if name not in _passes(before)]
            old_drop = old.drop if old.baseline else old.drop or 0.0  # the first model loses nothing to itself
            yield Gain(added, before, after, speedup(old.rounds, new.rounds), (old_drop, new.drop))


def _passes(entry: Entry) -> list[str]:
    return [EXACT, *entry.build.passes] if entry.build else []


def _is_kin(one: Entry, other: Entry) -> bool:
    """Whether they come from one original, as far as its size can show."""
    return len({x.build.original_bytes if x.build else x.bytes for x in (one, other)}) == 1
