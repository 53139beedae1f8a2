"""A compiled model: called as the original was, saved, and loaded."""

import functools
import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from graphopt.errors import FolderError, OptionError
from graphopt.report import Report
from graphopt.runtime import processor
from graphopt.runtime.engine import Engine, open_library
from graphopt.runtime.folder import Folder, write_folder
from graphopt.runtime.outputs import assemble
from graphopt.runtime.signature import Signature, is_torch
from graphopt.runtime.weights import Weights
from graphopt.runtime.weights_file import read_weights, write_weights

if TYPE_CHECKING:
    from graphopt.ir import Graph

_WEIGHTS = "weights.safetensors"


class Model:
    """Any number of threads may call one model at once."""

    def __init__(
        self,
        files: Mapping[str, bytes],
        libraries: Mapping[str, Callable[[], bytes]],
        weights: Weights,
        instruction_set: str,
        threads: int | None = None,
    ) -> None:
        self.files, self._libraries, self._weights = dict(files), libraries, weights
        self.signature = Signature.from_json(json.loads(files["signature.json"]))
        self.instruction_set, library = instruction_set, open_library(libraries[instruction_set]())
        self.engine = Engine(json.loads(files["program.json"]), library, weights, thread_count(threads))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self.signature.named(args, kwargs)
        results = self.engine.run(*self.signature.check(given))
        if any(map(is_torch, given.values())):
            results = [sys.modules["torch"].from_numpy(result) for result in results]
        return assemble(self.signature.structure, results)

    def eval(self) -> "Model":
        """Does nothing, so that evaluation code written for a `torch.nn.Module` runs as it is."""
        return self

    @property
    def threads(self) -> int:
        return self.engine.threads

    @property
    def report(self) -> Report:
        return Report.from_json(json.loads(self.files["report.json"]))

    @functools.cached_property
    def graph(self) -> "Graph":
        """The graph that was compiled. Reading this imports torch."""
        from graphopt.ir.serial import from_json

        return from_json(json.loads(self.files["graph.json"]), self._weights.plain)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder with kernels for every processor of this machine's kind."""
        kernels = {_kernels(name): library() for name, library in self._libraries.items()}
        write_folder(folder, {**self.files, **kernels, _WEIGHTS: functools.partial(write_weights, self._weights)})


def load(folder: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Opens a saved folder. A folder holds native code, so open only those that you trust."""
    saved = Folder(folder)
    if any(_kernels(name) not in saved.files for name in processor.family()):
        raise FolderError(f"{folder} was built for another kind of processor; optimise the model on this kind")
    files = {name: saved.read(name) for name in saved.files if name != _WEIGHTS}
    libraries = {name: functools.partial(bytes, files.pop(_kernels(name))) for name in processor.family()}
    best = processor.best(open_library(libraries[processor.family()[-1]]()))
    with saved.open(_WEIGHTS) as file:
        return Model(files, libraries, read_weights(file, json.loads(files["program.json"])), best, threads)


def thread_count(threads: int | None) -> int:
    if threads is not None and not (hasattr(threads, "__index__") and 1 <= threads <= 1024):
        raise OptionError(f"threads must be a whole number from 1 to 1024, not {threads!r}")
    return int(threads or processor.usable_cores())


def _kernels(instruction_set: str) -> str:
    return f"kernels/{instruction_set}.so"
