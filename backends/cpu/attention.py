"""Flash attention on packed tokens. Keys are taken a block at a time, and no length x length tensor is made.

Scores have the keys along the lanes, so one query costs little and a bias is read in order. Each query knows the run
of keys that it sees; what lies outside the runs of a tile is skipped.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch

from graphopt.backends.cpu import functions
from graphopt.backends.cpu.call import Call, load
from graphopt.backends.cpu.isa import bfloat16_dot, float_dot
from graphopt.backends.cpu.product import multiply
from graphopt.backends.cpu.script import Pointer, bits, fold, prefetch, ramp, share, shuffle, vectors, widen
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
    repeat_while,
    select,
    splat,
    when,
)
from graphopt.backends.steps import Attention, RelativeAttention
from graphopt.runtime.weights import PANEL

QUERIES, KEYS = 384, 256  # in a piece of work, and in a block
_LOWEST = float(np.finfo(np.float32).min)


class TokenTables:
    """The operands that every attention kernel starts with, and the keys of the row that it is at."""

    def __init__(self, spec: Attention, run: Call) -> None:
        self.spec, self.run, self.tile = spec, run, run.isa.attention_tile
        self.query, self.key, self.value = (run.pointer(x.dtype) for x in (spec.query, spec.key, spec.value))
        self.query_spans, self.query_places, self.key_spans, self.key_places = (
            run.pointer(torch.int32) for _ in range(4)
        )
        self.bias = run.pointer(torch.float32) if spec.has_bias else None
        self.is_banded = spec.left is not None or spec.right is not None

    def _open_row(self, row: Expr, skipped: Expr, height: int) -> Expr:
        """How many of the `height` queries after the first `skipped` the row has."""
        self.row, self.first_query = row, let(cast(self.query_spans[3 * row], "int64") + skipped)
        self.first_key, self.key_count = (let(cast(self.key_spans[3 * row + n], "int64")) for n in (0, 1))
        return let(least(cast(self.query_spans[3 * row + 2], "int64") - skipped, height))

    def _query_position(self, query: Expr) -> Expr:
        return cast(self.query_places[2 * (self.first_query + query) + 1], "int64")

    def _key_position(self, key: Expr) -> Expr:
        return cast(self.key_places[2 * (self.first_key + key) + 1], "int64")

    def _run_seen(self, token: Expr) -> tuple[Expr, Expr]:
        left, right, position = self.spec.left, self.spec.right, let(cast(self.query_places[2 * token + 1], "int64"))
        first = 0 if left is None else self._keys_before(position - left)
        return first, self.key_count if right is None else self._keys_before(position + right + 1)

    def _keys_before(self, position: Expr) -> Expr:
        """The guess is right unless the mask has holes."""
        count = Variable(0)
        with when(self.key_count > 0):
            count.value = least(most(position - self._key_position(0), 0), self.key_count)
            with repeat_while((count.value > 0) & (self._key_position(most(count.value - 1, 0)) >= position)):
                count.value -= 1
        return count.value


class AttentionKernel(TokenTables):
    def __init__(self, spec: Attention, run: Call) -> None:
        super().__init__(spec, run)
        self.tables = [run.pointer(torch.float32) for _ in range(2 * isinstance(spec, RelativeAttention))]
        self.output = run.pointer(spec.dtype)
        self.longest = run.size()
        self.bias_strides = [run.size() for _ in range(4 * spec.has_bias)]

        self.is_half = spec.half and run.isa.has_bfloat16
        self.dot, self.per_word = (bfloat16_dot, 2) if self.is_half else (float_dot, 1)
        self.words = divide_up(spec.depth, self.per_word)
        self.query_stride, self.value_panels = divide_up(self.words, PANEL) * PANEL, divide_up(spec.value_depth, PANEL)
        self.score_stride, self.sum_stride = KEYS + PANEL, self.value_panels * PANEL
        self.queries = run.scratch(torch.float32, QUERIES * self.query_stride)
        self.keys = run.scratch(torch.float32, KEYS * self.query_stride)
        self.values = run.scratch(torch.float32, (KEYS // self.per_word + 1) * self.sum_stride)
        self.scores, self.weights = (run.scratch(torch.float32, self.tile.rows * self.score_stride) for _ in range(2))
        self.sums = run.scratch(torch.float32, QUERIES * self.sum_stride)
        self.tops, self.totals = run.scratch(torch.float32, QUERIES), run.scratch(torch.float32, QUERIES * PANEL)
        self.firsts, self.ends = (run.scratch(torch.int64, QUERIES) for _ in range(2))

    def emit(self) -> None:
        spec, run = self.spec, self.run
        chunks = let(divide_up(self.longest, QUERIES))
        for unit in loop(*share(0, run.stop * chunks * spec.heads, run.part, run.parts)):
            self.head, piece = let(unit % spec.heads), let(divide(unit, spec.heads))
            row = let(divide(piece, chunks))
            count = self._open_row(row, let((piece - row * chunks) * QUERIES), QUERIES)
            with when(count > 0):
                self._attend(count)

    def _attend(self, count: Expr) -> None:
        rows, tiles = self.tile.rows, let(divide_up(count, self.tile.rows))
        for query in loop(tiles * rows):
            self._start(query, let(self.first_query + least(query, count - 1)))
        first, end = self._keys_seen(0, count)
        for block in loop(divide(first, KEYS), divide_up(end, KEYS)):
            self.base = let(block * KEYS)
            self._pack(*self._in_block(first, end))
            for tile in loop(tiles):
                start, stop = let(tile * rows), let(least(tile * rows + rows, count))
                low, high = self._in_block(*self._keys_seen(start, stop))
                with when(low < high):
                    self._tile(start, stop, let(divide(low, PANEL)), high)
        for query in loop(count):
            total = fold(lambda x, y: x + y, self.totals.load(query * PANEL, PANEL))
            scale = let(select(equal(total, 0.0), real(0.0), 1.0 / total))
            at = let(((self.first_query + query) * self.spec.heads + self.head) * self.spec.value_depth)
            for start, lanes in runs(self.spec.value_depth, PANEL):
                self.run.store(self.output, at + start, self.sums.load(query * self.sum_stride + start, lanes) * scale)

    def _start(self, query: Expr, token: Expr) -> None:
        spec = self.spec
        source = self.query + (token * spec.query.stride + self.head * spec.depth)
        for rows, matrix in ((self.query, spec.query), (self.key, spec.key), (self.value, spec.value)):
            following = (rows + (token * matrix.stride + (self.head + 1) * spec.depth)).address  # the next head's
            for line in range(0, spec.depth * matrix.dtype.itemsize, 64):
                prefetch(following + line)
        self._copy_words(source, self.queries + query * self.query_stride)
        for panel in range(self.value_panels):
            self.sums[query * self.sum_stride + panel * PANEL] = real(0.0, PANEL)
        self.tops[query], self.totals[query * PANEL] = real(_LOWEST), real(0.0, PANEL)
        if self.is_banded:
            self.firsts[query], self.ends[query] = self._run_seen(token)

    def _keys_seen(self, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
        if not self.is_banded:
            return 0, self.key_count
        first, end = Variable(self.key_count), Variable(0)
        for query in loop(start, stop):
            first.value, end.value = least(first.value, self.firsts[query]), most(end.value, self.ends[query])
        return let(first.value), let(end.value)

    def _in_block(self, first: Expr, end: Expr) -> tuple[Expr, Expr]:
        return let(most(first - self.base, 0) if self.is_banded else 0), let(least(end - self.base, KEYS))

    def _words(self, head: Pointer, word: int) -> Expr:
        """Sixteen words of a query or key, with zeros past its end."""
        start, whole = word * self.per_word, PANEL * self.per_word
        count = min(whole, self.spec.depth - start)
        if not self.is_half:
            return widen(load(head, start, count), whole, real(0.0))
        return bits(self._halves(head, start, count, whole), "float32")

    def _copy_words(self, head: Pointer, words: Pointer) -> None:
        for word in range(0, self.words, PANEL):
            words[word] = self._words(head, word)

    def _to_panels(self, first: Pointer, stride: int, low: Expr, high: Expr, panels: Pointer) -> None:
        for panel in loop(divide(low, PANEL), divide_up(high, PANEL)):
            rows = [first + least(panel * PANEL + n, high - 1) * stride for n in range(PANEL)]
            for word, count in runs(self.words, PANEL):
                for n, column in enumerate(transpose([self._words(row, word) for row in rows])[:count]):
                    panels[(panel * self.words + word + n) * PANEL] = column

    def _halves(self, source: Pointer, start: Expr, count: int, whole: int) -> Expr:
        x = source.load(start, count)
        return widen(x if source.dtype == "uint16" else self.run.isa.to_bfloat16(x), whole, cast(real(0.0), "uint16"))

    def _pack(self, low: Expr, high: Expr) -> None:
        """Lays a block's keys and values out as panels. Past the end, the last key repeats; it gets no weight."""
        spec = self.spec
        head = let(divide(self.head, spec.heads // spec.key_heads))
        keys = self.key + ((self.first_key + self.base) * spec.key.stride + head * spec.depth)
        values = self.value + ((self.first_key + self.base) * spec.value.stride + head * spec.value_depth)
        self._to_panels(keys, spec.key.stride, low, high, self.keys)
        for step in loop(divide(low, PANEL) * (PANEL // self.per_word), divide_up(high, self.per_word)):
            rows = [
                values + least(step * self.per_word + n, high - 1) * spec.value.stride for n in range(self.per_word)
            ]
            for start, count in runs(spec.value_depth, PANEL):
                if self.is_half:
                    even, odd = (cast(self._halves(row, start, count, PANEL), "uint32") for row in rows)
                    words = bits(even | (odd << 16), "float32")
                else:
                    words = widen(load(rows[0], start, count), PANEL, real(0.0))
                self._value_panel(start // PANEL)[step * PANEL] = words

    def _value_panel(self, panel: Expr) -> Pointer:
        return self.values + panel * ((KEYS // self.per_word + 1) * PANEL)

    def _tile(self, start: Expr, stop: Expr, first_panel: Expr, high: Expr) -> None:
        isa, rows, wide = self.run.isa, range(self.tile.rows), self.tile.panels
        end_panel = let(divide_up(high, PANEL))
        queries = [self.queries + (start + row) * self.query_stride for row in rows]

        def score(panel: Expr, count: int) -> None:
            panels = [self.keys + (panel + n) * (self.words * PANEL) for n in range(count)]
            multiply(
                isa,
                self.dot,
                self.words,
                queries,
                panels,
                [self.scores + (row * self.score_stride + panel * PANEL) for row in rows],
            )

        groups = let(divide(end_panel - first_panel, wide))
        for group in loop(groups):
            score(let(first_panel + group * wide), wide)
        if wide > 1:
            for panel in loop(first_panel + groups * wide, end_panel):
                score(panel, 1)
        for query in loop(start, stop):
            self._find_top(query, self.scores + (query - start) * self.score_stride, first_panel, end_panel, high)
        for query in loop(start, stop):
            self._weigh(query, query - start, first_panel, end_panel)
        first_step = let(first_panel * (PANEL // self.per_word))
        weights = [self.weights + (row * self.score_stride + first_step) for row in rows]

        def gather(panel: Expr, count: int) -> None:
            panels = [self._value_panel(panel + n) + first_step * PANEL for n in range(count)]
            sums = [self.sums + ((start + row) * self.sum_stride + panel * PANEL) for row in rows]
            multiply(isa, self.dot, divide_up(high, self.per_word) - first_step, weights, panels, sums, accumulate=True)

        for panel, count in vectors(self.value_panels, wide):
            gather(panel, count)

    def _find_top(self, query: Expr, scores: Pointer, first_panel: Expr, end_panel: Expr, high: Expr) -> None:
        """Adds the bias, masks, and moves what the query has gathered so far to its new highest score."""
        low, high = self._in_block(self.firsts[query], self.ends[query]) if self.is_banded else (0, high)
        if self.bias:
            self._add_bias(self.bias, query, scores, low, high)
        edges = [(most(divide(most(high, 0), PANEL), first_panel), end_panel)]
        for edge in edges + [(first_panel, least(divide_up(low, PANEL), end_panel))] * (self.spec.left is not None):
            for panel in loop(*edge):
                key = let(ramp(cast(panel * PANEL, "int32"), PANEL))
                seen = (key >= cast(integer(low), "int32")) & (key < cast(high, "int32"))
                scores[panel * PANEL] = select(seen, scores.load(panel * PANEL, PANEL), real(-math.inf))
        old = let(self.tops[query])
        top = Variable(splat(old, PANEL))
        for panel in loop(first_panel, end_panel):
            top.value = most(scores.load(panel * PANEL, PANEL), top.value)
        self.tops[query] = new = fold(most, top.value)
        with when((self.base > 0) & (new > old)):
            decay = let(self._power(old, new))
            self.totals[query * PANEL] = self.totals.load(query * PANEL, PANEL) * decay
            for at in (query * self.sum_stride + panel * PANEL for panel in range(self.value_panels)):
                self.sums[at] = self.sums.load(at, PANEL) * decay

    def _add_bias(self, bias: Pointer, query: Expr, scores: Pointer, low: Expr, high: Expr) -> None:
        position = self._query_position(query)
        row = bias + sum(stride * at for stride, at in zip(self.bias_strides, (self.row, self.head, position)))
        first, stride = let(self._key_position(0)), self.bias_strides[3]
        in_order = let(equal(stride, 1) & equal(self._key_position(self.key_count - 1) - first, self.key_count - 1))
        with when(in_order):
            for key in loop(low, high):
                scores[key] = scores[key] * self.spec.scale + row[first + self.base + key]
        with when(~in_order):
            for key in loop(low, high):
                scores[key] = scores[key] * self.spec.scale + row[self._key_position(self.base + key) * stride]

    def _power(self, score: Expr, top: Expr) -> Expr:
        scale = 1.0 if self.bias else self.spec.scale
        if self.spec.half:
            return functions.rough_exp2((score - top) * (scale * math.log2(math.e)))
        return functions.exp((score - top) * scale)

    def _weigh(self, query: Expr, row: Expr, first_panel: Expr, end_panel: Expr) -> None:
        top, total = let(self.tops[query]), Variable(self.totals.load(query * PANEL, PANEL))
        scores, weights = self.scores + row * self.score_stride, self.weights + row * self.score_stride
        for panel in loop(first_panel, end_panel):
            weight = let(self._power(scores.load(panel * PANEL, PANEL), top))
            total.value += weight
            weights[panel * (PANEL // self.per_word)] = (
                bits(self.run.isa.to_bfloat16(weight), "float32") if self.is_half else weight
            )
        self.totals[query * PANEL] = total.value


def runs(size: int, most: int) -> Iterator[tuple[int, int]]:
    return ((start, min(most, size - start)) for start in range(0, size, most))


def transpose(rows: list[Expr]) -> list[Expr]:
    """Of 16 vectors of 16 lanes, by interleaving four times."""
    halves = [[start + n // 2 + n % 2 * PANEL for n in range(PANEL)] for start in (0, PANEL // 2)]
    rows = [let(row) for row in rows]
    for _ in range(4):
        rows = [let(shuffle([rows[n], rows[n + PANEL // 2]], half)) for n in range(PANEL // 2) for half in halves]
    return rows
