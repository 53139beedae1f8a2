"""What happens to a matmul's sums while they are in registers: scales, bias, activation, gate and residual.

The rows of weights are shuffled (see `runtime.cuda.layouts`) so that a lane's sums are neighbouring columns, which it
loads and stores as one vector.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from graphopt.backends.cuda.functions import FUNCTIONS, rough_activation
from graphopt.backends.cuda.launch import Launch
from graphopt.backends.cuda.products import Sums
from graphopt.backends.cuda.script import (
    HALVES,
    PREFETCHED,
    WARP,
    Memory,
    fma,
    ptx,
    small,
    split,
    strided,
    unpack,
    widest,
    word,
)
from graphopt.backends.cuda.shared import copy_async, load_floats
from graphopt.backends.cuda.specs import CudaMatmul
from graphopt.backends.script import Expr, cast, least, let, when
from graphopt.runtime.cuda.layouts import COLUMNS

_KEPT = 60  # registers that the compiler may fill with factors that it will need again; with more, it would spill
_AHEAD = 16  # registers that hold the residual of the next few patches


class Corner(NamedTuple):
    """Where a tile starts."""

    row: Expr
    end: Expr  # of the rows that it may take
    weight_row: Expr
    first_weight_row: Expr  # of its expert

    @property
    def stacked_row(self) -> Expr:
        return self.first_weight_row + self.weight_row


class Share(NamedTuple):
    """A warp's part of a tile."""

    first_row: Expr
    row_pieces: Sequence[int]  # where each 16 rows start, after the first
    first_column: Expr  # of the results
    columns: int


class _Patch(NamedTuple):
    """Two rows of a lane's neighbouring columns."""

    down: int
    column: int  # after the share's first


def weight_pieces(spec: CudaMatmul, share: Share) -> tuple[Expr, list[int]]:
    """The rows of weights that a warp multiplies: the first, and where each eight start."""
    group, within = split(small(share.first_column), COLUMNS)
    count = max(share.columns // COLUMNS, 1) * spec.halves
    pieces = [n * COLUMNS + piece for n in range(count) for piece in range(0, min(share.columns, COLUMNS), 8)]
    return let(group * (COLUMNS * spec.halves) + within), pieces


class Epilogue:
    """Takes a matmul's operands after the weights."""

    def __init__(self, spec: CudaMatmul, launch: Launch, rows: int, columns: int) -> None:
        self.spec, self.launch, self.rows, self.columns = spec, launch, rows, columns
        self.factors = launch.memory(torch.float32)
        self.bounds = launch.memory(torch.float32) if spec.quantized else None
        self.outliers = launch.memory(torch.float32) if spec.outliers else None
        self.residual = launch.memory(spec.residual.dtype) if spec.residual else None
        if spec.experts:
            launch.memory(torch.int32)  # where their rows start, which the tile order reads
        self.y = launch.memory(spec.dtype)

    @staticmethod
    def shared_bytes(spec: CudaMatmul, rows: int, columns: int) -> int:
        return (
            4 * (columns * (3 + spec.outliers) + rows * (2 + spec.outliers + spec.outliers % 2))
            if spec.quantized
            else 4 * columns
        )

    def fetch(self, shared: Expr, corner: Corner, thread: Expr, threads: int) -> None:
        """Starts to copy the factors of a tile's columns and rows. The caller commits, waits and synchronises."""
        spec, kinds = self.spec, 3 + self.spec.outliers if self.spec.quantized else 1
        row, self._end, weight_row, first = corner
        self._shared, self._row, self._column = shared, row, let(weight_row >> spec.halves - 1)
        self._row_factors, self._row_words = shared + 4 * kinds * self.columns, 2 + spec.outliers + spec.outliers % 2
        for number in strided(thread, kinds * self.columns // 4, threads):
            factor, chunk = split(number, self.columns // 4)
            column = let(weight_row + 4 * chunk)
            copy_async(
                shared + 16 * number,
                self.factors.at(factor * spec.stacked_rows + first + column),
                column < spec.weight_rows,
            )
        for own in strided(thread, self.rows, threads):
            with when(row + own < self._end):
                self._fetch_row(let(row + own), self._row_factors + own * (4 * self._row_words))

    def _fetch_row(self, row: Expr, address: Expr) -> None:
        spec, always = self.spec, row >= 0
        if self.bounds:
            copy_async(address, self.bounds.row(row, 0 if spec.fixed_bounds else 2).at(), always, 8)
        if self.outliers:
            run = min(widest(torch.float32, spec.outliers), 2)
            for n in range(0, spec.outliers, run):
                copy_async(address + 8 + 4 * n, self.outliers.row(row, spec.outliers).at(n), always, 4 * run)
        if self.residual and spec.residual:
            own = self.residual.row(row, spec.residual.stride)
            for column in range(0, self.columns // spec.halves, PREFETCHED // own.dtype.itemsize):
                own.prefetch(
                    least(self._column + column, spec.width - 1) if self._is_ragged() else self._column + column
                )

    def emit(self, sums: Sums, share: Share) -> None:
        spec, (line, quad) = self.spec, split(self.launch.lane, 4)
        group, within = split(small(share.first_column), COLUMNS)
        self._run, self._share = min(share.columns, COLUMNS) // 4, share
        own = let(8 * quad + (within >> 2))
        self._own_row, self._own_column = let(share.first_row + line), let(self._column + group * COLUMNS + own)
        self._own_factors = let(self._shared + 4 * (group * (COLUMNS * spec.halves) + own))
        patches = [_Patch(down, column) for column in range(0, share.columns, COLUMNS) for down in range(sums.down)]
        self._is_crowded = (3 + spec.outliers) * (self._run * spec.halves + 2 * sums.down) > _KEPT and spec.quantized
        ahead = max(2 * _AHEAD // (self._run * spec.residual.dtype.itemsize), 1) if spec.residual else 0
        residuals = [self._residual(patch) for patch in patches[:ahead]]
        for number, patch in enumerate(patches):
            rows = [self._factors_of(row) for row in self._rows(patch)]
            parts = [self._results(sums, patch, range(self._run)[start:][:4], rows) for start in range(0, self._run, 4)]
            results = [[x for part in parts for x in part[row]] for row in (0, 1)]
            if spec.residual:
                added = (
                    [x for words, count in row for x in unpack(words, spec.residual.dtype, count)]
                    for row in residuals.pop(0)
                )
                results = [[let(x + y) for x, y in zip(*pair)] for pair in zip(results, added)]
                residuals += [self._residual(later) for later in patches[number + ahead :][:1]]
            for row, values in zip(self._rows(patch), results):
                self._store(self._row + row, patch, [*map(let, values)])

    def _rows(self, patch: _Patch) -> list[Expr]:
        return [self._own_row + (self._share.row_pieces[patch.down] + below) for below in (0, 8)]

    def _factors_of(self, row: Expr) -> list[Expr]:
        """Its step, its lowest value, and its outliers."""
        if not self.spec.quantized:
            return []
        address = self._row_factors + row * (4 * self._row_words)
        low, high, *outliers = (
            x for n in range(0, self._row_words, 2) for x in load_floats(address + 4 * n, 2, self._is_crowded)
        )
        return [let((high - low) * (1 / (2**self.spec.bits - 1))), low, *outliers]

    def _results(self, sums: Sums, patch: _Patch, columns: range, rows: list[list[Expr]]) -> list[list[Expr]]:
        """Of as many of a patch's columns as one load of factors covers."""
        ptx("bar.warp.sync", word(2**WARP - 1))  # or the compiler would load far ahead, until it spilled
        values, *gated = (self._values(sums, patch, half, columns, rows) for half in range(self.spec.halves))
        results = [[self._activated(x) for x in row] for row in values]
        return [[let(x * y) for x, y in zip(*pair)] for pair in zip(results, gated[0])] if gated else results

    def _values(self, sums: Sums, patch: _Patch, half: int, columns: range, rows: list[list[Expr]]) -> list[list[Expr]]:
        """Sums as the real numbers that they stand for, with the bias."""
        first = patch.column * self.spec.halves + half * COLUMNS

        def factors(number: int) -> list[Expr]:
            address = self._own_factors + 4 * (number * self.columns + first + columns[0])
            return load_floats(address, len(columns), self._is_crowded)

        start = first // COLUMNS * self._run
        totals = [[sums[sums.place(2 * patch.down + row, start + column)] for column in columns] for row in (0, 1)]
        bias = factors(0)
        if not self.spec.quantized:
            return [[let(x + y) for x, y in zip(row, bias)] for row in totals]
        offsets = [bias, bias]
        for number in range(1 + self.spec.outliers):  # the row's lowest value, and then each outlier
            weights = factors(2 + number)
            offsets = [
                [let(fma(x, row[1 + number], y)) for x, y in zip(weights, own)] for row, own in zip(rows, offsets)
            ]
        scales = factors(1)
        return [
            [let(fma(cast(small(x), "float32") * scale, row[0], y)) for x, scale, y in zip(total, scales, own)]
            for total, row, own in zip(totals, rows, offsets)
        ]

    def _activated(self, x: Expr) -> Expr:
        if not (name := self.spec.activation):
            return x
        return let(rough_activation(name, x) if self.spec.dtype in HALVES else FUNCTIONS[name](x))

    def _is_ragged(self) -> bool:
        return self.spec.width % (self.columns // self.spec.halves) > 0

    def _residual(self, patch: _Patch) -> list[list[tuple[list[Expr], int]]]:
        """As words, which nothing waits for until they are unpacked. Past the edge, the last is read again."""
        assert self.residual and self.spec.residual
        count = min(self._run, self.spec.residual_alignment)
        columns = [self._own_column + (patch.column + start) for start in range(0, self._run, count)]
        columns = [least(column, self.spec.width - count) if self._is_ragged() else column for column in columns]
        rows: list[Memory] = [
            self.residual.row(least(self._row + row, self._end - 1), self.spec.residual.stride)
            for row in self._rows(patch)
        ]
        return [[(row.words(column, count), count) for column in columns] for row in rows]

    def _store(self, row: Expr, patch: _Patch, values: list[Expr]) -> None:
        count, width = widest(self.spec.dtype, self._run, self.spec.width), self.spec.width
        memory = self.y.row(row, width) + self._own_column
        for start in range(0, self._run, count):
            is_inside = self._own_column < width - patch.column - start if self._is_ragged() else True
            memory.store(patch.column + start, values[start : start + count], (row < self._end) & is_inside)
