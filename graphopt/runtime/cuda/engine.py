"""Runs a program on a GPU. A call is two launches: one fills its frame, and one is the CUDA graph of its bucket."""

import contextlib
import ctypes
import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphopt.errors import InputError
from graphopt.runtime.cuda.driver import OUT_OF_MEMORY, DriverError
from graphopt.runtime.cuda.gpu import Gpu, Resource, starts
from graphopt.runtime.cuda.program import Bucket, Program, Shapes
from graphopt.runtime.cuda.tuning import Tuner
from graphopt.runtime.memory import Kind
from graphopt.runtime.runner import Bound
from graphopt.runtime.tables import FAULT_MESSAGE

_MOST_GRAPHS = 256
_KEPT_BYTES = 2**28  # a larger copy of a call's inputs and outputs is given back when it ends


class Ticket:
    """What one call needs to itself."""

    def __init__(self, gpu: Gpu) -> None:
        self.stream, self.done, self.copies = gpu.stream(), gpu.event(), gpu.allocate(0)
        self._flag, self.fault_address = gpu.flag()
        self.fault = ctypes.c_int32.from_address(self._flag.handle)


class Pool(NamedTuple):
    memory: Resource
    row_bytes: int


class Engine:
    """Any number of threads may call it, on any streams. The calls share one arena, so the GPU takes them in turn."""

    def __init__(self, program: Program, code: str) -> None:
        self.program, self.gpu, self.tuner = program, program.gpu, Tuner(program, code)
        self._shapes = functools.lru_cache(4096)(lambda sizes: program.shapes(dict(sizes)))
        self._graphs: OrderedDict[Bucket, Resource] = OrderedDict()
        self._lock, self._spare = threading.Lock(), list[Ticket]()
        self._arena, self._last_done = self.gpu.allocate(0), self.gpu.event()
        self.parts: dict[str, Engine] = {}  # that generate

    def shapes(self, sizes: Mapping[str, int]) -> Shapes:
        return self._shapes(tuple(sizes.items()))

    @contextlib.contextmanager
    def ticket(self) -> Iterator[Ticket]:
        with self.gpu:
            try:
                ticket = self._spare.pop()
            except IndexError:
                ticket = Ticket(self.gpu)
            ticket.fault.value = 0
            yield ticket
            if ticket.copies.size <= _KEPT_BYTES:
                self._spare.append(ticket)

    def run_on_device(self, shapes: Shapes, tensors: Sequence[int], counts: Sequence[int], stream: int) -> None:
        """After what is already in `stream`. See `Program.begin`."""
        with self.ticket() as ticket:
            self._run(ticket, shapes, tensors, counts, stream)

    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> list[np.ndarray]:
        return self.bind(inputs, sizes, ())(0)

    def pools(self, kinds: Sequence[Kind]) -> list[Pool]:
        with self.gpu:
            return [Pool(self._allocate(kind.bytes), kind.bytes // kind.shape[0]) for kind in kinds]

    def bind(self, inputs: Mapping[str, Any], sizes: Mapping[str, int], pools: Sequence[Pool]) -> Bound:
        """As `Runner.bind`. Pools stay on the GPU, and the other inputs and outputs are copied."""
        shapes, given = self.shapes(sizes), [inputs[name] for name in self.program.inputs]
        arrays = [np.empty(0) if isinstance(x, Pool) else x for x in given]
        returned = shapes._replace(outputs=shapes.outputs[: len(shapes.outputs) - len(pools)])

        def run(first_row: int) -> list[np.ndarray]:
            with self.ticket() as ticket:
                copies, stream = self.copy_in(ticket, returned, arrays), ticket.stream.handle
                tensors = [x.memory.handle if isinstance(x, Pool) else copy for x, copy in zip(given, copies)]
                tensors += [*copies[len(given) :], *(x.memory.handle + first_row * x.row_bytes for x in pools)]
                self._run(ticket, shapes, tensors, [array.size for array in arrays], stream)
                outputs = zip(copies[len(given) :], returned.outputs, self.program.dtypes)
                return [self.gpu.download(*output, stream) for output in outputs]

        return run

    def copy_in(self, ticket: Ticket, shapes: Shapes, arrays: Sequence[np.ndarray]) -> list[int]:
        """The addresses of the inputs' copies, and then of room for the outputs."""
        outputs = (
            math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in zip(shapes.outputs, self.program.dtypes)
        )
        *offsets, size = starts([*(array.nbytes for array in arrays), *outputs])
        if ticket.copies.size < size:
            ticket.copies = self._allocate(size)
        for offset, array in (pair for pair in zip(offsets, arrays) if pair[1].size):
            self.gpu.upload(ticket.copies.handle + offset, array, ticket.stream.handle)
        return [ticket.copies.handle + offset for offset in offsets]

    def _run(self, ticket: Ticket, shapes: Shapes, tensors: Sequence[int], counts: Sequence[int], stream: int) -> None:
        """Waits for the end, which is when a bad id can be refused."""
        driver = self.gpu.driver
        try:
            with self._lock:
                driver.cuStreamWaitEvent(stream, self._last_done.handle, 0)
                try:
                    self.program.begin(ticket.fault_address, shapes, tensors, counts, stream)
                    driver.cuGraphLaunch(self._graph(shapes.bucket, stream).handle, stream)
                finally:
                    driver.cuEventRecord(ticket.done.handle, stream)
                    self._last_done = ticket.done
        finally:
            driver.cuEventSynchronize(ticket.done.handle)
        if ticket.fault.value:
            raise InputError(FAULT_MESSAGE)

    def _graph(self, bucket: Bucket, stream: int) -> Resource:
        if bucket not in self._graphs:
            calls = self.tuner.calls(bucket, self.arena(bucket), stream)
            self._graphs[bucket] = self.gpu.graph(calls, self.program.overlaps)
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(bucket)
        return self._graphs[bucket]

    def arena(self, bucket: Bucket) -> int:
        """Graphs hold its addresses, so they go when it grows."""
        if self._arena.size < bucket.slots[-1]:
            self.gpu.driver.cuEventSynchronize(self._last_done.handle)
            self._graphs.clear()
            self._arena = self.gpu.allocate(0)  # the old one goes first
            self._arena = self._allocate(bucket.slots[-1])
        return self._arena.handle

    def _allocate(self, size: int) -> Resource:
        try:
            return self.gpu.allocate(size)
        except DriverError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            raise InputError(
                f"this call needs {size / 2**30:.1f} GiB, more than the GPU has free; split the batch"
            ) from error
