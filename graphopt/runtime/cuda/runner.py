"""A compiled model for a GPU, and its files in a folder."""

import functools
import hashlib
import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.errors import UnsupportedError
from graphopt.runtime.cuda.check import check
from graphopt.runtime.cuda.driver import Module
from graphopt.runtime.cuda.engine import Engine
from graphopt.runtime.cuda.gpu import Gpu
from graphopt.runtime.cuda.program import Program
from graphopt.runtime.cuda.tensors import call_with_tensors, is_on_gpu
from graphopt.runtime.folder import Folder
from graphopt.runtime.memory import Kind
from graphopt.runtime.runner import WEIGHTS, Bound, Contents, Runner
from graphopt.runtime.signature import Signature
from graphopt.runtime.weights_file import read_tensors, write_tensors

_PROGRAM, _CHECK = "program.json", "check.safetensors"


@dataclass(frozen=True)
class Package:
    """All that a GPU needs. Making one needs none."""

    program: Mapping[str, Any]
    modules: list[Module]
    weights: dict[str, np.ndarray]
    check: dict[str, np.ndarray]


class CudaRunner(Runner):
    home = "cuda"

    def __init__(self, package: Package, threads: int) -> None:
        self.package, self.threads = package, threads
        self.instruction_set = f"sm_{package.program['capability']}"
        self.check_inputs = {name: package.check[f"input {name}"] for name in package.program["inputs"]}
        self._engine: Engine | None = None
        self._lock = threading.Lock()

    def open(self) -> Engine:
        """Puts the model on the GPU and checks it there, once."""
        with self._lock:
            self._engine = self._engine or _open(self.package)
            return self._engine

    @property
    def processor(self) -> str:
        return self.open().gpu.name

    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> list[np.ndarray]:
        return self.open().run(inputs, sizes)

    def pools(self, kinds: Sequence[Kind]) -> list[Any]:
        return self.open().pools(kinds)

    def bind(self, part: str, inputs: Mapping[str, Any], sizes: Mapping[str, int], pools: Sequence[Any]) -> Bound:
        return self.open().parts[part].bind(inputs, sizes, pools)

    def call(self, signature: Signature, given: Mapping[str, Any]) -> list[Any]:
        if any(map(is_on_gpu, given.values())):
            return call_with_tensors(self.open(), signature, given)
        return super().call(signature, given)

    def weight(self, name: str) -> np.ndarray:
        return self.package.weights[name].copy()

    def contents(self) -> Contents:
        package, kernels = self.package, dict[str, bytes]()
        for number, module in enumerate(package.modules):
            kernels |= dict(zip(_module_files(number), (module.cubin, module.source.encode())))
        tensors = {WEIGHTS: package.weights, _CHECK: package.check}
        writers = {name: functools.partial(write_tensors, arrays) for name, arrays in tensors.items()}
        return {_PROGRAM: json.dumps(package.program).encode(), **kernels, **writers}


def _open(package: Package) -> Engine:
    gpu, capability = Gpu(), package.program["capability"]
    if not gpu.runs(capability):
        raise UnsupportedError(
            f"the model was built for sm_{capability}, and this {gpu.name} is sm_{gpu.capability}; "
            f"optimise it again with target='cuda:sm_{gpu.capability}'"
        )
    code = hashlib.sha256(b"".join(module.cubin for module in package.modules)).hexdigest()
    with gpu:
        engine = Engine(Program(gpu, package.program, package.modules, package.weights), code)
        for name, part in package.program.get("parts", {}).items():
            engine.parts[name] = Engine(engine.program.part(part), code)
    check(engine, package.program["check"], package.check)
    return engine


def open_runner(folder: Folder, threads: int) -> Runner:
    program = json.loads(folder.read(_PROGRAM))
    files = [map(folder.read, _module_files(number)) for number in range(program["modules"])]
    with folder.open(WEIGHTS) as weights, folder.open(_CHECK) as stored:
        modules = [Module(cubin, source.decode()) for cubin, source in files]
        runner = CudaRunner(Package(program, modules, read_tensors(weights), read_tensors(stored)), threads)
    runner.open()
    return runner


def _module_files(number: int) -> tuple[str, str]:
    return f"kernels/{number}.cubin", f"kernels/{number}.cu"
