"""A graph in, a program and its GPU kernels out."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from graphopt.backends.base import Backend, Job
from graphopt.backends.cuda.library import Use, build_library
from graphopt.backends.cuda.lowering import CudaLowering
from graphopt.backends.cuda.probes import probes
from graphopt.backends.cuda.specs import Begin
from graphopt.backends.cuda.stand_in import StandIn
from graphopt.backends.cuda.toolkit import OLDEST, Toolkit
from graphopt.backends.lowering import Lowered
from graphopt.backends.plan import plan
from graphopt.backends.ranges import fitting_float16, twins_fitting
from graphopt.errors import UnsupportedError
from graphopt.ir import Graph
from graphopt.ir.serial import Constants
from graphopt.runtime.cuda.driver import Module
from graphopt.runtime.cuda.frame import FIRST_SIZE
from graphopt.runtime.cuda.gpu import Gpu
from graphopt.runtime.cuda.runner import CudaRunner, Package
from graphopt.runtime.runner import Runner
from graphopt.runtime.signature import Input


class CudaBackend(Backend):
    def __init__(self, architecture: str | None) -> None:
        """With no architecture, it builds for this machine's GPU."""
        self.toolkit, self.has_gpu = Toolkit.for_architecture(architecture or _own_architecture()), False
        with contextlib.suppress(UnsupportedError):
            self.has_gpu = Gpu().runs(self.toolkit.capability)
        self._last: tuple[Graph, CudaLowering] | None = None

    def build(self, job: Job) -> Runner:
        lowering = self._lowering(job)
        lowered = lowering.lowered()
        parts = {name: x.lowered() for name, x in _parts(job, lowering).items()}
        program, modules = compile_program(self.toolkit, lowered, job.constants, job.signature.inputs, parts)
        names = [stage["steps"][0]["kernel"] for stage in program["stages"]]
        program["check"], stored = probes(job, lowering, lowered.steps, names)
        weights = {name: array.copy() for name, array in job.constants.arrays().items()}
        runner = CudaRunner(Package(program, modules, weights, stored), job.threads)
        if self.has_gpu:
            runner.open()
        return runner

    def stand_in(self, job: Job) -> Runner | None:
        return None if self.has_gpu else StandIn(job, lowering := self._lowering(job), _parts(job, lowering))

    def notes(self, job: Job) -> list[str]:
        if self.has_gpu:
            return []
        return [
            f"no {self.toolkit.architecture} GPU is here, so the kernels were compiled but not run. Quality was "
            "measured on the CPU, by the interpreter with their number formats; loading the model on a GPU checks them"
        ]

    def _lowering(self, job: Job) -> CudaLowering:
        """The last is kept, as the candidate that is built has mostly just been measured."""
        if not self._last or self._last[0] is not job.graph:
            self._last = (
                job.graph,
                CudaLowering(job.graph, None if job.is_exact else fitting_float16(job.graph, job.samples)),
            )
        return self._last[1]


def _parts(job: Job, main: CudaLowering) -> dict[str, CudaLowering]:
    return {
        name: CudaLowering(part, main.fitting and twins_fitting(part, job.graph, main.fitting), main.derived)
        for name, part in job.parts.items()
    }


def _own_architecture() -> str:
    try:
        gpu = Gpu()
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}. To build for another machine's GPU, name it: target='cuda:sm_90'") from error
    if gpu.capability < OLDEST:
        raise UnsupportedError(
            f"this {gpu.name} is sm_{gpu.capability}, and graphopt needs sm_{OLDEST} or later; use the CPU"
        )
    return f"sm_{gpu.capability}"


def compile_program(
    toolkit: Toolkit,
    lowered: Lowered,
    constants: Constants,
    inputs: Iterable[Input] = (),
    parts: Mapping[str, Lowered] = {},
) -> tuple[dict[str, Any], list[Module]]:
    uses: list[Use] = []
    program = _planned(lowered, constants, inputs, uses)
    program["parts"] = {name: _planned(part, constants, (), uses) for name, part in parts.items()}
    library = build_library(toolkit, uses)
    machine = {"capability": toolkit.capability, "overlaps": toolkit.overlaps, "modules": len(library.modules)}
    return {**program, **machine, "kernels": library.variants}, library.modules


def _planned(lowered: Lowered, constants: Constants, inputs: Iterable[Input], uses: list[Use]) -> dict[str, Any]:
    """Adds its kernels to `uses`."""
    program = plan(lowered, constants, in_blocks=False)
    first_input = FIRST_SIZE + len(program["sizes"])
    ids = {program["inputs"].index(entry.name): entry for entry in inputs if entry.below is not None}
    limits = tuple(
        (first_input + number, getattr(torch, entry.dtype), entry.below or 0) for number, entry in ids.items()
    )
    uses.append(Use(begin := Begin(first_input + len(lowered.inputs) + len(lowered.outputs), limits)))
    for step, stage in zip(lowered.steps, program["stages"], strict=True):
        (described,) = stage["steps"]
        indirect = (number for number, x in enumerate(described["operands"]) if "input" in x or "output" in x)
        uses.append(Use(step.kernel, tuple(indirect)))
        described["kernel"] = uses[-1].name
    return {**program, "begin": begin.name, "ids": list(ids)}
