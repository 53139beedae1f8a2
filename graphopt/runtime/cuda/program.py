"""A program on a GPU: its kernels and weights there, and its steps as calls for a bucket of sizes."""

import copy
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphopt.errors import InputError, UnsupportedError
from graphopt.runtime.cuda import frame
from graphopt.runtime.cuda.driver import OUT_OF_MEMORY, DriverError, Module
from graphopt.runtime.cuda.gpu import Gpu, KernelCall, starts
from graphopt.runtime.cuda.layouts import arranged
from graphopt.runtime.formulas import formulas
from graphopt.runtime.weights import weight_uses

Step = Mapping[str, Any]
Variant = Mapping[str, Any]
_MOST_ROWS = 2**30  # kernels count them in 32 bits


def rounded_up(size: int) -> int:
    """To 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    unit = 1 << max((size - 1).bit_length() - 2, 0)
    return -(-size // unit) * unit


class Bucket(NamedTuple):
    """The most that the calls of one CUDA graph need."""

    sizes: tuple[int, ...]
    slots: tuple[int, ...]  # where each starts, and then the bytes of all


class Shapes(NamedTuple):
    sizes: list[int]
    outputs: list[list[int]]
    bucket: Bucket


class Program:
    def __init__(
        self, gpu: Gpu, program: Mapping[str, Any], modules: Sequence[Module], weights: Mapping[str, np.ndarray]
    ) -> None:
        self.gpu, self.overlaps = gpu, program["overlaps"]
        self.variants: dict[str, list[Variant]] = {
            name: [variant for variant in variants if variant["shared_bytes"] <= gpu.most_shared]
            for name, variants in program["kernels"].items()
        }
        self._modules = [gpu.load(module) for module in modules]
        self._functions = {
            variant["function"]: gpu.function(
                self._modules[variant["module"]], variant["function"], variant["shared_bytes"]
            )
            for variants in self.variants.values()
            for variant in variants
        }
        self._upload(weight_uses(program), weights)
        self._follow(program)

    def part(self, program: Mapping[str, Any]) -> "Program":
        """Other steps, on the same kernels and weights."""
        other = copy.copy(self)
        other._follow(program)
        return other

    def _follow(self, program: Mapping[str, Any]) -> None:
        self.inputs, self.ids = program["inputs"], program["ids"]
        self.steps: list[Step] = [step for stage in program["stages"] for step in stage["steps"]]
        self.dtypes = [output["dtype"] for output in program["outputs"]]
        lists = [program["sizes"], program["slots"], *(output["shape"] for output in program["outputs"])]
        self._formulas = formulas(f"[{', '.join(texts)}]" for texts in lists)
        self._first_cells = {"size": frame.FIRST_SIZE, "input": frame.FIRST_SIZE + len(program["sizes"])}
        self._first_cells["output"] = self._first_cells["input"] + len(self.inputs)
        cells = self._first_cells["output"] + len(self.dtypes)
        self._frame, begin = self.gpu.allocate(8 * cells), self._functions[program["begin"]]
        self._begin = KernelCall(
            begin, 1, frame.BEGIN_THREADS, 0, [self._frame.handle, *[0] * (3 + cells + len(self.ids))]
        )

    def _upload(self, uses: Collection[tuple[str, str]], weights: Mapping[str, np.ndarray]) -> None:
        arrays = [arranged(weights[name], layout) for name, layout in uses]
        *offsets, size = starts([array.nbytes for array in arrays])
        try:
            self._weights, stream = self.gpu.allocate(size), self.gpu.stream()
        except DriverError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            raise UnsupportedError(f"the GPU has no room for {size / 2**30:.1f} GiB of weights; free some") from error
        self._addresses = {use: self._weights.handle + offset for use, offset in zip(uses, offsets)}
        for start, array in zip(self._addresses.values(), arrays):
            self.gpu.upload(start, array, stream.handle)
        self.gpu.driver.cuStreamSynchronize(stream.handle)

    def shapes(self, named: Mapping[str, int]) -> Shapes:
        sizes, slots, *outputs = self._formulas(dict(named))
        most = self._formulas({name: rounded_up(size) for name, size in named.items()})
        covering = [tuple(map(max, exact, larger)) for exact, larger in zip((sizes, slots), most)]  # a size may shrink
        bucket = Bucket(covering[0], tuple(starts(covering[1])))
        if max(self.rows(step, bucket) for step in self.steps) > _MOST_ROWS:
            raise InputError(f"a call with {dict(named)} has too many rows for the GPU; split the batch")
        return Shapes(sizes, outputs, bucket)

    def begin(self, fault: int, shapes: Shapes, tensors: Sequence[int], counts: Sequence[int], stream: int) -> None:
        """Fills the frame. `tensors` has the address of each input and output, and `counts` each input's elements."""
        ids = [counts[number] for number in self.ids]
        blocks = min(max(ids, default=0) // frame.BEGIN_THREADS + 1, self.gpu.processors)
        self._begin.values[1:] = blocks, 0, 0, fault, *shapes.sizes, *tensors, *ids
        self._begin.node.grid[0] = blocks
        self.gpu.launch(self._begin, stream)

    def rows(self, step: Step, bucket: Bucket) -> int:
        return bucket.sizes[step["rows"][0]] * step["rows"][1]

    def extent(self, step: Step, bucket: Bucket) -> dict[str, int]:
        """A step's rows and sizes, by the names that its kernel has for them."""
        sizes = (bucket.sizes[operand["size"]] for operand in step["operands"] if "size" in operand)
        return {"rows": self.rows(step, bucket), **{f"size{number}": size for number, size in enumerate(sizes)}}

    def operand(self, operand: Mapping[str, Any], bucket: Bucket, arena: int) -> int:
        if "size" in operand:
            return frame.FIRST_SIZE + operand["size"]
        if "weight" in operand:
            return self._addresses[operand["weight"], operand["layout"]] + operand["offset"]
        if "slot" in operand:
            return arena + bucket.slots[operand["slot"]] + operand["offset"]
        kind = "input" if "input" in operand else "output"
        return frame.indirect(self._first_cells[kind] + operand[kind], operand["offset"])

    def call(
        self, step: Step, variant: Variant, bucket: Bucket, arena: int, most_blocks: float = math.inf
    ) -> KernelCall:
        extent, operands = self.extent(step, bucket), [self.operand(x, bucket, arena) for x in step["operands"]]
        wanted = _formula(variant["blocks"])(extent)[0]
        blocks = int(max(min(wanted, variant["most_blocks"] * self.gpu.processors, most_blocks), 1))
        maps = [
            self.gpu.tensor_map(
                operands[x["operand"]], x["rows"] or max(extent["rows"], 1), x["row_bytes"], x["stride"], x["box_rows"]
            )
            for x in variant["maps"]
        ]
        values = [self._frame.handle, blocks, frame.FIRST_SIZE + step["rows"][0], step["rows"][1], *operands]
        return KernelCall(
            self._functions[variant["function"]], blocks, variant["threads"], variant["shared_bytes"], values, maps
        )


@functools.cache
def _formula(text: str) -> Any:
    return formulas([text])
