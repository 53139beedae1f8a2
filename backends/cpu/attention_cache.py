"""Attention of one query a row over a cache. It waits for memory, so it multiplies in float32 whatever the cache holds.

A key's 8-bit codes stand for low + step * code, so a score is step * (query . codes) + low * sum(query).
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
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
    when,
)
from graphopt.backends.steps import CachedAttention
from graphopt.ir.ops import MASKED
from graphopt.runtime.memory import LINE
from graphopt.runtime.weights import PANEL

_MOST_HEADS = 4  # that share the reading of a key. Those with keys of their own go in pairs, which share its finding
_KEYS = 64  # in a block


class _Entries(NamedTuple):
    """Keys or values: their numbers and, for codes, their bounds."""

    data: Pointer
    bounds: Pointer | None
    size: int


class CachedAttentionKernel:
    def __init__(self, spec: CachedAttention, run: Call) -> None:
        self.spec, self.run, self.query = spec, run, run.pointer(spec.query.dtype)
        self.past, self.own = ([self._take(size) for size in spec.depths * count] for count in (1, spec.has_own))
        self.entries, self.counts = run.pointer(torch.int32), run.pointer(torch.int64)
        self.bias = run.pointer(torch.float32) if spec.has_bias else None
        self.output, self.width = run.pointer(torch.float32), run.size()
        self.group = group = spec.heads // spec.key_heads
        counts = (count for count in range(1, _MOST_HEADS + 1) if spec.heads % count == 0)
        self.together = max(count for count in counts if group % count == 0 or (count, group) == (2, 1))
        self.spread = divide_up(self.together, group)  # the key heads of those
        self.partials, self.weights, self.ranges = (
            run.scratch(torch.float32, count * _KEYS)
            for count in (self.together * PANEL, self.together, 4 * self.spread)
        )

    def _take(self, size: int) -> _Entries:
        if self.spec.quantized:
            return _Entries(self.run.pointer(torch.uint8), self.run.pointer(torch.float32), size)
        return _Entries(self.run.pointer(torch.float32), None, size)

    def emit(self) -> None:
        run, units = self.run, self.spec.heads // self.together

        def placed(unit: Expr) -> tuple[Expr, Expr]:
            return (row := let(divide(unit, units))), let((unit - row * units) * self.together)

        start, end = share(run.start * units, run.stop * units, run.part, run.parts)
        for unit in loop(start, end):
            (self.row, self.head), (self.next_row, next_head) = map(placed, (unit, least(unit + 1, end - 1)))
            self.key_head, self.next_key_head = (let(divide(x, self.group)) for x in (self.head, next_head))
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
        end = let(count + int(spec.has_own))
        for block in loop(divide_up(end - start, _KEYS)):
            self.column = let(start + block * _KEYS)
            self.cached, self.count = (let(least(last - self.column, _KEYS)) for last in (count, end))
            self._block()
        for n in heads:
            total, offset = (fold(operator.add, x[n].value) for x in (self.totals, self.offsets))
            scale = let(select(equal(total, 0.0), real(0.0), 1.0 / total))
            result = self.output + (self.row * spec.heads + self.head + n) * value_depth
            for (at, lanes), part in zip(runs(value_depth, PANEL), self.sums[n]):
                result[at] = shuffle([(part.value + offset) * scale], range(lanes))

    def _keys(self) -> Iterator[tuple[Expr, Expr, list[_Entries]]]:
        """Each of the block's: its number, the place of this head's part, and the keys and values that hold it."""
        table, heads = self.entries + (self.row * self.width + self.column), self.spec.key_heads
        for number in loop(self.cached):
            yield number, let(integer(table[number]) * heads + self.key_head), self.past
        if self.own:
            with when(self.cached < self.count):
                yield self.cached, let(self.row * heads + self.key_head), self.own

    def _block(self) -> None:
        for number, place, sources in self._keys():
            self._fetch(self.past[0], number)
            for n, key in self._by_head(sources[0], place):
                terms = map(operator.mul, self.queries[n], key)
                self.partials[(n * _KEYS + number) * PANEL] = functools.reduce(operator.add, terms)
            for (side, entries), head in itertools.product(enumerate(sources), range(self.spread)):
                if entries.bounds:
                    self.ranges[2 * ((2 * head + side) * _KEYS + number)] = entries.bounds.load(2 * (place + head), 2)
        self._weigh()
        for number, place, sources in self._keys():
            self._fetch(self.past[1], number)
            for n, value in self._by_head(sources[1], place):
                weight = let(splat(self.weights[n * _KEYS + number], PANEL))
                for total, part in zip(self.sums[n], value):
                    total.value = weight * part + total.value

    def _by_head(self, entries: _Entries, place: Expr) -> Iterator[tuple[int, list[Expr]]]:
        for n in range(self.together):
            if n % self.group == 0:
                vectors = self._vectors(entries, place + n // self.group)
            yield n, vectors

    def _fetch(self, entries: _Entries, number: Expr) -> None:
        """What the next heads, or the next row's first, will read at this place."""
        (data, bounds, size), entry = entries, self.entries[self.next_row * self.width + self.column + number]
        place = let(integer(entry) * self.spec.key_heads + self.next_key_head)
        for line in range(0, self.spread * size * (1 if bounds else 4), LINE):
            prefetch((data + place * size).address + line)
        if bounds:
            prefetch((bounds + 2 * place).address)

    def _vectors(self, entries: _Entries, place: Expr) -> list[Expr]:
        own = entries.data + place * entries.size
        parts = (own.load(at, lanes) for at, lanes in runs(entries.size, PANEL))
        if entries.bounds:
            parts = (
                cast(cast(bits(x, "int8") if self.run.isa.code_offset(8) else x, "int32"), "float32") for x in parts
            )
        return [let(widen(x, PANEL, real(0.0))) for x in parts]

    def _groups(self) -> Iterator[tuple[Expr, Expr]]:
        """The first of each 16 keys of the block, and which of them there are."""
        for group in loop(divide_up(self.count, PANEL)):
            yield let(group * PANEL), let(ramp(cast(group * PANEL, "int32"), PANEL)) < cast(self.count, "int32")

    def _line(self, n: int, side: int, first: Expr, is_real: Expr) -> tuple[Expr, Expr]:
        """What the stored code 0 stands for, and the step, for 16 of a head's keys or values."""
        pairs = let(self.ranges.load(2 * ((2 * (n // self.group) + side) * _KEYS + first), 2 * PANEL))
        low, high = (let(select(is_real, shuffle([pairs], range(at, 2 * PANEL, 2)), real(0.0))) for at in (0, 1))
        step = let((high - low) * (1 / 255))
        return step * float(self.run.isa.code_offset(8)) + low, step

    def _scores(self, n: int, first: Expr, is_real: Expr) -> Expr:
        scores = _row_sums([self.partials.load((n * _KEYS + first + key) * PANEL, PANEL) for key in range(PANEL)])
        if self.spec.quantized:
            zero, step = self._line(n, 0, first, is_real)
            scores = scores * step + zero * self.query_sums[n]
        if self.bias:  # it has a vector's room to spare at its end, as all planned memory has
            row = (self.head + n) * self.run.stop + self.row
            scores = scores + self.bias.load(row * self.width + self.column + first, PANEL)
        return let(select(is_real, scores, real(-math.inf)))

    def _weigh(self) -> None:
        """Turns products into weights, and moves what each head has gathered so far to its new highest score."""
        heads, weights = range(self.together), self.weights
        highest = [Variable(splat(top.value, PANEL)) for top in self.tops]
        for first, is_real in self._groups():
            for n in heads:
                weights[n * _KEYS + first] = scores = self._scores(n, first, is_real)
                highest[n].value = most(highest[n].value, scores)
        for n, top in enumerate(self.tops):
            old, top.value = let(top.value), fold(most, highest[n].value)
            decay = let(functions.exp(splat(old - top.value, PANEL)))
            for total in (*self.sums[n], self.offsets[n], self.totals[n]):
                total.value *= decay
        for first, is_real in self._groups():
            for n in heads:
                weight = let(functions.exp(weights.load(n * _KEYS + first, PANEL) - self.tops[n].value))
                self.totals[n].value += weight
                if self.spec.quantized:
                    zero, step = self._line(n, 1, first, is_real)
                    self.offsets[n].value += weight * zero
                    weight = weight * step
                weights[n * _KEYS + first] = weight


def _row_sums(rows: list[Expr]) -> Expr:
    """Of 16 vectors of 16 lanes, as one vector."""
    rows = [let(row) for row in rows]
    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2])
        rows = [let(shuffle(x, range(0, 2 * PANEL, 2)) + shuffle(x, range(1, 2 * PANEL, 2))) for x in pairs]
    return rows[0]
