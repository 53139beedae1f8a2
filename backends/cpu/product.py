"""The register tile that every matrix product is made of.

The right-hand matrix lies in panels of 16 columns. Each step along the depth is one 32-bit word for each column, which
holds four int8, two bfloat16 or one float32, so one loop serves all three.
"""

from collections.abc import Callable, Sequence

from graphopt.backends.cpu.isa import Dot, Isa, Tile, float_dot
from graphopt.backends.cpu.script import (
    Expr,
    Function,
    Pointer,
    Variable,
    bits,
    equal,
    function,
    let,
    loop,
    prefetch,
    real,
    splat,
    when,
)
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
) -> None:
    """results = rows @ panels, or += if `accumulate`."""
    columns = [(panel, lane) for panel in range(len(panels)) for lane in range(0, PANEL, isa.lanes)]
    zero = bits(real(0.0, isa.lanes), results[0].dtype)
    sums = {(row, column): Variable(zero) for row in range(len(rows)) for column in columns}
    if accumulate is not False:
        with when(accumulate):
            for (row, (panel, lane)), total in sums.items():
                total.value = results[row].load(panel * PANEL + lane, isa.lanes)
    for step in loop(steps, unroll=False):
        each_step(step)
        words = {(panel, lane): let(panels[panel].load(step * PANEL + lane, isa.lanes)) for panel, lane in columns}
        for row, numbers in enumerate(rows):
            word = let(splat(numbers[step], isa.lanes))
            for column in columns:
                sums[row, column].value = dot(sums[row, column].value, word, words[column])
    for (row, (panel, lane)), total in sums.items():
        results[row][panel * PANEL + lane] = total.value


def product_name(quantized: bool, tile: Tile) -> str:
    return f"product_{'int8' if quantized else 'float'}_{tile.rows}x{tile.panels}"


def product_function(isa: Isa, quantized: bool, tile: Tile) -> list[Function]:
    """One tile of up to `tile.rows` rows, as a function that all matmuls share. It prefetches two streams as it goes."""

    def body(rows: Expr, steps: Expr, *args: Expr) -> None:
        left, left_stride, right, right_stride, result, result_stride, accumulate, *ahead, pace = args
        dot, kind = (isa.int8_dot, "int32") if quantized else (float_dot, "float32")
        lefts = [Pointer.at(left + row * left_stride, kind) for row in range(tile.rows)]
        panels = [Pointer.at(right + panel * right_stride, kind) for panel in range(tile.panels)]
        results = [Pointer.at(result + row * result_stride, kind) for row in range(tile.rows)]

        def pull(step: Expr) -> None:
            for address in ahead:
                prefetch(address + step * pace)

        for count in range(tile.rows, 0, -1):
            with when(equal(rows, count)):
                multiply(isa, dot, steps, lefts[:count], panels, results, accumulate > 0, pull)

    return [function(product_name(quantized, tile), 12, body)]
