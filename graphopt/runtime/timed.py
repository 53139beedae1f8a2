"""An engine that times each step, on one thread. The driver calls a stopwatch where it would call a kernel."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from graphopt.runtime.engine import Engine
from graphopt.runtime.weights import Kind, Weights

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 8)
_START, _STOP = 4, 5  # the arguments that give a kernel's rows


@dataclass
class Stopwatch:
    """One step's totals over all calls."""

    kernel: str
    origin: str
    matrix: Kind | None  # the weights that it multiplies by
    seconds: float = 0.0
    rows: int = 0


class TimedEngine(Engine):
    def __init__(self, program: Mapping[str, Any], library: ctypes.CDLL, weights: Weights) -> None:
        self.stopwatches: list[Stopwatch] = []
        self._callbacks: list[Any] = []
        super().__init__(program, library, weights, threads=1)

    def _step(self, step: Mapping[str, Any]) -> dict[str, int]:
        matrices = (self._weights.kinds[x["weight"]] for x in step["operands"] if "panels" in x.get("layout", ""))
        watch = Stopwatch(step["kernel"].partition("_")[0], step["origin"], next(matrices, None))
        kernel = _KERNEL((step["kernel"], self._library))

        def timed(*args: int) -> int:
            start = perf_counter()
            kernel(*args)
            watch.seconds += perf_counter() - start
            watch.rows += args[_STOP] - args[_START]
            return 0

        self.stopwatches.append(watch)
        self._callbacks.append(callback := _KERNEL(timed))
        return super()._step(step) | {"kernel": ctypes.cast(callback, ctypes.c_void_p).value or 0}
