"""Runs a program on the CPU: works out a call's sizes, gives it memory, and makes one native call."""

import ctypes
import functools
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphopt.errors import InputError
from graphopt.runtime import tables
from graphopt.runtime.formulas import formulas
from graphopt.runtime.memory import LINE, address, allocate, rounded
from graphopt.runtime.runner import Bound
from graphopt.runtime.team import Teams
from graphopt.runtime.weights import Weights

_CLOSE_ON_EXEC = 1
_KEPT_BYTES = 2**28  # a larger call's working memory is given back when it ends
_MOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def open_library(code: bytes) -> ctypes.CDLL:
    """From memory: the loader knows libraries by path, and would take a folder that was saved again for the old one."""
    libc = ctypes.CDLL(None, use_errno=True)  # conda's Python has no os.memfd_create
    if (descriptor := libc.memfd_create(b"graphopt", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", closefd=False) as file:
        file.write(code)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


class Engine:
    """Any number of threads may call `run`. One at a time has the helpers, and the others each work alone."""

    def __init__(
        self, program: Mapping[str, Any], library: ctypes.CDLL, weights: Weights, threads: int | Teams
    ) -> None:
        self._teams = threads if isinstance(threads, Teams) else Teams(library, threads)
        self._library, self._weights, self._inputs = library, weights, program["inputs"]
        self._dtypes = [np.dtype(output["dtype"]) for output in program["outputs"]]
        lists = [program["sizes"], program["slots"], *(output["shape"] for output in program["outputs"])]
        self._formulas = formulas(f"[{', '.join(texts)}]" for texts in lists)
        counts = (len(program[name]) for name in ("sizes", "slots", "inputs"))
        self._firsts = dict(
            zip(("size", "slot", "input", "output"), itertools.accumulate(counts, initial=tables.FIRST_SIZE))
        )
        self._tables: list[np.ndarray] = []
        stages = [self._stage(stage) for stage in program["stages"]]
        self._stages = self._table(stages, tables.STAGE_FIELDS), len(stages)
        kernels = {step["kernel"] for stage in program["stages"] for step in stage["steps"]}
        self._scratch = max(map(self._scratch_bytes, kernels))
        self._run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(("graphopt_run", library))
        self._spare: list[tuple[np.ndarray, int]] = []

    def _scratch_bytes(self, kernel: str) -> int:
        answer = ctypes.c_int64()
        self._library[f"{kernel}_scratch"](ctypes.byref(answer))
        return answer.value

    def _table(self, records: list[dict[str, int]], fields: tuple[str, ...]) -> int:
        self._tables.append(np.array([[record[name] for name in fields] for record in records], np.int64))
        return address(self._tables[-1])

    def _stage(self, stage: Mapping[str, Any]) -> dict[str, int]:
        steps = self._table([self._step(step) for step in stage["steps"]], tables.STEP_FIELDS)
        return {"steps": steps, "count": len(stage["steps"]), "block": stage["block"]}

    def _step(self, step: Mapping[str, Any]) -> dict[str, int]:
        return {
            "kernel": ctypes.cast(self._library[step["kernel"]], ctypes.c_void_p).value or 0,
            "operands": self._table([self._operand(operand) for operand in step["operands"]], tables.OPERAND_FIELDS),
            "rows_cell": tables.FIRST_SIZE + step["rows"][0],
            "rows_factor": step["rows"][1],
            "work_cell": tables.FIRST_SIZE + step["work"],
            "shares": step["shares"],
        }

    def _operand(self, operand: Mapping[str, Any]) -> dict[str, int]:
        cell = next((first + operand[kind] for kind, first in self._firsts.items() if kind in operand), tables.ZERO)
        start = self._weights.address(operand["weight"], operand["layout"]) if "weight" in operand else 0
        return {"cell": cell, "offset": start + operand.get("offset", 0), "row_bytes": operand.get("row_bytes", 0)}

    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> list[np.ndarray]:
        """The inputs must be contiguous, of the program's types, and of the shapes that `sizes` give them."""
        return self.bind(inputs, sizes, ())(0)

    def bind(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int], pools: Sequence[np.ndarray]) -> Bound:
        """As `Runner.bind`. All that can be is worked out here, so that a call takes little Python."""
        team, threads = self._teams.own(), self._teams.threads
        values, slots, *shapes = self._formulas({**sizes, "threads": threads})
        *starts, needed = itertools.accumulate(
            [rounded(size) + LINE for size in slots], initial=threads * self._scratch
        )
        if (total := needed + 4 * sum(map(math.prod, shapes))) > _MOST_BYTES:
            raise InputError(
                f"a call with {dict(sizes)} needs {total / 2**30:.0f} GiB, more than there is; split the batch"
            )
        outputs = [np.empty(shape, dtype) for shape, dtype in zip(shapes[: len(shapes) - len(pools)], self._dtypes)]
        arrays = [*(inputs[name] for name in self._inputs), *outputs, *pools]
        frame = np.array([0, 0, 0, self._scratch, *values, *starts, *map(address, arrays)])
        in_arena, ends = frame[self._firsts["slot"] : self._firsts["input"]], frame[len(frame) - len(pools) :]
        origins, strides = ends.copy(), np.array([pool.strides[0] for pool in pools], np.int64)
        where = address(frame)

        def run(first_row: int) -> list[np.ndarray]:
            arena, base = self._arena(needed)
            if moved := base - int(frame[tables.SCRATCH]):
                frame[tables.SCRATCH], in_arena[:] = base, in_arena + moved
            if first_row:
                np.add(origins, strides * first_row, ends)
            has_helpers = team.lock.acquire(blocking=False)
            try:
                self._run(team.address, threads if has_helpers else 1, where, *self._stages)
            finally:
                if has_helpers:
                    team.lock.release()
            if len(arena) <= _KEPT_BYTES:
                self._spare.append((arena, base))
            if frame[tables.FAULT]:
                raise InputError(tables.FAULT_MESSAGE)
            return arrays[len(self._inputs) :][: len(outputs)]  # which keeps all of them alive

        return run

    def _arena(self, size: int) -> tuple[np.ndarray, int]:
        """With its address."""
        try:
            if len((spare := self._spare.pop())[0]) >= size:
                return spare
        except IndexError:
            pass
        return (arena := allocate(size + size // 4)), address(arena)
