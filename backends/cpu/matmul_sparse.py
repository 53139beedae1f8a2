"""An integer linear whose input is mostly zeros, as it is after a ReLU. It gives the same integers as the dense kernel.

Each row lists its codes that are not zero, and reads only their rows of the transposed weights, four at a time.
"""

import torch

from graphopt.backends.cpu.call import Call
from graphopt.backends.cpu.epilogue import Epilogue
from graphopt.backends.cpu.script import (
    bits,
    constants,
    intrinsic,
    like,
    prefetch,
    ramp,
    share,
    shuffle,
    vectors,
    widen,
)
from graphopt.backends.script import Expr, Variable, cast, divide_up, integer, lanes, let, loop, select, splat, when
from graphopt.backends.steps import Matmul
from graphopt.runtime.memory import LINE, rounded

_AHEAD = 12  # rows of weights that are fetched before their turn
_LIST = 16  # codes that are sifted at once


class SparseMatmulKernel:
    def __init__(self, spec: Matmul, run: Call) -> None:
        self.spec, self.run, self.x, self.weights = spec, run, run.pointer(torch.uint8), run.pointer(torch.uint8)
        self.epilogue, self.stride, self.vector = Epilogue(spec, run), rounded(spec.width), 4 * run.isa.lanes
        self.span = self.vector * (4 if run.isa.lanes == 16 else 2)  # its sums take half of the registers
        room = spec.depth + _AHEAD + 2 * _LIST
        self.starts, self.codes = run.scratch(torch.int32, room), run.scratch(torch.uint8, room)
        self.sums = run.scratch(torch.int32, self.span)

    def emit(self) -> None:
        spec, run, whole = self.spec, self.run, self.spec.width // self.span
        first, last = share(0, divide_up(spec.width, self.span), run.part, run.parts)
        for row in loop(run.start, run.stop):
            count = self._list(row)
            for block in loop(first, select(last < whole, last, whole)) if whole else ():
                self._block(row, count, let(block * self.span), self.span)
            if spec.width % self.span:
                with when((first <= whole) & (whole < last)):
                    self._block(row, count, whole * self.span, spec.width % self.span)

    def _list(self, row: Expr) -> Expr:
        """Writes the codes, and where their weights start. Zeros follow them."""
        count, x, zero = Variable(0), self.x + row * self.spec.x.stride, cast(integer(0), "int32")
        for start, size in vectors(self.spec.depth, _LIST):
            codes = let(widen(cast(x.load(start, size), "int32") ^ self.run.isa.code_offset(8), _LIST, zero))
            words = (ramp(cast(integer(start), "int32"), _LIST) << 8) | codes  # a channel and its code
            self.starts[count.value] = intrinsic(
                "experimental.vector.compress", f"int32x{_LIST}", words, codes > 0, like(codes, 0)
            )
            count.value += integer(intrinsic("vector.reduce.add", "int32", cast(codes > 0, "int32")))
        self.starts[count.value] = splat(zero, 2 * _LIST)
        for start in loop(divide_up(count.value + _LIST, _LIST)):
            words = let(self.starts.load(start * _LIST, _LIST))
            self.codes[start * _LIST] = words ^ self.run.isa.code_offset(8)
            self.starts[start * _LIST] = (words >> 8) * self.stride
        return let(count.value)

    def _block(self, row: Expr, count: Expr, column: Expr, width: int) -> None:
        isa, weights, parts = self.run.isa, self.weights + column, range(0, width, self.vector)
        zeros = constants([0] * isa.lanes, "int32")
        sums = {part: [Variable(zeros) for _ in range(4)] for part in parts}
        self.epilogue.fetch(row, column, width)
        for group in loop(divide_up(count, 4)):
            rows = [weights + integer(self.starts[4 * group + n]) for n in range(4)]
            for ahead in (weights + integer(self.starts[4 * group + n + _AHEAD]) for n in range(4)):
                for line in range(0, width, LINE):
                    prefetch(ahead.address + line)
            codes = let(splat(bits(self.codes.load(4 * group, 4), "int32"), isa.lanes))
            for part in parts:
                for total, words in zip(sums[part], _interleaved([x.load(part, self.vector) for x in rows])):
                    total.value = isa.int8_dot(total.value, codes, words)
                    if isa.code_offset(8):  # the zeros that were skipped would have made up for the offset
                        total.value -= isa.int8_dot(zeros, like(bits(codes, "int8"), -128), words)
        for part, totals in sums.items():
            order = [at % 16 // 4 * isa.lanes + at // 16 * 4 + at % 4 for at in range(self.vector)]
            self.sums[part] = shuffle([total.value for total in totals], order)
        for start, size in vectors(width, LINE):
            self.epilogue.emit([self.sums + start], row, let(column + start), size)


def _interleaved(rows: list[Expr]) -> list[Expr]:
    """Four rows of bytes as four vectors of words, each word a column. Columns move only within each 16."""

    def zipped(left: Expr, right: Expr, size: int) -> list[Expr]:
        count = lanes(left)
        places = [
            at // 16 * 16 + at % 16 // (2 * size) * size + at % size + at // size % 2 * count for at in range(count)
        ]
        return [let(shuffle([left, right], [place + half for place in places])) for half in (0, 8)]

    first, second, third, fourth = map(let, rows)
    return [words for pair in zip(zipped(first, second, 1), zipped(third, fourth, 1)) for words in zipped(*pair, 2)]
