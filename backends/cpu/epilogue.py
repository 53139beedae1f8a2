"""What happens to a matmul's sums while they are still in the cache: scales, bias, activation, gate and residual."""

import itertools
from collections.abc import Sequence

import torch

from graphopt.backends.cpu import functions
from graphopt.backends.cpu.call import Call
from graphopt.backends.cpu.script import Pointer, prefetch
from graphopt.backends.script import Expr, cast, let
from graphopt.backends.steps import Matmul, Matrix
from graphopt.runtime.memory import LINE


class Epilogue:
    """Takes a matmul's operands after the weights."""

    def __init__(self, spec: Matmul, run: Call) -> None:
        self.spec, self.run, self.columns = spec, run, run.pointer(torch.float32)
        self.bounds = run.pointer(torch.float32) if spec.quantized else None
        self.column_pairs = run.pointer(torch.int32) if spec.bits == 7 else None
        self.long_chains = run.pointer(torch.uint8) if spec.bits == 7 else None
        self.outliers = run.pointer(torch.float32) if spec.outliers else None
        self.residual = run.pointer(spec.residual.dtype) if spec.residual else None
        self.starts = run.pointer(torch.int32) if spec.experts else None
        self.y = run.pointer(spec.dtype)
        self.first_column: Expr = 0  # of the expert at hand
        self._row_length = spec.width * (1 + spec.gated) * (spec.experts or 1)  # of `columns`

    def fetch(self, row: Expr, column: Expr, width: int) -> None:
        """Asks for the memory that `emit` will touch, which another core may have written last."""
        matrices = [(self.y, Matrix(self.spec.dtype, self.spec.width))]
        matrices += [(self.residual, self.spec.residual)] if self.residual and self.spec.residual else []
        for pointer, matrix in matrices:
            for line in range(0, width * matrix.dtype.itemsize, LINE):
                prefetch((pointer + (row * matrix.stride + column)).address + line)

    def fetch_columns(self, column: Expr, width: int) -> None:
        """Asks for the biases and scales, which lie in too many rows for the processor to follow."""
        spec = self.spec
        rows = [self.columns + n * self._row_length for n in range(3 + spec.outliers if self.bounds else 1)]
        for row, half in itertools.product([*rows, *filter(None, [self.column_pairs])], range(1 + spec.gated)):
            for line in range(0, 4 * width, LINE):
                prefetch((row + (self.first_column + column + half * spec.width)).address + line)

    def emit(self, sums: Sequence[Pointer], row: Expr, column: Expr, width: int, row_pairs: Expr = None) -> None:
        """Part of one row, as one long vector: its registers take each op in turn, which hides their latency."""
        spec = self.spec
        y, *gated = (
            self._value(part.load(0, width), row, self.first_column + column + half * spec.width, width, row_pairs)
            for half, part in enumerate(sums)
        )
        if spec.activation and spec.dtype == torch.bfloat16:
            y = functions.rough_activation(spec.activation, y)
        elif spec.activation:
            y = functions.ACTIVATIONS[spec.activation](y)
        if gated:
            y = y * gated[0]
        if self.residual and spec.residual:
            y = y + self.residual.load(row * spec.residual.stride + column, width)
        self.run.store(self.y, row * spec.width + column, y)

    def _value(self, total: Expr, row: Expr, column: Expr, width: int, row_pairs: Expr) -> Expr:
        """Sums as the real numbers that they stand for, with the bias."""
        spec = self.spec
        bias, *factors = (
            self.columns.load(column + n * self._row_length, width)
            for n in range(3 + spec.outliers if self.bounds else 1)
        )
        if not self.bounds:
            return let(total + bias)
        low, high = (self.bounds[side if spec.fixed_bounds else 2 * row + side] for side in (0, 1))
        step, offset = (
            let((high - low) * (1 / (2**spec.bits - 1))),
            0 if spec.sparse else self.run.isa.code_offset(spec.bits),
        )
        if self.column_pairs and row_pairs is not None:
            total = total - self.column_pairs.load(column, width) - row_pairs
        scale, scaled_sum, *outlier_weights = factors
        bias = scaled_sum * (step * float(offset) + low if offset else low) + bias
        if self.outliers:
            for n, weights in enumerate(outlier_weights):
                bias = weights * self.outliers[row * spec.outliers + n] + bias
        return let(cast(total, "float32") * (scale * step) + bias)
