"""Linear layers in int8 and float32, with scales, bias, activation, gate and residual applied as each tile is done."""

import operator

import torch

from graphopt.backends.cpu import functions
from graphopt.backends.cpu.call import Call
from graphopt.backends.cpu.isa import Tile
from graphopt.backends.cpu.product import Ahead, Product, Strided
from graphopt.backends.cpu.script import (
    Expr,
    Pointer,
    Variable,
    cast,
    constants,
    divide,
    divide_up,
    equal,
    fold,
    integer,
    least,
    let,
    like,
    loop,
    most,
    select,
    share,
    vectors,
    when,
)
from graphopt.backends.pairing import CHUNK, SHIFT
from graphopt.backends.steps import Matmul
from graphopt.runtime.weights import PANEL

_MOST_ROWS = 192  # that pass over the weights together
_LINE = 4 * PANEL  # the bytes of one step of one panel


def products_used(spec: Matmul, tile: Tile) -> set[Product]:
    """The full tile and the narrower last one, as far as the width needs them."""
    span = tile.panels * PANEL
    return {_product(spec, tile, width) for width in (min(span, spec.width), spec.width % span) if width}


def _product(spec: Matmul, tile: Tile, width: int) -> Product:
    return Product(spec.bits if spec.quantized else 32, tile.rows, divide_up(width, PANEL), tile.paired)


class _Lookahead:
    """Deals the next weights out among the tiles that use these, so that memory is read evenly all the time."""

    def __init__(self, address: Expr, panels: int, panel_bytes: int, steps: Expr, tiles: Expr) -> None:
        self._address, self._panels, self._panel_bytes, self._steps = address, panels, panel_bytes, steps
        self._pieces = let(least(most(divide(2 * tiles, panels), 1), _LINE))
        self._pace = let(divide_up(_LINE, self._pieces))
        self._panel, self._piece = Variable(0), Variable(0)

    def take(self) -> Ahead:
        return Ahead(self._next_piece(), self._next_piece(), self._pace)

    def _next_piece(self) -> Expr:
        panel, piece = let(self._panel.value), let(self._piece.value)
        wraps = let(piece + 1 >= self._pieces)
        self._panel.value, self._piece.value = panel + integer(wraps), select(wraps, 0, piece + 1)
        return let(
            self._address + least(panel, self._panels - 1) * self._panel_bytes + piece * self._steps * self._pace
        )


class MatmulKernel:
    def __init__(self, spec: Matmul, tile: Tile, run: Call) -> None:
        self.spec, self.tile, self.run = spec, tile, run
        self.x, self.weights = run.pointer(spec.x.dtype), run.pointer(torch.int32)
        self.columns = run.pointer(torch.float32)
        self.bounds = run.pointer(torch.float32) if spec.quantized else None
        self.column_pairs = run.pointer(torch.int32) if spec.bits == 7 else None
        self.outliers = run.pointer(torch.float32) if spec.outliers else None
        self.residual = run.pointer(spec.residual.dtype) if spec.residual else None
        self.y = run.pointer(spec.dtype)
        self.steps, self.panels = divide_up(spec.depth * spec.x.dtype.itemsize, 4), divide_up(spec.width, PANEL)
        self.turns, self.span = divide_up(self.steps, tile.steps), tile.panels * PANEL
        sum_type, kept_rows = (
            torch.int32 if spec.quantized else torch.float32,
            _MOST_ROWS if self.turns > 1 else tile.rows,
        )
        self.sums = [run.scratch(sum_type, kept_rows * self.span) for _ in range(1 + spec.gated)]
        if tile.paired:
            self.shifted_stride = (
                divide_up(self.steps, PANEL) | 1
            ) * _LINE  # an odd count of lines fills a cache evenly
            self.shifted = run.scratch(torch.uint8, _MOST_ROWS * self.shifted_stride)
            self.row_pairs = run.scratch(torch.int32, _MOST_ROWS)

    def emit(self) -> None:
        run, whole = self.run, self.spec.width // self.span
        first, last = share(0, divide_up(self.spec.width, self.span), run.part, run.parts)
        groups = let(divide_up(run.stop - run.start, _MOST_ROWS))
        for group in loop(groups):
            start, stop = share(run.start, run.stop, group, groups)
            x = self._paired_rows(start, stop) if self.tile.paired else self._rows(start)
            if whole:
                for block in loop(first, least(last, whole), unroll=False):
                    self._block(x, start, stop - start, block, self.span)
            if self.spec.width % self.span:
                with when((first <= whole) & (whole < last)):
                    self._block(x, start, stop - start, whole, self.spec.width % self.span)

    def _rows(self, start: Expr) -> Strided:
        return Strided((self.x + start * self.spec.x.stride).address, self.spec.x.stride * self.spec.x.dtype.itemsize)

    def _paired_rows(self, start: Expr, stop: Expr) -> Strided:
        """Copies the rows with the shifts that pairing needs, and sums what it adds to each."""
        lanes, chunks = self.run.isa.lanes, self.steps // CHUNK
        for row in loop(stop - start, unroll=False):
            source, copy = self.x + (start + row) * self.spec.x.stride, self.shifted + row * self.shifted_stride
            totals = [Variable(constants([0] * lanes, "int32")) for _ in range(0, CHUNK, lanes)]
            for chunk in loop(chunks, unroll=False):
                for total, word in zip(totals, range(0, CHUNK, lanes)):
                    places, at = [(word + lane // 4) % 3 for lane in range(4 * lanes)], 4 * (chunk * CHUNK + word)
                    shifts = constants([(SHIFT, 256 - SHIFT, 0)[place] for place in places], "uint8")
                    copy[at] = first = let(source.load(at, 4 * lanes) + shifts)
                    second = (source.load(at + 4, 4 * lanes) - like(first, SHIFT)) & constants(
                        [255 * (p == 0) for p in places], "uint8"
                    )
                    total.value = self.run.isa.int8_dot(total.value, first, second)
            for at, count in vectors(4 * (self.steps - chunks * CHUNK), _LINE):
                copy[at + 4 * chunks * CHUNK] = source.load(at + 4 * chunks * CHUNK, count)
            self.row_pairs[row] = fold(operator.add, sum((total.value for total in totals[1:]), totals[0].value))
        return Strided(self.shifted.address, self.shifted_stride)

    def _block(self, x: Strided, start: Expr, count: Expr, block: Expr, width: int) -> None:
        """Some rows times one block of columns. Tiles are of nearly equal height, so none is nearly empty."""
        tile, panel_bytes = self.tile, self.steps * _LINE
        tiles = let(divide_up(count, tile.rows))
        height = let(divide(count, tiles))
        taller = let(count - height * tiles)
        for turn in loop(self.turns, unroll=False):
            step, end = (
                let(least(chunk * CHUNK, self.steps))
                for chunk in share(0, divide_up(self.steps, CHUNK), turn, self.turns)
            )
            is_last, weights = (
                let(equal(turn, self.turns - 1)),
                let(self.weights.address + block * (tile.panels * panel_bytes)),
            )
            following = let(weights + select(is_last, tile.panels * panel_bytes, end * _LINE))
            lookahead = _Lookahead(following, tile.panels, panel_bytes, end - step, tiles)
            for number in loop(tiles, unroll=False):
                row, rows = let(number * height + least(number, taller)), let(height + integer(number < taller))
                left, ahead = x._replace(address=x.address + row * x.stride + 4 * step), lookahead.take()
                sums = [part + row * self.span if self.turns > 1 else part for part in self.sums]
                for half, part in enumerate(sums):
                    shift = half * self.panels * panel_bytes
                    right = Strided(weights + step * _LINE + shift, panel_bytes)
                    own = Ahead(ahead.first + shift, ahead.second + shift, ahead.pace)
                    result = Strided(part.address, 4 * self.span)
                    _product(self.spec, tile, width).call(rows, end - step, left, right, result, turn, own)
                with when(is_last):
                    for offset in loop(rows, unroll=False):
                        self._finish(
                            start, row + offset, [part + offset * self.span for part in sums], block * self.span, width
                        )

    def _finish(self, start: Expr, number: Expr, sums: list[Pointer], column: Expr, width: int) -> None:
        spec, row = self.spec, let(start + number)
        for offset in range(0, width, PANEL):
            at, count = column + offset, min(PANEL, width - offset)
            y, *gated = (
                self._value(part.load(offset, count), row, number, at + half * spec.width, count)
                for half, part in enumerate(sums)
            )
            if spec.activation:
                is_rough = spec.dtype == torch.bfloat16
                y = (
                    functions.rough_activation(spec.activation, y)
                    if is_rough
                    else functions.ACTIVATIONS[spec.activation](y)
                )
            if gated:
                y = y * gated[0]
            if self.residual and spec.residual:
                y = y + self.residual.load(row * spec.residual.stride + at, count)
            self.run.store(self.y, row * spec.width + at, y)

    def _value(self, total: Expr, row: Expr, number: Expr, column: Expr, count: int) -> Expr:
        """A tile's sums as the real numbers that they stand for, with the bias."""
        spec = self.spec
        bias, *factors = (
            self.columns.load(column + n * spec.width * (1 + spec.gated), count)
            for n in range(3 + spec.outliers if self.bounds else 1)
        )
        if not self.bounds:
            return let(total + bias)
        low, high = (self.bounds[side if spec.fixed_bounds else 2 * row + side] for side in (0, 1))
        step, offset = let((high - low) * (1 / (2**spec.bits - 1))), self.run.isa.code_offset(spec.bits)
        if self.column_pairs and self.tile.paired:
            total = total - self.column_pairs.load(column, count) - self.row_pairs[number]
        scale, scaled_sum, *outlier_weights = factors
        bias = scaled_sum * (step * float(offset) + low if offset else low) + bias
        for n, weights in enumerate(outlier_weights) if self.outliers else ():
            bias = weights * self.outliers[row * spec.outliers + n] + bias
        return let(cast(total, "float32") * (scale * step) + bias)
