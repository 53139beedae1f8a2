"""A graph in, a program and its kernels out."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from graphopt.backends.cpu.isa import ISAS, Isa, Tile
from graphopt.backends.cpu.library import build_library
from graphopt.backends.cpu.tuning import fastest_tiles
from graphopt.backends.lowering import lower
from graphopt.backends.plan import plan
from graphopt.backends.steps import Kernel, Matmul, Matrix
from graphopt.ir import Graph
from graphopt.ir.serial import Constants
from graphopt.runtime import processor
from graphopt.runtime.engine import open_library


@dataclass(frozen=True)
class Compiled:
    program: dict[str, Any]
    libraries: Mapping[str, Callable[[], bytes]]  # by instruction set; each is built when it is first asked for
    host: str  # the one that was tuned


def compile_graph(graph: Graph, constants: Constants) -> Compiled:
    lowered, host = lower(graph), host_isa()
    kernels = {step.kernel.name: step.kernel for step in lowered.steps}
    tiles = fastest_tiles(host, [spec for spec in kernels.values() if isinstance(spec, Matmul)])
    libraries = {name: _builder(ISAS[name], kernels, tiles if name == host.name else {}) for name in processor.family()}
    return Compiled(plan(lowered, constants), libraries, host.name)


def seven_bits_are_faster() -> bool:
    isa, typical = host_isa(), Matmul(Matrix(torch.uint8, 768), 768, 768, torch.float32, bits=7)
    return isa.int7_dot is not None or (bool(isa.paired_tiles) and fastest_tiles(isa, [typical])[typical.name].paired)


def host_isa() -> Isa:
    baseline = ISAS[processor.family()[-1]]
    return ISAS[processor.best(open_library(build_library(baseline, {}, {})))]


def _builder(isa: Isa, kernels: Mapping[str, Kernel], tiles: Mapping[str, Tile]) -> Callable[[], bytes]:
    return functools.cache(lambda: build_library(isa, kernels, tiles))
