"""The part of a model that differs from one back end to another."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from graphopt.runtime.memory import reserve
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

    def pool(self, shape: Sequence[int], dtype: str) -> Any:
        """Memory for a cache, which `bind` takes as an input or to fill."""
        return reserve(shape, dtype)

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
