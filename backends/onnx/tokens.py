"""A token layout as tables of indices, with which packing and unpacking are one `Gather` each."""

import torch

from graphopt.backends.onnx.builder import Builder, Value
from graphopt.ir import Size


class Tokens:
    """`real` and `wanted` are [batch, length] booleans; no `real` means that there is no padding."""

    def __init__(self, b: Builder, batch: Size, length: Size, real: Value = None, wanted: Value = None) -> None:
        self.b, self.batch, self.length, self.real = b, batch, length, real
        self._wanted, self.query_only = wanted, wanted and b.And(wanted, b.Not(real))

    def within(self, branch: Builder) -> Tokens:
        """Tables that only a branch needs are made there."""
        return Tokens(branch, self.batch, self.length, self.real, self._wanted)

    @property
    def _found(self) -> Value:
        """Each token's row and, last, its position. Within a row the real ones come first."""
        b, real = self.b, self.real or self.b.Expand(self.b.number(True, torch.bool), [self.batch, self.length])
        kinds = self.query_only and b.Concat(b.Unsqueeze(real, [1]), b.Unsqueeze(self.query_only, [1]), axis=1)
        return b.NonZero(kinds or real)

    @property
    def rows(self) -> Value:
        return self.b.Gather(self._found, 0)

    @property
    def positions(self) -> Value:
        return self.b.Gather(self._found, 2 if self.query_only else 1)

    @property
    def count(self) -> Value:
        return self.b.Shape(self._found, start=1)

    @property
    def real_counts(self) -> Value:
        """[batch, 1], as are `counts` and `firsts`."""
        return self._sum(self.real) if self.real else self.b.Expand(self.b.size(self.length), [self.batch, 1])

    @property
    def counts(self) -> Value:
        return self.b.Add(self.real_counts, self._sum(self.query_only)) if self.query_only else self.real_counts

    @property
    def firsts(self) -> Value:
        return self.b.Sub(self.b.CumSum(self.counts, 0), self.counts)

    @property
    def is_full(self) -> Value:
        return self.b.Equal(self.b.ReduceMin(self.real_counts, keepdims=0), self.b.size(self.length))

    def _sum(self, flags: Value) -> Value:
        return self.b.ReduceSum(self.b.cast(flags, torch.int64), [1])

    def _places(self, flush: bool) -> Value:
        b = self.b
        columns = (
            b.Sub(b.range(self.count), b.Gather(b.Squeeze(self.firsts, [1]), self.rows)) if flush else self.positions
        )
        return b.Add(b.Mul(self.rows, b.size(self.length)), columns)

    def pack(self, grid: Value, width: int, flush: bool = False) -> Value:
        rows = self.b.Reshape(grid, [-1, width])
        return self.b.Gather(rows, self._places(flush)) if self.real else rows

    def unpack(self, rows: Value, width: int, fill: Value, flush: bool = False) -> Value:
        """If `flush`, tokens leave their positions and move to the left, so that all padding is on the right."""
        b = self.b
        if not self.real:
            return b.reshape(rows, (self.batch, self.length, width))
        return b.Gather(b.Concat(rows, b.Expand(fill, [1, width]), axis=0), self._slots(flush))

    def _slots(self, flush: bool) -> Value:
        """The token at each position, or one past the last."""
        b, past = self.b, self.b.Expand(self.count, [self.batch * self.length])
        return b.reshape(b.ScatterElements(past, self._places(flush), b.range(self.count)), (self.batch, self.length))
