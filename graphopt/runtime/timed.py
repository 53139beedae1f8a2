"""An engine that times each step, on one thread. The driver calls a stopwatch where it would call a kernel."""

import ctypes
import math
from collections.abc import Mapping
from dataclasses import dataclass
from time import thread_time
from typing import Any

from graphopt.runtime.engine import Engine
from graphopt.runtime.weights import Weights, stacking

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 8)
_START, _STOP = 4, 5  # the arguments that give a kernel's rows


@dataclass
class Stopwatch:
    """One step's totals over all calls."""

    kernel: str
    origin: str
    dtype: str = ""  # of the weights that it multiplies by
    multiplications: int = 0  # by those, in a row
    seconds: float = 0.0
    rows: int = 0


class TimedEngine(Engine):
    def __init__(self, program: Mapping[str, Any], library: ctypes.CDLL, weights: Weights) -> None:
        self.stopwatches: list[Stopwatch] = []
        self._callbacks: list[Any] = []
        super().__init__(program, library, weights, threads=1)

    def _step(self, step: Mapping[str, Any]) -> dict[str, int]:
        watch = Stopwatch(step["kernel"].partition("_")[0], step["origin"])
        for operand in (x for x in step["operands"] if x.get("layout", "plain") != "plain"):
            (shape, dtype), experts = self._weights.kinds[operand["weight"]], stacking(operand["layout"])[0]
            watch.dtype, watch.multiplications = dtype.name, math.prod(shape) // experts
        kernel = _KERNEL((step["kernel"], self._library))

        def timed(*args: int) -> int:
            start = thread_time()  # which leaves out the time that other processes take
            kernel(*args)
            watch.seconds += thread_time() - start
            watch.rows += args[_STOP] - args[_START]
            return 0

        self.stopwatches.append(watch)
        self._callbacks.append(callback := _KERNEL(timed))
        return super()._step(step) | {"kernel": ctypes.cast(callback, ctypes.c_void_p).value or 0}
