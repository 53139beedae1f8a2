"""The part of a model that differs from one back end to another."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphopt.errors import InputError
from graphopt.runtime.memory import LINE, Kind, Placed, address, allocate, rounded
from graphopt.runtime.processor import model_name
from graphopt.runtime.signature import Signature, is_torch

Contents = Mapping[str, bytes | Callable[[Path], object]]  # files by name: their bytes, or a function that writes them
Bound = Callable[[int], list[np.ndarray]]  # see `Runner.bind`
WEIGHTS = "weights.safetensors"


class Runner:
    """Holds a compiled graph and its weights. Any number of threads may use one at once."""

    home: ClassVar[str]  # the module of `graphopt.runtime` whose `open_runner(folder, threads)` loads it
    backend: ClassVar[str] = "tvm"
    threads: int
    instruction_set: str
    check_inputs: Mapping[str, np.ndarray] = {}  # synthetic ones, if it checks itself on them before it serves

    @property
    def processor(self) -> str:
        return model_name()

    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> list[np.ndarray]:
        """Takes what `Signature.check` gives."""
        raise NotImplementedError

    def call(self, signature: Signature, given: Mapping[str, Any]) -> list[Any]:
        """Takes a caller's own tensors, and gives results of their kind."""
        results = self.run(*signature.check(given))
        if any(map(is_torch, given.values())):
            return [sys.modules["torch"].from_numpy(result) for result in results]
        return results

    def pools(self, kinds: Sequence[Kind]) -> list[Any]:
        """Memory for a cache, which `bind` takes as inputs or to fill."""
        *starts, size = itertools.accumulate((rounded(kind.bytes) + LINE for kind in kinds), initial=0)
        try:
            block = allocate(size, is_lazy=True)
        except OSError as error:
            raise InputError(f"the system refuses {size / 2**30:.0f} GiB for a cache; lower max_new_tokens") from error
        pools = [Placed(*kind, block, start) for kind, start in zip(kinds, starts)]
        for pool in pools:
            pool.start = address(pool)
        return pools

    def bind(self, part: str, inputs: Mapping[str, Any], sizes: Mapping[str, int], pools: Sequence[Any]) -> Bound:
        """A function that runs one of the graphs that generate, on whatever the inputs hold by then.

        The graph's last outputs go into `pools`, from the row that the function is given. It returns the others.
        """

        def run(first_row: int) -> list[np.ndarray]:
            results = self.run_part(part, inputs)
            for pool, rows in zip(pools, results[-len(pools) :]):
                pool[first_row : first_row + len(rows)] = rows
            return results[: -len(pools)]

        return run

    def run_part(self, part: str, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """For a runner that has no `bind` of its own."""
        raise NotImplementedError

    def weight(self, name: str) -> np.ndarray:
        """A copy of one of the graph's constants."""
        raise NotImplementedError

    def contents(self) -> Contents:
        """Its files in a saved folder."""
        raise NotImplementedError
