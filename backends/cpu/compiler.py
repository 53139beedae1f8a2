"""A graph in, a program and its kernels out."""

import functools
from collections.abc import Callable, Mapping

from graphopt.backends.base import Backend, Job
from graphopt.backends.cpu.attention_keys import with_key_blocks
from graphopt.backends.cpu.isa import ISAS, Isa, Tile
from graphopt.backends.cpu.library import build_library
from graphopt.backends.cpu.tuning import fastest_tiles, pairing_pays
from graphopt.backends.lowering import Derived, lower
from graphopt.backends.plan import plan
from graphopt.backends.steps import Kernel, Matmul
from graphopt.runtime import processor
from graphopt.runtime.engine import open_library
from graphopt.runtime.native import NativeRunner
from graphopt.runtime.runner import Runner
from graphopt.runtime.weights import Weights


class CpuBackend(Backend):
    def seven_bits_are_faster(self) -> bool:
        return (isa := host_isa()).has_chains or pairing_pays(isa)

    def build(self, job: Job) -> Runner:
        derived, host = Derived(), host_isa()
        main, *parts = (with_key_blocks(lower(graph, derived)) for graph in (job.graph, *job.parts.values()))
        kernels = {step.kernel.name: step.kernel for lowered in (main, *parts) for step in lowered.steps}
        tiles = fastest_tiles(host, [spec for spec in kernels.values() if isinstance(spec, Matmul) and not spec.sparse])
        libraries = {
            name: _builder(ISAS[name], kernels, tiles if name == host.name else {}) for name in processor.family()
        }
        program = plan(main, job.constants)
        program["parts"] = {name: plan(lowered, job.constants) for name, lowered in zip(job.parts, parts)}
        weights = Weights.for_program(program, job.constants.arrays())
        return NativeRunner(program, libraries, weights, host.name, job.threads)


def host_isa() -> Isa:
    baseline = ISAS[processor.family()[-1]]
    return ISAS[processor.best(open_library(build_library(baseline, {}, {})))]


def _builder(isa: Isa, kernels: Mapping[str, Kernel], tiles: Mapping[str, Tile]) -> Callable[[], bytes]:
    return functools.cache(lambda: build_library(isa, kernels, tiles))
