"""Linear layers in int8 and float32, with scales, bias, activation, gate and residual applied as each tile is done."""

import torch

from graphopt.backends.cpu import functions
from graphopt.backends.cpu.call import Call
from graphopt.backends.cpu.isa import Tile
from graphopt.backends.cpu.product import product_name
from graphopt.backends.cpu.script import (
    Expr,
    Pointer,
    Variable,
    call,
    cast,
    divide,
    divide_up,
    equal,
    least,
    let,
    loop,
    most,
    select,
    share,
    when,
)
from graphopt.backends.steps import Matmul
from graphopt.runtime.weights import PANEL

_MOST_ROWS = 192  # that pass over the weights together
_LINE = 4 * PANEL  # the bytes of one step of one panel


def tiles_used(spec: Matmul, tile: Tile) -> list[Tile]:
    """The full tile and the narrower last one, as far as the width needs them."""
    panels = divide_up(spec.width, PANEL)
    return [Tile(tile.rows, count) for count in (tile.panels * (panels >= tile.panels), panels % tile.panels) if count]


class MatmulKernel:
    def __init__(self, spec: Matmul, tile: Tile, run: Call) -> None:
        self.spec, self.tile, self.run = spec, tile, run
        self.x, self.weights = run.pointer(spec.x.dtype), run.pointer(torch.int32)
        self.columns = run.pointer(torch.float32)
        self.bounds = run.pointer(torch.float32) if spec.quantized else None
        self.residual = run.pointer(spec.residual.dtype) if spec.residual else None
        self.y = run.pointer(spec.dtype)
        self.steps, self.panels = divide_up(spec.depth * spec.x.dtype.itemsize, 4), divide_up(spec.width, PANEL)
        self.turns = divide_up(self.steps, tile.steps)
        self.span = tile.panels * PANEL
        kept_rows = _MOST_ROWS if self.turns > 1 else tile.rows
        kind = torch.int32 if spec.quantized else torch.float32
        self.sums = [run.scratch(kind, kept_rows * self.span) for _ in range(1 + spec.gated)]

    def emit(self) -> None:
        run, whole = self.run, self.spec.width // self.span
        first, last = share(0, divide_up(self.spec.width, self.span), run.part, run.parts)
        groups = let(divide_up(run.stop - run.start, _MOST_ROWS))
        for group in loop(groups):
            start, stop = share(run.start, run.stop, group, groups)
            if whole:
                for block in loop(first, least(last, whole), unroll=False):
                    self._block(start, stop, block, self.span)
            if self.spec.width % self.span:
                with when((first <= whole) & (whole < last)):
                    self._block(start, stop, whole, self.spec.width % self.span)

    def _block(self, start: Expr, stop: Expr, block: Expr, width: int) -> None:
        """Some rows times one block of columns. Tiles are of nearly equal height, so none is nearly empty."""
        tile, panel_bytes = self.tile, self.steps * _LINE
        name = product_name(self.spec.quantized, Tile(tile.rows, divide_up(width, PANEL)))
        tiles = let(divide_up(stop - start, tile.rows))
        height = let(divide(stop - start, tiles))
        taller = let(stop - start - height * tiles)
        # Each tile fetches two pieces of the weights that come next, so that memory is read evenly all the time.
        pieces = let(least(most(divide(2 * tiles, tile.panels), 1), _LINE))
        pace = let(divide_up(_LINE, pieces))
        for turn in loop(self.turns, unroll=False):
            step, end = share(0, self.steps, turn, self.turns)
            here = let(self.weights.address + block * (tile.panels * panel_bytes) + step * _LINE)
            is_last = let(equal(turn, self.turns - 1))
            following = let(here + select(is_last, tile.panels * panel_bytes - step * _LINE, (end - step) * _LINE))
            panel, piece = Variable(0), Variable(0)
            for number in loop(tiles, unroll=False):
                row, rows = (
                    let(start + number * height + least(number, taller)),
                    let(height + cast(number < taller, "int64")),
                )
                ahead = []
                for _ in range(2):
                    ahead.append(
                        let(
                            following
                            + least(panel.value, tile.panels - 1) * panel_bytes
                            + piece.value * (end - step) * pace
                        )
                    )
                    wraps = let(piece.value + 1 >= pieces)
                    panel.value, piece.value = panel.value + cast(wraps, "int64"), select(wraps, 0, piece.value + 1)
                sums = [part + (row - start) * self.span if self.turns > 1 else part for part in self.sums]
                for half, part in enumerate(sums):
                    shift = half * self.panels * panel_bytes
                    x = (
                        (self.x + row * self.spec.x.stride).address + step * 4,
                        self.spec.x.stride * self.spec.x.dtype.itemsize,
                    )
                    call(
                        name,
                        rows,
                        end - step,
                        *x,
                        here + shift,
                        panel_bytes,
                        part.address,
                        self.span * 4,
                        turn,
                        *(address + shift for address in ahead),
                        pace,
                    )
                with when(is_last):
                    for offset in loop(rows, unroll=False):
                        self._finish(
                            row + offset, [part + offset * self.span for part in sums], block * self.span, width
                        )

    def _finish(self, row: Expr, sums: list[Pointer], column: Expr, width: int) -> None:
        spec = self.spec
        total = spec.width * (1 + spec.gated)
        if self.bounds:
            low, high = (let(self.bounds[side if spec.fixed_bounds else 2 * row + side]) for side in (0, 1))
            step = let((high - low) * (1 / 255))
            zero = let(step * 128.0 + low) if self.run.isa.signed_codes else low
        for start in range(0, width, PANEL):
            count, halves = min(PANEL, width - start), []
            for half, part in enumerate(sums):
                at = column + start + half * spec.width
                y, bias = part.load(start, count), self.columns.load(at, count)
                if self.bounds:
                    scale, offset = (self.columns.load(at + total * n, count) for n in (1, 2))
                    halves.append(let(cast(y, "float32") * (scale * step) + (offset * zero + bias)))
                else:
                    halves.append(let(y + bias))
            y = halves[0]
            if spec.activation:
                is_rough = spec.dtype == torch.bfloat16
                y = (
                    functions.rough_activation(spec.activation, y)
                    if is_rough
                    else functions.ACTIVATIONS[spec.activation](y)
                )
            if spec.gated:
                y = y * halves[1]
            if self.residual and spec.residual:
                y = y + self.residual.load(row * spec.residual.stride + column + start, count)
            self.run.store(self.y, row * spec.width + column + start, y)
