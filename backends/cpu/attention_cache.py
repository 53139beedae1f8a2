"""Attention of one query a row over a cache. It waits for memory, so it multiplies in float32 whatever the cache holds.

A key's 8-bit codes stand for low + step * code, so a score is step * (query . codes) + low * sum(query).
"""

import functools
import math
import operator
from typing import NamedTuple

import torch

from graphopt.backends.cpu import functions
from graphopt.backends.cpu.attention import runs
from graphopt.backends.cpu.call import Call, load
from graphopt.backends.cpu.script import Pointer, bits, fold, prefetch, ramp, share, shuffle, widen
from graphopt.backends.script import (
    Expr,
    Variable,
    cast,
    divide,
    divide_up,
    equal,
    integer,
    least,
    let,
    loop,
    most,
    real,
    select,
    splat,
)
from graphopt.backends.steps import CachedAttention
from graphopt.ir.ops import MASKED
from graphopt.runtime.memory import LINE
from graphopt.runtime.weights import PANEL

_MOST_HEADS = 4  # that share the reading of a key


class _Entries(NamedTuple):
    """Keys or values: their numbers and, for codes, their bounds."""

    data: Pointer
    bounds: Pointer | None
    size: int

    def either(self, is_other: Expr, other: "_Entries") -> "_Entries":
        def chosen(mine: Pointer, theirs: Pointer) -> Pointer:
            return Pointer.at(let(select(is_other, theirs.address, mine.address)), mine.dtype)

        bounds = self.bounds and other.bounds and chosen(self.bounds, other.bounds)
        return _Entries(chosen(self.data, other.data), bounds, self.size)


class CachedAttentionKernel:
    def __init__(self, spec: CachedAttention, run: Call) -> None:
        self.spec, self.run, self.query = spec, run, run.pointer(spec.query.dtype)
        self.past, self.own = ([self._take(size) for size in spec.depths * count] for count in (1, spec.has_own))
        self.entries, self.counts = run.pointer(torch.int32), run.pointer(torch.int64)
        self.bias = run.pointer(torch.float32) if spec.has_bias else None
        self.output, self.width = run.pointer(torch.float32), run.size()
        group = spec.heads // spec.key_heads
        self.together = max(count for count in range(1, _MOST_HEADS + 1) if group % count == 0)
        self.partials = run.scratch(torch.float32, self.together * PANEL * PANEL)
        self.weights, self.ranges = (
            run.scratch(torch.float32, self.together * PANEL),
            run.scratch(torch.float32, 4 * PANEL),
        )

    def _take(self, size: int) -> _Entries:
        if self.spec.quantized:
            return _Entries(self.run.pointer(torch.uint8), self.run.pointer(torch.float32), size)
        return _Entries(self.run.pointer(torch.float32), None, size)

    def emit(self) -> None:
        spec, run, units = self.spec, self.run, self.spec.heads // self.together
        for unit in loop(*share(run.start * units, run.stop * units, run.part, run.parts)):
            self.row = let(divide(unit, units))
            self.head = let((unit - self.row * units) * self.together)
            self.key_head = let(divide(self.head, spec.heads // spec.key_heads))
            self._attend()

    def _attend(self) -> None:
        spec, (depth, value_depth), heads = self.spec, self.spec.depths, range(self.together)
        first = self.query + (self.row * spec.query.stride + self.head * depth)
        self.queries = [
            [
                let(widen(load(first, n * depth + at, lanes), PANEL, real(0.0)) * spec.scale)
                for at, lanes in runs(depth, PANEL)
            ]
            for n in heads
        ]
        self.query_sums = [fold(operator.add, functools.reduce(operator.add, query)) for query in self.queries]
        self.sums = [[Variable(real(0.0, PANEL)) for _ in runs(value_depth, PANEL)] for _ in heads]
        self.totals, self.offsets = ([Variable(real(0.0, PANEL)) for _ in heads] for _ in range(2))
        self.tops = [Variable(real(-MASKED * MASKED)) for _ in heads]
        count = let(self.counts[self.row])
        start = 0 if spec.left is None else let(most(count - spec.left, 0))
        blocks = let(divide_up(count - start, PANEL))
        for block in loop(blocks + int(spec.has_own)):  # a row's own key is a last block, of one
            is_own = let(equal(block, blocks))
            column = let(select(is_own, count, start + block * PANEL))
            sources = [past.either(is_own, own) for past, own in zip(self.past, self.own)] or self.past
            self._block(*sources, column, let(select(is_own, 1, least(count - column, PANEL))), is_own)
        for n in heads:
            total, offset = (fold(operator.add, x[n].value) for x in (self.totals, self.offsets))
            scale = let(select(equal(total, 0.0), real(0.0), 1.0 / total))
            result = self.output + (self.row * spec.heads + self.head + n) * value_depth
            for (at, lanes), part in zip(runs(value_depth, PANEL), self.sums[n]):
                result[at] = shuffle([(part.value + offset) * scale], range(lanes))

    def _block(self, keys: _Entries, values: _Entries, column: Expr, count: Expr, is_own: Expr) -> None:
        def place(number: Expr) -> Expr:
            entry = select(is_own, self.row, integer(self.entries[self.row * self.width + column + number]))
            return let(entry * self.spec.key_heads + self.key_head)

        self.weights[0] = real(0.0, self.together * PANEL)
        for number in loop(count):
            key = self._vectors(keys, at := place(number))
            for n, query in enumerate(self.queries):
                self.partials[(n * PANEL + number) * PANEL] = functools.reduce(
                    operator.add, map(operator.mul, query, key)
                )
                if self.bias:  # it waits here for the scores
                    row = (self.head + n) * self.run.stop + self.row
                    self.weights[n * PANEL + number] = self.bias[row * self.width + column + number]
            self._note_ranges(keys, values, at, number)
        is_real = let(ramp(cast(integer(0), "int32"), PANEL)) < cast(count, "int32")
        for n in range(self.together):
            self._weigh(n, is_real)
        for number in loop(count):
            value = self._vectors(values, place(number))
            for n, sums in enumerate(self.sums):
                weight = let(splat(self.weights[n * PANEL + number], PANEL))
                for total, part in zip(sums, value):
                    total.value = weight * part + total.value

    def _vectors(self, entries: _Entries, place: Expr) -> list[Expr]:
        """Of one head. The next head's are fetched meanwhile."""
        own = entries.data + place * entries.size
        for line in range(0, entries.size * (1 if entries.bounds else 4), LINE):
            prefetch((own + entries.size).address + line)
        parts = (own.load(at, lanes) for at, lanes in runs(entries.size, PANEL))
        if entries.bounds:
            parts = (
                cast(cast(bits(x, "int8") if self.run.isa.code_offset(8) else x, "int32"), "float32") for x in parts
            )
        return [let(widen(x, PANEL, real(0.0))) for x in parts]

    def _note_ranges(self, keys: _Entries, values: _Entries, place: Expr, number: Expr) -> None:
        for side, entries in enumerate((keys, values)):
            if entries.bounds:
                self.ranges[side * 2 * PANEL + 2 * number] = entries.bounds.load(2 * place, 2)

    def _line(self, side: int, is_real: Expr) -> tuple[Expr, Expr]:
        """What the stored code 0 stands for, and the step, for each key or each value of the block."""
        pairs = let(self.ranges.load(side * 2 * PANEL, 2 * PANEL))
        low, high = (let(select(is_real, shuffle([pairs], range(n, 2 * PANEL, 2)), real(0.0))) for n in (0, 1))
        step = let((high - low) * (1 / 255))
        return step * float(self.run.isa.code_offset(8)) + low, step

    def _weigh(self, n: int, is_real: Expr) -> None:
        """Turns a head's products into weights, and moves what it has gathered so far to its new highest score."""
        scores = _row_sums([self.partials.load((n * PANEL + key) * PANEL, PANEL) for key in range(PANEL)])
        if self.spec.quantized:
            zero, step = self._line(0, is_real)
            scores = scores * step + zero * self.query_sums[n]
        scores = scores + self.weights.load(n * PANEL, PANEL) if self.bias else scores
        scores, old = let(select(is_real, scores, real(-math.inf))), let(self.tops[n].value)
        self.tops[n].value = top = let(most(old, fold(most, scores)))
        weights, decay = let(functions.exp(scores - top)), let(functions.exp(splat(old - top, PANEL)))
        for total in (*self.sums[n], self.offsets[n], self.totals[n]):
            total.value *= decay
        self.totals[n].value += weights
        if self.spec.quantized:
            zero, step = self._line(1, is_real)
            self.offsets[n].value += weights * zero
            weights = weights * step
        self.weights[n * PANEL] = weights


def _row_sums(rows: list[Expr]) -> Expr:
    """Of 16 vectors of 16 lanes, as one vector."""
    rows = [let(row) for row in rows]
    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2])
        rows = [let(shuffle(x, range(0, 2 * PANEL, 2)) + shuffle(x, range(1, 2 * PANEL, 2))) for x in pairs]
    return rows[0]
