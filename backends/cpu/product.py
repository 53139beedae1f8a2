"""The register tile that every matrix product is made of.

The right-hand matrix lies in panels of 16 columns. Each step along the depth is one 32-bit word for each column, which
holds four int8, two bfloat16 or one float32, so one loop serves all three.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphopt.backends.chains import LONG, SHORT
from graphopt.backends.cpu.isa import Dot, Isa, add_shorts, float_dot, short_dot, widened
from graphopt.backends.cpu.script import Pointer, bits, call, function, prefetch
from graphopt.backends.pairing import CHUNK
from graphopt.backends.script import Expr, Function, Variable, divide, equal, let, loop, real, splat, when
from graphopt.runtime.weights import PANEL


def multiply(
    isa: Isa,
    dot: Dot,
    steps: Expr,
    rows: Sequence[Pointer],
    panels: Sequence[Pointer],
    results: Sequence[Pointer],
    accumulate: Expr = False,
    each_step: Callable[[Expr], None] = lambda step: None,
    paired: bool = False,
    long_chains: Expr = None,
) -> None:
    """results = rows @ panels, or += if `accumulate`. With `long_chains`, which is 0 or 1, it adds in chains."""
    columns = [(panel, lane) for panel in range(len(panels)) for lane in range(0, PANEL, isa.lanes)]
    zero = bits(real(0.0, isa.lanes), results[0].dtype)
    sums = {(row, column): Variable(zero) for row in range(len(rows)) for column in columns}
    if accumulate is not False:
        with when(accumulate):
            for (row, (panel, lane)), total in sums.items():
                total.value = results[row].load(panel * PANEL + lane, isa.lanes)

    def words_at(step: Expr) -> dict[tuple[int, int], Expr]:
        each_step(step)
        return {(panel, lane): let(panels[panel].load(step * PANEL + lane, isa.lanes)) for panel, lane in columns}

    def advance(steps: list[Expr]) -> None:
        """One step, or three of which the first two are paired."""
        words = [*map(words_at, steps)]
        for row, numbers in enumerate(rows):
            x = [let(splat(numbers[step], isa.lanes)) for step in steps]
            for column in columns:
                total, w = sums[row, column], [own[column] for own in words]
                if len(steps) == 3:
                    total.value = dot(total.value, *(bits(x[n], "int8") + bits(w[1 - n], "int8") for n in (0, 1)))
                total.value = dot(total.value, x[-1], w[-1])

    def advance_in_16_bits(steps: list[Expr]) -> None:
        shorts: dict[tuple[int, tuple[int, int]], Expr] = {}
        for step in steps:
            words = words_at(step)
            for row, numbers in enumerate(rows):
                x = let(splat(numbers[step], isa.lanes))
                for column, w in words.items():
                    product, before = short_dot(x, w), shorts.get((row, column))
                    shorts[row, column] = let(product if before is None else add_shorts(before, product))
        for place, total in sums.items():
            total.value += widened(shorts[place])

    runs = [(3, divide(steps, CHUNK) * CHUNK)] if paired else []  # steps at once, and how far they may go
    if long_chains is not None:
        runs = [(LONG, steps * long_chains), (SHORT, steps)]
    done: Expr = 0
    for length, end in [*runs, (1, steps)]:
        count = let(divide(end - done, length))
        for number in loop(count):
            taken = [done + length * number + n for n in range(length)]
            advance(taken) if long_chains is None else advance_in_16_bits(taken)
        done = let(done + length * count)
    for (row, (panel, lane)), total in sums.items():
        results[row][panel * PANEL + lane] = total.value


class Strided(NamedTuple):
    address: Expr
    stride: Expr  # in bytes

    def pointers(self, count: int, dtype: str) -> list[Pointer]:
        return [Pointer.at(self.address + number * self.stride, dtype) for number in range(count)]


class Ahead(NamedTuple):
    """What to fetch while a tile is multiplied: at each step, one place for each panel."""

    address: Expr
    spacing: Expr  # between those places, in bytes
    pace: Expr  # by which they move at each step


@dataclass(frozen=True)
class Product:
    """A tile of up to `rows` rows, as a function that all of a model's matmuls share."""

    bits: int  # 32 for float
    rows: int
    panels: int
    paired: bool

    @property
    def name(self) -> str:
        return f"product_{self.bits}_bits_{self.rows}x{self.panels}" + "_paired" * self.paired

    def call(
        self,
        rows: Expr,
        steps: Expr,
        left: Strided,
        right: Strided,
        result: Strided,
        add: Expr,
        ahead: Ahead,
        is_long: Expr,
    ) -> None:
        call(self.name, rows, steps, add, is_long, *left, *right, *result, *ahead)

    def functions(self, isa: Isa) -> list[Function]:
        dot = float_dot if self.bits == 32 else isa.int8_dot

        def body(rows: Expr, steps: Expr, add: Expr, is_long: Expr, *args: Expr) -> None:
            counts, dtype = (self.rows, self.panels, self.rows), "float32" if self.bits == 32 else "int32"
            left, right, result = (Strided(*args[2 * n : 2 * n + 2]).pointers(counts[n], dtype) for n in range(3))
            ahead, chains = Ahead(*args[6:]), is_long if self.bits == 7 and isa.has_chains else None

            def pull(step: Expr) -> None:
                for panel in range(self.panels):
                    prefetch(ahead.address + step * ahead.pace + panel * ahead.spacing)

            for count in range(self.rows, 0, -1):
                with when(equal(rows, count)):
                    multiply(isa, dot, steps, left[:count], right, result, add > 0, pull, self.paired, chains)

        return [function(self.name, 13, body, isa.imports)]
