"""Attention whose scores also pair each query and each key with their distance: see `ir.relative`.

Sixteen tokens are multiplied by the run of distances that they need. Each reads its own from one place further back.
"""

import operator
from collections.abc import Iterator

import torch

from graphopt.backends.cpu.attention import KEYS, QUERIES, AttentionKernel, runs, transpose
from graphopt.backends.cpu.call import Call
from graphopt.backends.cpu.product import multiply
from graphopt.backends.cpu.script import Pointer, fold
from graphopt.backends.script import Expr, divide, divide_up, equal, let, loop, most, real, when
from graphopt.backends.steps import RelativeAttention
from graphopt.runtime.weights import PANEL


class RelativeAttentionKernel(AttentionKernel):
    def __init__(self, spec: RelativeAttention, run: Call) -> None:
        super().__init__(spec, run)
        self.centre = run.size()
        self.reach = QUERIES + KEYS + (1 + self.tile.panels) * PANEL
        self.distances = run.scratch(torch.float32, self.reach * self.query_stride)
        self.key_rows = run.scratch(torch.float32, KEYS * self.query_stride)
        self.products = run.scratch(torch.float32, PANEL * self.reach)
        self.bias: Pointer = run.scratch(torch.float32, QUERIES * self.score_stride)

    def _attend(self, count: Expr) -> None:
        self.count = count
        super()._attend(count)

    def _add_bias(self, bias: Pointer, query: Expr, scores: Pointer, low: Expr, high: Expr) -> None:
        for key in loop(low, high):
            scores[key] = scores[key] * self.spec.scale + bias[query * self.score_stride + key]

    def _pack(self, low: Expr, high: Expr) -> None:
        """Also fills the bias between these queries and the block's keys."""
        super()._pack(low, high)
        keys = self.key + ((self.first_key + self.base) * self.spec.key.stride + self.head * self.spec.depth)
        for key in loop(high):
            self._copy_words(keys + key * self.spec.key.stride, self.key_rows + key * self.query_stride)
        first_query, first_key = let(self._query_position(0)), let(self._key_position(self.base))
        is_unbroken = let(
            equal(self._query_position(self.count - 1) - first_query, self.count - 1)
            & equal(self._key_position(self.base + high - 1) - first_key, high - 1)
            & (self.first_query + self.count <= self.query_spans[3 * self.row] + self.query_spans[3 * self.row + 1])
        )
        with when(is_unbroken):
            gap = let(first_key - first_query)
            for query, key, square in self._squares(self.queries, self.count, self._table(0, gap), high):
                for n, scores in enumerate(square):
                    self.bias[(query + n) * self.score_stride + key] = scores
            for key, query, square in self._squares(self.key_rows, high, self._table(1, 0 - gap), self.count):
                for n, scores in enumerate(transpose(square)):
                    at = (query + n) * self.score_stride + key
                    self.bias[at] = self.bias.load(at, PANEL) + scores
        with when(~is_unbroken):
            self._pair_by_pair(high)

    def _table(self, side: int, distance: Expr) -> Pointer:
        return self.tables[side] + ((self.centre + distance) * self.spec.heads + self.head) * self.spec.depth

    def _squares(
        self, tokens: Pointer, count: Expr, table: Pointer, others: Expr
    ) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
        """tokens[r] . table[c - r] in squares of sixteen, each after its first r and c."""
        stride, height, wide = self.spec.heads * self.spec.depth, self.tile.rows, self.tile.panels
        self._to_panels(table + (1 - count) * stride, stride, 0, let(count + others - 1), self.distances)
        for group in loop(divide_up(count, PANEL)):
            top, shift = let(group * PANEL), let(count - 1 - group * PANEL)
            first = let(divide(most(shift - (PANEL - 1), 0), PANEL))
            for part in loop(divide_up(divide_up(others + shift, PANEL) - first, wide)):
                panel = let(first + part * wide)
                panels = [self.distances + (panel + n) * (self.words * PANEL) for n in range(wide)]
                for tile in loop(PANEL // height):
                    numbers = [tile * height + n for n in range(height)]
                    rows = [tokens + (top + n) * self.query_stride for n in numbers]
                    results = [self.products + (n * self.reach + panel * PANEL) for n in numbers]
                    multiply(self.run.isa, self.dot, self.words, rows, panels, results)
            for panel in loop(divide_up(others, PANEL)):
                starts = [n * self.reach + most(shift - n, 0) + panel * PANEL for n in range(PANEL)]
                yield top, panel * PANEL, [self.products.load(start, PANEL) for start in starts]

    def _pair_by_pair(self, keys: Expr) -> None:
        """For a mask with holes."""
        for query in loop(self.count):
            for key in loop(keys):
                gap, total = let(self._key_position(self.base + key) - self._query_position(query)), real(0.0, PANEL)
                sides = (
                    (self.queries + query * self.query_stride, gap),
                    (self.key_rows + key * self.query_stride, 0 - gap),
                )
                for side, (token, distance) in enumerate(sides):
                    for word, _ in runs(self.words, PANEL):
                        total = self.dot(total, token.load(word, PANEL), self._words(self._table(side, distance), word))
                self.bias[query * self.score_stride + key] = fold(operator.add, total)
