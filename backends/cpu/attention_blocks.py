"""Attention for long rows, a block of queries by a block of keys at a time: sparse, or in 8-bit products, or both.

Queries lie along the lanes, so the softmax needs no sum across a vector. Weights are rounded against their own block's
highest score. Against the row's, one loud key would round thousands of quiet ones to zero.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from graphopt.backends.cpu import functions
from graphopt.backends.cpu.attention import TokenTables, runs, transpose
from graphopt.backends.cpu.attention_keys import QUERY_ZERO, BlockAttention, head_vectors, padded, store_codes
from graphopt.backends.cpu.call import Call
from graphopt.backends.cpu.isa import float_dot
from graphopt.backends.cpu.script import Pointer, bits, fold, prefetch, shuffle
from graphopt.backends.script import (
    Expr,
    Variable,
    cast,
    divide,
    divide_up,
    equal,
    least,
    let,
    loop,
    most,
    real,
    select,
    splat,
    when,
)
from graphopt.backends.walk import Walk
from graphopt.ir.blocks import Pattern
from graphopt.runtime.weights import PANEL

_LOWEST = -1e38
_HEADROOM = 20.0  # a score may pass a query's reference by this much before what it has gathered is scaled down
_MANTISSA = 2**23
_TOP_WEIGHT = 126.5  # seven bits suit every processor's dot product


class BlockAttentionKernel(TokenTables):
    spec: BlockAttention

    def __init__(self, spec: BlockAttention, run: Call) -> None:
        super().__init__(spec, run)
        self.pattern = Pattern(*spec.pattern) if spec.pattern else None
        has_extras = bool(self.pattern and any(self.pattern.extras))
        self.preference = run.pointer(torch.float32) if has_extras else None
        self.blocks, self.output, self.longest = run.pointer(torch.int32), run.pointer(spec.dtype), run.size()
        self.strides = [run.size() for _ in range(4 * spec.has_bias + has_extras)]

        self.strip = min(self.tile.panels * PANEL, padded(spec.block))  # the queries of a register tile
        self.lanes, self.height = run.isa.lanes, padded(spec.block, self.strip)
        self.columns = range(0, self.strip, self.lanes)
        self.zero = 0 if run.isa.signed_codes else QUERY_ZERO
        self.channels, self.row_words = padded(spec.value_depth), padded(spec.key_words)
        words = torch.int32 if spec.integer else torch.float32
        self.rows = run.scratch(words, PANEL * self.row_words)
        self.queries = run.scratch(words, self.height * spec.key_words)
        self.scores = run.scratch(torch.float32, padded(spec.block) * self.strip)
        self.weights = run.scratch(words, padded(spec.block) * self.strip)
        self.sums = run.scratch(torch.float32, self.height * self.channels)
        self.scales, self.references, self.totals = (run.scratch(torch.float32, self.height) for _ in range(3))
        self.firsts, self.ends = (run.scratch(torch.int32, self.height) for _ in range(2))
        self.bounds = run.scratch(torch.int64, 4 * self.height // self.strip)

    def emit(self) -> None:
        """Threads take blocks in turn, as heads may differ much in cost."""
        spec, run = self.spec, self.run
        self.side = let(divide_up(self.longest, spec.block))
        for turn in loop(divide_up(run.stop * spec.heads * self.side - run.part, run.parts)):
            unit = let(turn * run.parts + run.part)
            piece, self.own = let(divide(unit, self.side)), let(unit % self.side)
            self.head = let(piece % spec.heads)
            self.count = self._open_row(let(divide(piece, spec.heads)), let(self.own * spec.block), spec.block)
            with when(self.count > 0):
                self._attend()

    def _attend(self) -> None:
        spec, strips = self.spec, let(divide_up(self.count, self.strip))
        for strip in loop(strips):
            self._start(strip)
        slot = spec.slot(self.row, self.first_key, self.key_count, divide(self.head, spec.heads // spec.key_heads))
        for block, factor in self._visits(strips):
            self.base, parts = let(block * spec.block), spec.parts(self.blocks, slot + block)
            self.end = let(least(self.base + spec.block, self.key_count))
            for strip in loop(strips):
                some_first, some_end, all_first, all_end = (let(self.bounds[4 * strip + n]) for n in range(4))
                unit, first, end = max(self.tile.rows, 4), most(some_first, self.base), let(least(some_end, self.end))
                with when(first < end):
                    self.at = let(strip * self.strip)
                    self.low, self.high = (
                        let(divide(first - self.base, unit) * unit),
                        let(padded(end - self.base, unit)),
                    )
                    is_edge = (self.base + self.low < all_first) | (self.base + self.high > least(all_end, self.end))
                    self._visit(parts, is_edge, factor)
        for panel in loop(divide_up(self.count, PANEL)):
            self._finish(let(panel * PANEL))

    def _visits(self, strips: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Each block of keys, and how many times it counts."""
        spec, pattern = self.spec, self.pattern
        if not pattern:
            first, end = Variable(self.key_count), Variable(0)
            for strip in loop(strips):
                first.value = least(first.value, self.bounds[4 * strip])
                end.value = most(end.value, self.bounds[4 * strip + 1])
            for block in loop(divide(first.value, spec.block), divide_up(end.value, spec.block)):
                yield block, 1.0
            return
        walk = Walk(pattern, spec.right == 0, self.own, self.key_count, self.head)
        own = self.preference and self.preference + (
            self.row * self.strides[-1] + (self.head * self.side + walk.own) * self.side
        )
        for number in loop(walk.count):
            block = walk.step(number, own.__getitem__ if own else None, loop)
            yield block, let(select(equal(block, 0) & ~walk.is_global, real(pattern.first_weight), real(1.0)))

    def _start(self, strip: Expr) -> None:
        """Lays a strip of queries along the lanes, and finds the keys that some of them see and that all do."""
        spec, at = self.spec, let(strip * self.strip)
        bounds = [Variable(x) for x in (self.key_count, 0, 0, self.key_count)]
        for panel in loop(self.strip // PANEL):
            for lane in loop(PANEL):
                query = let(at + panel * PANEL + lane)
                token = let(self.first_query + least(query, self.count - 1))
                self._read_query(query, token, self.rows + lane * self.row_words)
                self.firsts[query], self.ends[query] = seen = [*map(let, self._run_seen(token))]
                for bound, choose, value in zip(bounds, (least, most, most, least), seen * 2):
                    bound.value = choose(bound.value, value)
            for word, count in runs(spec.key_words, PANEL):
                columns = transpose([self.rows.load(lane * self.row_words + word, PANEL) for lane in range(PANEL)])
                for n, column in enumerate(columns[:count]):
                    self.queries[at * spec.key_words + (word + n) * self.strip + panel * PANEL] = column
            self.references[at + panel * PANEL] = real(_LOWEST, PANEL)
            self.totals[at + panel * PANEL] = real(0.0, PANEL)
        for vector in loop(self.channels * self.strip // PANEL):
            self.sums[at * self.channels + vector * PANEL] = real(0.0, PANEL)
        for number, bound in enumerate(bounds):
            self.bounds[4 * strip + number] = bound.value

    def _read_query(self, query: Expr, token: Expr, words: Pointer) -> None:
        spec = self.spec
        source = self.query + (token * spec.query.stride + self.head * spec.depth)
        for line in range(0, spec.depth * spec.query.dtype.itemsize, 64):
            prefetch((source + self.run.parts * spec.block * spec.query.stride).address + line)  # the next turn's
        vectors = [x * float(spec.scale) for x in head_vectors(source, spec.depth)]
        if spec.integer:
            self.scales[query] = store_codes(words, [*map(let, vectors)], self.zero)[0]
            return
        self.scales[query] = 1.0
        for number, x in enumerate(vectors):
            words[number * PANEL] = x

    def _products(
        self, steps: tuple[Expr, Expr], lanes: Pointer, word: Callable[[int, Expr], Expr]
    ) -> Iterator[tuple[int, int, Expr]]:
        """A register tile: each of its rows, which `word` gives, times each column of `lanes`."""
        dot = self.run.isa.int8_dot if self.spec.integer else float_dot
        zero = bits(real(0.0, self.lanes), lanes.dtype)
        sums = {(row, column): Variable(zero) for row in range(self.tile.rows) for column in self.columns}
        for step in loop(*steps):
            vectors = [let(lanes.load(step * self.strip + column, self.lanes)) for column in self.columns]
            for row in range(self.tile.rows):
                x = let(splat(word(row, step), self.lanes))
                for column, vector in zip(self.columns, vectors):
                    sums[row, column].value = dot(sums[row, column].value, vector, x)
        return ((row, column, cast(total.value, "float32")) for (row, column), total in sums.items())

    def _own(self, numbers: Pointer) -> list[Expr]:
        """Of the strip's queries."""
        return [let(numbers.load(self.at + column, self.lanes)) for column in self.columns]

    def _visit(self, parts: Sequence[Pointer], is_edge: Expr, factor: Expr) -> None:
        keys, values, key_scales, key_offsets, value_scales = parts
        tops = {column: Variable(real(-math.inf, self.lanes)) for column in self.columns}
        self._score(keys, key_scales, key_offsets, tops)
        if self.bias:
            self._mask(tops)
        else:
            with when(is_edge):
                self._mask(tops)
        scales = [real(1.0, self.lanes)] * len(tops) if self.bias else self._own(self.scales)
        highest = [let(top.value * scale) for top, scale in zip(tops.values(), scales)]
        shares = [let(functions.exp(top - base) * factor) for top, base in zip(highest, self._raised(highest))]
        totals = self._weigh([let(select(top > -math.inf, top, real(0.0))) for top in highest], scales)
        for column, total, old, part in zip(self.columns, totals, self._own(self.totals), shares):
            self.totals[self.at + column] = total * part + old
        self._gather(values, value_scales, dict(zip(self.columns, shares)))

    def _score(self, keys: Pointer, scales: Pointer, offsets: Pointer, tops: dict[int, Variable]) -> None:
        """Scores lack their query's scale."""
        spec, rows = self.spec, self.tile.rows
        queries = self.queries + self.at * spec.key_words
        for tile in loop(divide(self.low, rows), divide(self.high, rows)):
            key, steps = let(tile * rows), (0, divide_up(spec.depth, spec.per_word))
            own, scores = keys + key * spec.key_words, self.scores + key * self.strip
            products = self._products(steps, queries, lambda row, step, own=own: own[row * spec.key_words + step])  # type: ignore[misc]
            for row, column, score in products:
                if spec.integer:
                    score = score * scales[key + row]
                    score = score + offsets[key + row] if self.zero else score
                scores[row * self.strip + column] = score = let(score)
                tops[column].value = most(score, tops[column].value)

    def _mask(self, tops: dict[int, Variable]) -> None:
        """With a bias, scores get their scale here."""
        firsts, scales = self._own(self.firsts), self._own(self.scales)
        ends = [let(least(end, splat(cast(self.end, "int32"), self.lanes))) for end in self._own(self.ends)]
        for top in tops.values():
            top.value = real(-math.inf, self.lanes)
        for number in loop(self.low, self.high):
            key = let(splat(cast(self.base + number, "int32"), self.lanes))
            if self.bias:
                position = self._key_position(least(self.base + number, self.end - 1))
                bias = let(most(real(_LOWEST), self.bias[self.row * self.strides[0] + position * self.strides[3]]))
            for (column, top), first, end, scale in zip(tops.items(), firsts, ends, scales):
                score = self.scores.load(number * self.strip + column, self.lanes)
                is_seen = key < end if self.spec.left is None else (key >= first) & (key < end)
                score = let(select(is_seen, score * scale + bias if self.bias else score, real(-math.inf)))
                self.scores[number * self.strip + column], top.value = score, most(score, top.value)

    def _raised(self, highest: list[Expr]) -> list[Expr]:
        """The score that each query's weights are counted against. It moves seldom, as its sums must move with it."""
        old = self._own(self.references)
        rise = functools.reduce(most, (top - base for top, base in zip(highest, old)))
        with when(fold(most, rise) > _HEADROOM):
            for column, top, base, total in zip(self.columns, highest, old, self._own(self.totals)):
                self.references[self.at + column] = new = let(select(top - base > _HEADROOM, top, base))
                decay = let(functions.exp(base - new))
                self.totals[self.at + column] = total * decay
                with when(fold(most, total) > 0.0):
                    sums = self.sums + (self.at * self.channels + column)
                    for channel in loop(self.channels):
                        sums[channel * self.strip] = sums.load(channel * self.strip, self.lanes) * decay
        return self._own(self.references)

    def _weigh(self, tops: list[Expr], scales: list[Expr]) -> list[Expr]:
        """Turns the scores into weights, and gives their sums."""
        spec, per_word = self.spec, self.spec.per_word
        totals = [Variable(bits(real(0.0, self.lanes), self.weights.dtype)) for _ in tops]
        slopes = [let(scale * (math.log2(math.e) * _MANTISSA)) for scale in scales]
        shifts = [
            let(top * (-math.log2(math.e) * _MANTISSA) + (127 + math.log2(_TOP_WEIGHT)) * _MANTISSA) for top in tops
        ]
        ones = bits(real(0.0, self.lanes), "int32") + 0x01010101
        for step in loop(divide(self.low, per_word), divide(self.high, per_word)):
            for column, top, slope, shift, total in zip(self.columns, tops, slopes, shifts, totals):
                at = [(step * per_word + n) * self.strip + column for n in range(per_word)]
                scores = [self.scores.load(place, self.lanes) for place in at]
                if not spec.integer:
                    word = let(functions.exp(scores[0] - top))
                    total.value += word
                else:
                    if self.bias:  # it may be so low that scaling it overflows
                        powers = [(x - top) * slope + (127 + math.log2(_TOP_WEIGHT)) * _MANTISSA for x in scores]
                    else:
                        powers = [x * slope + shift for x in scores]
                    first, *rest = map(_rounded_power, powers)
                    word = let(functools.reduce(lambda x, n: x | rest[n] << 8 * (n + 1), range(3), first & 255))
                    total.value = self.run.isa.int8_dot(total.value, word, ones)
                self.weights[step * self.strip + column] = word
        return [cast(total.value, "float32") for total in totals]

    def _gather(self, values: Pointer, scales: Pointer, shares: dict[int, Expr]) -> None:
        spec, rows = self.spec, self.tile.rows
        steps = let(divide(self.low, spec.per_word)), let(divide(self.high, spec.per_word))
        for tile in loop(divide_up(spec.value_depth, rows)):
            own, sums = values + tile * rows, self.sums + (self.at * self.channels + tile * (rows * self.strip))
            products = self._products(steps, self.weights, lambda row, step, own=own: own[step * self.channels + row])  # type: ignore[misc]
            for row, column, product in products:
                product = product * scales[tile * rows + row] if spec.integer else product
                at = row * self.strip + column
                sums[at] = product * shares[column] + sums.load(at, self.lanes)

    def _finish(self, query: Expr) -> None:
        """For a panel of queries."""
        spec, total = self.spec, let(self.totals.load(query, PANEL))
        scale = let(select(equal(total, real(0.0, PANEL)), real(0.0), 1.0 / total))
        sums = self.sums + (divide(query, self.strip) * (self.strip * self.channels) + query % self.strip)
        output = self.output + (((self.first_query + query) * spec.heads + self.head) * spec.value_depth)
        for start, count in runs(spec.value_depth, PANEL):
            rows = transpose([sums.load((start + n) * self.strip, PANEL) * scale for n in range(PANEL)])
            for lane, row in enumerate(rows):
                with when(query + lane < self.count):
                    at = lane * spec.heads * spec.value_depth + start
                    self.run.store(output, at, row if count == PANEL else shuffle([row], range(count)))


@functools.cache
def _correction() -> list[float]:
    x = np.linspace(1, 2, 200)
    return np.polynomial.polynomial.polyfit(x, 2 ** (x - 1) / x, 2).tolist()


def _rounded_power(exponent: Expr) -> Expr:
    """2 ** x in the low byte, from (x + 127) * 2 ** 23. Those are the bits of a float within 6% of it already."""
    rough = let(cast(most(exponent, real(120.0 * _MANTISSA)), "int32"))
    mantissa = let(bits(rough & (_MANTISSA - 1) | 127 * _MANTISSA, "float32"))
    return bits(bits(rough, "float32") * functions.polynomial(_correction(), mantissa) + float(_MANTISSA), "int32")
