"""What the CUDA tests run on: two emulated GPUs, and this machine's own if it has one."""

import contextlib
import functools
import re
import shutil
import subprocess
import tempfile
from importlib.metadata import files

import emulator
import pytest
import torch

from graphopt import UnsupportedError
from graphopt.backends.cuda.compiler import compile_program
from graphopt.backends.cuda.lowering import CudaLowering
from graphopt.backends.cuda.toolkit import OLDEST, Toolkit
from graphopt.ir import Graph, build
from graphopt.ir.interpreter import bind
from graphopt.ir.serial import Constants
from graphopt.runtime.cuda.engine import Engine
from graphopt.runtime.cuda.gpu import Gpu
from graphopt.runtime.cuda.program import Program

AMPERE, HOPPER, REAL = "emulated-sm_80", "emulated-sm_90", "real"
needs_compilers = pytest.mark.skipif(not all(map(shutil.which, ["nvcc", "g++"])), reason="needs nvcc and g++")


@functools.cache
def real_capability():
    with contextlib.suppress(UnsupportedError):
        if (capability := Gpu().capability) >= OLDEST:
            return capability
    return None


def capability_of(gpu):
    if gpu == REAL and not real_capability():
        pytest.skip("this machine has no GPU")
    return real_capability() if gpu == REAL else int(gpu[-2:])


def using(gpu, **options):
    capability = capability_of(gpu)
    return contextlib.nullcontext() if gpu == REAL else emulator.emulated(capability, **options)


def merged(graphs):
    """One graph, so that one compiler call serves all. Inputs are renamed as `named` does it."""
    inputs, outputs = [], []
    for number, graph in enumerate(graphs):
        own = {x: build.placeholder(f"{x.attrs['name']}{number}", x.shape, x.dtype) for x in graph.inputs}
        inputs, outputs = [*inputs, *own.values()], [*outputs, *graph.replace(own).outputs]
    return Graph(tuple(inputs), tuple(outputs))


def named(calls):
    return {f"{name}{number}": x for number, call in enumerate(calls) for name, x in call.items()}


class Built:
    """A graph's kernels, with no check and no tuning between them and the test."""

    def __init__(self, graph, capability, fitting=None):
        self.graph, self.lowering, constants = graph, CudaLowering(graph, fitting), Constants()
        self.lowered = self.lowering.lowered()
        self.program, self.modules = compile_program(
            Toolkit.for_architecture(f"sm_{capability}"), self.lowered, constants
        )
        self.weights = constants.arrays()

    def run(self, inputs, variant=0):
        with Gpu() as gpu:
            engine = Engine(program := Program(gpu, self.program, self.modules, self.weights), "")
        program.variants = {name: [found[variant % len(found)]] for name, found in program.variants.items()}
        sizes = {str(name): size for name, size in bind(self.graph, inputs)[1].items()}
        return [*map(torch.from_numpy, engine.run({name: x.numpy() for name, x in inputs.items()}, sizes))]

    def run_every_variant(self, inputs):
        """They must all give the same bits."""
        first, *others = (self.run(inputs, n) for n in range(max(map(len, self.program["kernels"].values()))))
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)
        return first


def machine_code(modules):
    """Each function's, as NVIDIA's disassembler prints it."""
    tools = {file.name: file.locate() for name in ("cuobjdump", "nvdisasm") for file in files(f"nvidia-cuda-{name}")}
    text = ""
    for module in modules:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(module.cubin), file.flush()
            command, paths = [tools["cuobjdump"], "-sass", file.name], {"PATH": str(tools["nvdisasm"].parent)}
            text += subprocess.run(command, env=paths, check=True, capture_output=True, text=True).stdout
    parts = re.split(r"Function : (\w+)", text)
    return dict(zip(parts[1::2], parts[2::2]))
