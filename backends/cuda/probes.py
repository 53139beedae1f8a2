"""Makes the synthetic inputs and the stored results that `runtime.cuda.check` holds a GPU to.

int8 turns a difference in the last bit into one of a whole step, and later layers pass that on. So each tolerance is
measured: the interpreter runs again with about as much noise as a kernel's own rounding adds.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphopt.backends.base import Job
from graphopt.backends.cuda.lowering import CudaLowering
from graphopt.backends.cuda.stand_in import Rounded
from graphopt.backends.steps import Step
from graphopt.errors import BuildError, InputError
from graphopt.ir import Graph, Node
from graphopt.ir.text import dtype_name
from graphopt.runtime.cuda.check import sample
from graphopt.runtime.signature import Input, Signature

_BATCH, _LENGTH = 3, 83  # more than one block of keys, and more than one tile of rows
_MOST_VALUES = 2**18  # in the inputs
_JUMPS = ("floor", "ceil", "round", "trunc", "floor_divide", "remainder")
_NOISY_RUNS, _MARGIN = 3, 5
_NOISE = {True: 1e-6, False: 1e-3}  # by whether the model is exact
_LEAST_TOLERANCE = {True: 2e-4, False: 1e-2}


def probes(
    job: Job, lowering: CudaLowering, steps: list[Step], kernels: list[str]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The check's plan and its tensors."""
    firsts = {name: number for number, name in reversed(list(enumerate(kernels)))}
    steady = set(job.graph.nodes) - (set() if job.is_exact else _after_jumps(job.graph))
    steady -= set(job.graph.find("loads"))  # a kernel writes their running sums
    written = {n: [x for x in steps[n].writes if lowering.originals.get(x) in steady] for n in sorted(firsts.values())}
    watched = {*job.graph.outputs, *(lowering.originals[x] for nodes in written.values() for x in nodes)}
    inputs, sizes, runs = _observe(job, Rounded(job.graph, lowering), watched)
    tensors = {f"input {name}": x for name, x in inputs.items()}

    def probe(step: str, operand: int, node: Node, dtype: torch.dtype) -> dict[str, Any]:
        name = f"{step} {operand}"
        (tensors[name], count), *noisy = (run[node] for run in runs)
        least = _LEAST_TOLERANCE[job.is_exact] * node.dtype.is_floating_point
        with np.errstate(invalid="ignore"):
            spread = np.nan_to_num([np.abs(other - tensors[name]) for other, _ in noisy], posinf=0).max(initial=0)
        typical = np.abs(tensors[name][np.isfinite(tensors[name]) & (tensors[name] != 0)])
        absolute = _MARGIN * spread + least * (np.median(typical) if typical.size else 1) + (node.op == "quantize")
        size = {"count": count, "bytes": count * dtype.itemsize, "dtype": dtype_name(dtype)}
        return {"name": name, "operand": operand, **size, "absolute": float(absolute), "relative": least}

    def probes_of(number: int) -> Iterator[dict[str, Any]]:
        for node in written[number]:
            operand = len(steps[number].reads) + steps[number].writes.index(node)
            yield probe(f"step {number} operand", operand, lowering.originals[node], lowering.dtypes[node])

    by_step = {str(number): [*probes_of(number)] for number in written}
    outputs = [probe("output", number, x, x.dtype) for number, x in enumerate(job.graph.outputs) if x in steady]
    return {"sizes": sizes, "steps": by_step, "outputs": outputs}, tensors


def _after_jumps(graph: Graph) -> set[Node]:
    """What follows an argmax, a comparison or the like of rounded values. Near a tie, either answer is right."""
    rounded, found = set[Node](), set[Node]()
    for node in graph.nodes:
        jumps = node.op in _JUMPS or not (node.dtype.is_floating_point or node.op == "quantize")
        if any(x in found or (jumps and x in rounded and x.dtype.is_floating_point) for x in node.operands):
            found.add(node)
        if node.op in ("linear", "attention", "norm") or rounded.intersection(node.operands):
            rounded.add(node)
    return found


def _observe(job: Job, rounded: Rounded, watched: set[Node]) -> tuple[dict[str, np.ndarray], dict[str, int], list[Any]]:
    """The inputs, their sizes, and for each run, a sample of each watched node and its count of elements."""
    generator = torch.Generator().manual_seed(0)

    def observed(inputs: dict[str, np.ndarray], noise: float) -> dict[Node, tuple[np.ndarray, int]]:
        seen = {}

        def watch(node: Node, value: Tensor) -> Tensor:
            if noise and value.is_floating_point() and node.op not in ("constant", "dequantize_weight"):
                value = value * (1 + noise * torch.randn(value.shape, generator=generator))
            if node in watched:
                seen[node] = sample(value.numpy()), value.numel()
            return value

        results = rounded.run({name: torch.from_numpy(x) for name, x in inputs.items()}, watch)
        return {node: (sample(x.numpy()), x.numel()) for node, x in zip(job.graph.outputs, results)} | seen

    for given in _candidates(job):
        with contextlib.suppress(InputError):
            inputs, sizes = job.signature.check(given)
            return inputs, sizes, [observed(inputs, noise) for noise in (0, *[_NOISE[job.is_exact]] * _NOISY_RUNS)]
    raise BuildError("the model accepts no synthetic input, so its kernels could not be checked; use target='cpu'")


def _candidates(job: Job) -> Iterator[dict[str, np.ndarray]]:
    """Only the shapes of a sample are used, and only if the model refuses others."""
    signature, rng = job.signature, np.random.default_rng(0)
    several = _shapes(signature, _BATCH)
    choices = [several] * (sum(map(math.prod, several)) <= _MOST_VALUES) + [_shapes(signature, 1)]
    choices += [[list(signature.check(x)[0][entry.name].shape) for entry in signature.inputs] for x in job.samples[:1]]
    for ones in (0.8, 1, 0):
        for shapes in choices:
            yield {entry.name: _synthetic(entry, shape, ones, rng) for entry, shape in zip(signature.inputs, shapes)}


def _shapes(signature: Signature, batch: int) -> list[list[int]]:
    wanted = {name: batch if name == "batch" else _LENGTH - 6 * number for number, name in enumerate(signature.limits)}
    return signature.shapes({name: signature.within(name, size) for name, size in wanted.items()})


def _synthetic(entry: Input, shape: list[int], ones: float, rng: np.random.Generator) -> np.ndarray:
    """Integers that are no ids are mostly ones, which suits a mask."""
    if entry.dtype.startswith("float"):
        return rng.standard_normal(shape).astype(entry.dtype)
    values = rng.integers(0, entry.below, shape) if entry.below else rng.random(shape) < ones
    return np.asarray(values).astype(entry.dtype)
