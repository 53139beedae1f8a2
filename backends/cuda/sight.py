"""Which keys the queries of a tile see: padding, bands, a pattern of blocks, and the bias."""

import functools
import math
from collections.abc import Callable, Iterator

import torch

from graphopt.backends.cuda.launch import Launch
from graphopt.backends.cuda.products import Sums
from graphopt.backends.cuda.script import WARP, Memory, across_lanes, fma, small, split, strided
from graphopt.backends.cuda.specs import AttentionTile, CudaAttention
from graphopt.backends.script import (
    Expr,
    Variable,
    divide_up,
    least,
    let,
    most,
    real,
    repeat_while,
    select,
    when,
)
from graphopt.backends.walk import Walk
from graphopt.ir.blocks import Pattern

_ROWS_OF_A_WARP = (4, 8, 16)  # lanes this far apart hold different rows


class Sight:
    """Takes attention's tables. Each query sees one run of its row's keys; blocks outside all runs are skipped."""

    def __init__(self, spec: CudaAttention, tile: AttentionTile, launch: Launch) -> None:
        self.spec, self.tile, self.launch = spec, tile, launch
        self.query_spans, self.query_places, self.key_spans, self.key_places = (
            launch.memory(torch.int32) for _ in range(4)
        )
        self.bias = launch.memory(torch.float32) if spec.has_bias else None
        self.pattern = Pattern(*spec.pattern) if spec.pattern else None
        self.preference = launch.memory(torch.float32) if self.pattern and any(self.pattern.extras) else None
        self.is_banded = spec.left is not None or spec.right is not None

    def take_sizes(self, longest: Expr) -> None:
        """Those that follow the most queries in a row."""
        self._longest = longest
        sizes = [self.launch.size() for _ in range(4 * self.spec.has_bias + bool(self.preference))]
        self._sizes = [self.launch.sizes[size] for size in sizes]

    def open_row(self, row: Expr, skipped: Expr) -> tuple[Expr, Expr]:
        """The first token of the tile that starts after `skipped` queries, and how many queries are left."""
        self._row, self._skipped = row, skipped
        self.first_key, self.key_count = (let(self.key_spans[3 * row + n]) for n in (0, 1))
        return let(self.query_spans[3 * row] + skipped), let(self.query_spans[3 * row + 2] - skipped)

    def look(self, tokens: list[Expr], head: Expr) -> tuple[Expr, Callable[[Expr], Expr]]:
        """From this lane's queries. Gives how many blocks of keys to visit, and the first key of each, in turn."""
        spec, keys = self.spec, self.tile.keys
        positions = [let(self.query_places[2 * token + 1]) for token in tokens if self.is_banded or self.bias]
        if self.bias:
            start = self.bias + (self._sizes[0] * self._row + self._sizes[1] * head)
            self._bias_rows: list[Memory] = [start.row(position, self._sizes[2]) for position in positions]
        self._firsts = [] if spec.left is None else [self._keys_before(at - min(spec.left, 2**30)) for at in positions]
        self._ends = [self.key_count] * len(tokens)
        if spec.right is not None:
            self._ends = [self._keys_before(at + (min(spec.right, 2**30) + 1)) for at in positions]
        first, end = self._some = self._all = small(0), self.key_count
        if self.is_banded:
            firsts, ends = self._firsts or [first], self._ends
            self._some, self._all = (
                (_over_warp(low, firsts), _over_warp(high, ends)) for low, high in ((least, most), (most, least))
            )
            first, end = self.launch.across_block((least, self._some[0]), (most, self._some[1]))
        if self.pattern:
            return self._walked(self.pattern, head)
        start = split(first, keys)[0]
        return let(divide_up(end, keys) - start), lambda number: let((start + number) * keys)

    def _walked(self, pattern: Pattern, head: Expr) -> tuple[Expr, Callable[[Expr], Expr]]:
        """Each warp finds the same extras, its lanes sharing the search."""
        parts, block = divide_up(pattern.block, self.tile.keys), Variable(small(0))
        self._walk = walk = Walk(
            pattern, self.spec.right == 0, split(self._skipped, pattern.block)[0], self.key_count, head
        )
        if own := self.preference:
            side = let(divide_up(self._longest, pattern.block))
            own = (own + self._sizes[-1] * self._row).row(head * small(side) + walk.own, side)

        def own_share(start: Expr, stop: Expr) -> Iterator[Expr]:
            return strided(let(start + self.launch.lane), stop, WARP)

        def first_key(number: Expr) -> Expr:
            entry, part = split(number, parts)
            with when(part < 1):
                block.value = walk.step(entry, own.__getitem__ if own else None, own_share, across_lanes)
            return let(block.value * pattern.block + part * self.tile.keys)

        return let(walk.count * parts), first_key

    def _key_position(self, key: Expr) -> Expr:
        return self.key_places[2 * (self.first_key + key) + 1]

    def _keys_before(self, position: Expr) -> Expr:
        """By bisection. The first probe settles it unless the mask has holes."""
        low, high = Variable(small(0)), Variable(small(0))
        with when(self.key_count > 0):
            high.value = least(position - self._key_position(0), self.key_count)
        probe = Variable(high.value - 1)
        with repeat_while(low.value < high.value):
            is_before = let(self._key_position(probe.value) < position)
            low.value, high.value = (
                select(is_before, probe.value + 1, low.value),
                select(is_before, high.value, probe.value),
            )
            probe.value = (low.value + high.value) >> 1
        return low.value

    def warp_sees(self, base: Expr) -> Expr:
        return (base < self._some[1]) & (base + self.tile.keys > self._some[0])

    def add_bias(self, scores: Sums, base: Expr) -> None:
        """Scales the scores too."""
        first = let(base + 2 * (self.launch.lane & 3))
        for column in range(2 * scores.across):
            key = least(first + _key_of(column), self.key_count - 1)
            offset = let(self._key_position(key) * small(self._sizes[3]))
            for row, bias in enumerate(self._bias_rows):
                place = scores.place(row, column)
                scores[place] = fma(scores[place], float(self.spec.scale), bias[offset])

    def repeat_first(self, scores: Sums, base: Expr, unit: float) -> None:
        """`unit` is what a score is yet to be multiplied by."""
        if self.pattern and self.pattern.first_weight != 1:
            with when((base < self.pattern.block) & ~self._walk.is_global):
                for place in range(scores.count):
                    scores[place] += math.log(self.pattern.first_weight) / unit

    def mask(self, scores: Sums, base: Expr) -> None:
        ends, whole = self._ends, self._all[1]
        if (block := self.spec.block) and block % self.tile.keys:  # the tile may reach into the next block
            stop = let((split(base, block)[0] + 1) * block)
            ends, whole = [least(end, stop) for end in ends], least(whole, stop)
        with when((base < self._all[0]) | (base + self.tile.keys > whole)):
            first = let(base + 2 * (self.launch.lane & 3))
            for row, end in enumerate(ends):
                low, high = let(self._firsts[row] - first) if self._firsts else None, let(end - first)
                for column, place in enumerate(scores.places(row)):
                    is_seen = high > _key_of(column)
                    is_seen = is_seen if low is None else is_seen & (low <= _key_of(column))
                    scores[place] = select(is_seen, scores[place], real(-math.inf))


def _key_of(column: int) -> int:
    """One of a lane's columns, counted from its first."""
    return column // 2 * 8 + column % 2


def _over_warp(choose: Callable[[Expr, Expr], Expr], values: list[Expr]) -> Expr:
    return across_lanes(choose, let(functools.reduce(choose, values)), _ROWS_OF_A_WARP)
