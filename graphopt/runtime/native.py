"""A model on graphopt's own CPU kernels."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.errors import FolderError
from graphopt.runtime import processor
from graphopt.runtime.engine import Engine, open_library
from graphopt.runtime.folder import Folder
from graphopt.runtime.runner import WEIGHTS, Bound, Contents, Runner
from graphopt.runtime.team import Teams
from graphopt.runtime.timed import TimedEngine
from graphopt.runtime.weights import Weights
from graphopt.runtime.weights_file import read_weights, write_weights

Libraries = Mapping[str, Callable[[], bytes]]  # by instruction set; each may be built when it is first asked for


class NativeRunner(Runner):
    home = "native"

    def __init__(
        self, program: Mapping[str, Any], libraries: Libraries, weights: Weights, instruction_set: str, threads: int
    ) -> None:
        self._program, self._libraries, self._weights = json.dumps(program).encode(), libraries, weights
        self.instruction_set, self.threads = instruction_set, threads
        self._library = open_library(libraries[instruction_set]())
        engine = functools.partial(
            Engine, library=self._library, weights=weights, threads=Teams(self._library, threads)
        )
        self._engine, self._parts = engine(program), {name: engine(x) for name, x in program.get("parts", {}).items()}

    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> list[np.ndarray]:
        return self._engine.run(inputs, sizes)

    def bind(self, part: str, inputs: Mapping[str, Any], sizes: Mapping[str, int], pools: Sequence[Any]) -> Bound:
        return self._parts[part].bind(inputs, sizes, pools)

    def timed_engine(self) -> TimedEngine:
        return TimedEngine(json.loads(self._program), self._library, self._weights)

    def weight(self, name: str) -> np.ndarray:
        return self._weights.plain(name)

    def contents(self) -> Contents:
        """With kernels for every processor of this machine's kind."""
        kernels = {_kernels(name): functools.partial(self._write_library, name) for name in self._libraries}
        return {"program.json": self._program, **kernels, WEIGHTS: functools.partial(write_weights, self._weights)}

    def _write_library(self, name: str, path: Path) -> None:
        path.write_bytes(self._libraries[name]())


def open_runner(folder: Folder, threads: int) -> Runner:
    if any(_kernels(name) not in folder.files for name in processor.family()):
        raise FolderError(f"{folder.path} was built for another kind of processor; optimise the model on this kind")
    libraries = {name: functools.partial(bytes, folder.read(_kernels(name))) for name in processor.family()}
    best = processor.best(open_library(libraries[processor.family()[-1]]()))
    program = json.loads(folder.read("program.json"))
    with folder.open(WEIGHTS) as file:
        return NativeRunner(program, libraries, read_weights(file, program), best, threads)


def _kernels(instruction_set: str) -> str:
    return f"kernels/{instruction_set}.so"
