"""Models take turns, so that whatever else the machine does falls on all alike."""

import contextlib
import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from graphopt.comparing.intervals import ROUNDS

Run = Callable[[], object]
_NAP, _MOST_NAPS = 0.01, 30


@dataclass
class Timings:
    rounds: list[float] = field(default_factory=list)  # the seconds for each round's share of the calls
    calls: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))

    def percentiles(self, *ranks: float) -> list[float]:
        """Each call has the same weight, though a short one is repeated more often."""
        pairs = [(seconds, 1 / len(times)) for times in self.calls.values() for seconds in times]
        times, weights = zip(*pairs)
        return np.percentile(times, ranks, weights=weights, method="inverted_cdf").tolist()


def shares(calls: int) -> list[range]:
    """The calls of each round. They depend only on the count, so the rounds of two saved reports match."""
    return [range(number % calls, calls, ROUNDS) for number in range(ROUNDS)]


def race(models: Sequence[Sequence[Run]], seconds: float) -> list[Timings]:
    """Each model has a function for each call, and is timed for at least `seconds`."""
    timings = [Timings() for _ in models]
    for number, share in enumerate(shares(len(models[0]))):
        for runs, timing in list(zip(models, timings))[:: -1 if number % 2 else 1]:
            _let_threads_sleep()
            passes = _turn([runs[call] for call in share], seconds / ROUNDS)
            timing.rounds.append(statistics.median(map(sum, passes)))
            for call, times in zip(share, zip(*passes)):
                timing.calls[call] += times
    return timings


def _turn(runs: Sequence[Run], seconds: float) -> list[list[float]]:
    """The first pass brings the weights back into the cache, and counts only if it fills the turn."""
    passes: list[list[float]] = []
    with no_collecting():
        end = perf_counter() + seconds
        while not passes or perf_counter() < end:
            passes.append([_seconds(run) for run in runs])
    return passes[1:] or passes


@contextlib.contextmanager
def no_collecting() -> Iterator[None]:
    """Collecting others' garbage would add to a model's time, and take from its memory."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _seconds(run: Run) -> float:
    start = perf_counter()
    run()
    return perf_counter() - start


def _let_threads_sleep() -> None:
    """A runtime's threads spin for a while after a call, and would take cores from the next model."""
    for _ in range(_MOST_NAPS):
        used = time.process_time()
        time.sleep(_NAP)
        if time.process_time() - used < _NAP / 5:
            return
