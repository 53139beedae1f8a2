"""Linear layers in int8 and float32: the order in which tiles are multiplied and weights are fetched."""

import operator

import torch

from graphopt.backends.cpu.call import Call
from graphopt.backends.cpu.epilogue import Epilogue
from graphopt.backends.cpu.isa import Tile
from graphopt.backends.cpu.product import Ahead, Product, Strided
from graphopt.backends.cpu.script import constants, fold, intrinsic, like, share, vectors
from graphopt.backends.pairing import CHUNK, SHIFT
from graphopt.backends.script import (
    Expr,
    Variable,
    divide,
    divide_up,
    equal,
    integer,
    least,
    let,
    loop,
    most,
    select,
    when,
)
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


class MatmulKernel:
    def __init__(self, spec: Matmul, tile: Tile, run: Call) -> None:
        self.spec, self.tile, self.run = spec, tile, run
        self.x, self.weights = run.pointer(spec.x.dtype), run.pointer(torch.int32)
        self.epilogue = Epilogue(spec, run)
        self.steps, self.panels = divide_up(spec.depth * spec.x.dtype.itemsize, 4), divide_up(spec.width, PANEL)
        self.turns, self.span, self.panel_bytes = (
            divide_up(self.steps, tile.steps),
            tile.panels * PANEL,
            self.steps * _LINE,
        )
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
        """Threads share rows and not experts, so the work is even however the loads differ."""
        spec, run, starts, stack = self.spec, self.run, self.epilogue.starts, self.weights
        if not starts:
            self._multiply(run.start, run.stop)
            return
        for expert in loop(spec.experts):
            start, stop = (
                let(most(integer(starts[expert]), run.start)),
                let(least(integer(starts[expert + 1]), run.stop)),
            )
            with when(start < stop):
                self.weights = stack + expert * ((1 + spec.gated) * self.panels * self.panel_bytes // 4)
                self.epilogue.first_column = let(expert * ((1 + spec.gated) * spec.width))
                self._multiply(start, stop)

    def _multiply(self, first_row: Expr, end_row: Expr) -> None:
        run, whole = self.run, self.spec.width // self.span
        first, last = share(0, divide_up(self.spec.width, self.span), run.part, run.parts)
        groups = let(divide_up(end_row - first_row, _MOST_ROWS))
        for group in loop(groups):
            start, stop = share(first_row, end_row, group, groups)
            x = self._paired_rows(start, stop) if self.tile.paired else self._rows(start)
            if whole:
                for block in loop(first, least(last, whole)):
                    self._block(x, start, stop - start, block, self.span)
            if self.spec.width % self.span:
                with when((first <= whole) & (whole < last)):
                    self._block(x, start, stop - start, whole, self.spec.width % self.span)

    def _rows(self, start: Expr) -> Strided:
        return Strided((self.x + start * self.spec.x.stride).address, self.spec.x.stride * self.spec.x.dtype.itemsize)

    def _paired_rows(self, start: Expr, stop: Expr) -> Strided:
        """Copies the rows with the shifts that pairing needs, and sums what it adds to each."""
        lanes, chunks = self.run.isa.lanes, self.steps // CHUNK
        for row in loop(stop - start):
            source, copy = self.x + (start + row) * self.spec.x.stride, self.shifted + row * self.shifted_stride
            totals = [Variable(constants([0] * lanes, "int32")) for _ in range(0, CHUNK, lanes)]
            for chunk in loop(chunks):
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

    def _takes_long_chains(self, column: Expr, width: int) -> Expr:
        if not (self.run.isa.has_chains and (table := self.epilogue.long_chains)):
            return 0
        flags = table.load(self.epilogue.first_column + column, width)
        return let(intrinsic("vector.reduce.umin", "uint8", flags) if width > 1 else flags)

    def _block(self, x: Strided, start: Expr, count: Expr, block: Expr, width: int) -> None:
        """Some rows times one block of columns. Tiles are of nearly equal height, so none is nearly empty."""
        product, block_bytes = _product(self.spec, self.tile, width), self.tile.panels * self.panel_bytes
        weights = let(self.weights.address + block * block_bytes)
        tiles = let(divide_up(count, self.tile.rows))
        height = let(divide(count, tiles))
        taller = let(count - height * tiles)
        # The tiles share the fetching of the next weights. Memory gives one stream far faster than several.
        each = let(divide_up(_LINE, tiles))
        spacing, pace = (each, let(each * self.tile.panels)) if self.turns == 1 else (self.panel_bytes, each)
        self.epilogue.fetch_columns((block + 1) * self.span, self.span)
        is_long = [
            self._takes_long_chains(block * self.span + n * self.spec.width, width) for n in range(len(self.sums))
        ]
        for turn in loop(self.turns):
            chunks = share(0, divide_up(self.steps, CHUNK), turn, self.turns)
            step, end = (let(least(chunk * CHUNK, self.steps)) for chunk in chunks)
            is_last = let(equal(turn, self.turns - 1))
            following = let(weights + select(is_last, block_bytes, end * _LINE))
            for number in loop(tiles):
                first, rows = let(number * height + least(number, taller)), let(height + integer(number < taller))
                left = x._replace(address=x.address + first * x.stride + 4 * step)
                sums = [part + first * self.span if self.turns > 1 else part for part in self.sums]
                for row in loop(rows):
                    self.epilogue.fetch(start + first + row, block * self.span, width)
                for half, part in enumerate(sums):
                    shift = half * self.panels * self.panel_bytes
                    right = Strided(weights + step * _LINE + shift, self.panel_bytes)
                    result = Strided(part.address, 4 * self.span)
                    ahead = Ahead(following + shift + number * (end - step) * pace, spacing, pace)
                    product.call(rows, end - step, left, right, result, turn, ahead, is_long[half])
                with when(is_last):
                    for row in loop(rows):
                        pairs = self.row_pairs[first + row] if self.tile.paired else None
                        own = [part + row * self.span for part in sums]
                        self.epilogue.emit(own, let(start + first + row), block * self.span, width, pairs)
