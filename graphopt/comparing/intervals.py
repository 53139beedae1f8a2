"""A speed-up and its confidence interval, from rounds in which two models did the same work."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

ROUNDS = 12
_STUDENT = 3.106  # for 99% on both sides, with ROUNDS - 1 degrees of freedom
_PLACEMENT = 0.02  # two copies of one model differ by where their weights lie, and no number of rounds shows that


@dataclass(frozen=True)
class Speedup:
    ratio: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "no difference"

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x ({self.low:.2f} to {self.high:.2f})"


def speedup(before: Sequence[float], after: Sequence[float]) -> Speedup:
    """The ratio of the total times. Its error is that of a ratio of two paired means, by the delta method."""
    old, new = statistics.fmean(before), statistics.fmean(after)
    error = statistics.stdev(a / old - b / new for a, b in zip(before, after)) / math.sqrt(ROUNDS)
    margin = math.exp(_STUDENT * error + _PLACEMENT)
    return Speedup(old / new, old / new / margin, old / new * margin)
