"""The register tile that every matrix product is made of.

The right-hand matrix lies in panels of 16 columns. Each step along the depth is one 32-bit word for each column, which
holds four int8, two bfloat16 or one float32, so one loop serves all three.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphopt.backends.cpu.isa import Dot, Isa, float_dot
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
) -> None:
    """results = rows @ panels, or += if `accumulate`."""
    columns = [(panel, lane) for panel in range(len(panels)) for lane in range(0, PANEL, isa.lanes)]
    zero = bits(real(0.0, isa.lanes), results[0].dtype)
    sums = {(row, column): Variable(zero) for row in range(len(rows)) for column in columns}
    if accumulate is not False:
        with when(accumulate):
            for (row, (panel, lane)), total in sums.items():
                total.value = results[row].load(panel * PANEL + lane, isa.lanes)

    def advance(steps: list[Expr]) -> None:
        """One step, or three of which the first two are paired."""
        for step in steps:
            each_step(step)
        words = {at: [let(panels[at[0]].load(step * PANEL + at[1], isa.lanes)) for step in steps] for at in columns}
        for row, numbers in enumerate(rows):
            x = [let(splat(numbers[step], isa.lanes)) for step in steps]
            for column, w in words.items():
                total = sums[row, column]
                if len(steps) == 3:
                    total.value = dot(total.value, *(bits(x[n], "int8") + bits(w[1 - n], "int8") for n in (0, 1)))
                total.value = dot(total.value, x[-1], w[-1])

    triples = let(divide(steps, CHUNK) * (CHUNK // 3)) if paired else 0
    for triple in loop(triples) if paired else ():
        advance([3 * triple + n for n in range(3)])
    for step in loop(3 * triples, steps):
        advance([step])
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
        self, rows: Expr, steps: Expr, left: Strided, right: Strided, result: Strided, add: Expr, ahead: Ahead
    ) -> None:
        call(self.name, rows, steps, add, *left, *right, *result, *ahead)

    def functions(self, isa: Isa) -> list[Function]:
        dot = {32: float_dot, 8: isa.int8_dot, 7: isa.int7_dot or isa.int8_dot}[self.bits]

        def body(rows: Expr, steps: Expr, add: Expr, *args: Expr) -> None:
            counts, dtype = (self.rows, self.panels, self.rows), "float32" if self.bits == 32 else "int32"
            left, right, result = (Strided(*args[2 * n : 2 * n + 2]).pointers(counts[n], dtype) for n in range(3))
            ahead = Ahead(*args[6:])

            def pull(step: Expr) -> None:
                for panel in range(self.panels):
                    prefetch(ahead.address + step * ahead.pace + panel * ahead.spacing)

            for count in range(self.rows, 0, -1):
                with when(equal(rows, count)):
                    multiply(isa, dot, steps, left[:count], right, result, add > 0, pull, self.paired)

        return [function(self.name, 12, body)]
