"""Attention on a padded grid, which every provider takes. Windows are cut into blocks, so their cost stays linear."""

import itertools
import math
from typing import NamedTuple

import sympy
import torch

from graphopt.backends.fusion import columns_of
from graphopt.backends.onnx.builder import MICROSOFT, Builder, Value
from graphopt.backends.onnx.scope import Scope
from graphopt.backends.onnx.tokens import Tokens
from graphopt.ir import Node, Size
from graphopt.ir.build import to_rank
from graphopt.ir.sizes import floordiv

_BLOCK = 64
# Not the lowest number: a score must still fit beside it, and ONNX Runtime reads that one as minus infinity.
BLOCKED = {torch.float32: -1e38, torch.float16: -3e4}


class Columns(NamedTuple):
    """A run of columns of a matrix of tokens, such as the keys of a merged projection."""

    matrix: Value
    width: int
    start: int
    end: int

    @classmethod
    def of(cls, s: Scope, x: Node, dtype: torch.dtype) -> Columns:
        whole, start, width = columns_of(x)
        if dtype == torch.float16 and whole not in s.form.halves:  # its other columns may not fit
            whole, start, width = x, 0, x.shape[-1]
        matrix = s.read(whole, dtype)
        is_matrix = whole.shape[1:] == (width,)
        return cls(matrix if is_matrix else s.b.Reshape(matrix, [-1, width]), width, start, start + x.shape[-1])


def streams(s: Scope, node: Node, b: Builder) -> list[Tokens]:
    """Of the queries and of the keys."""
    pairs = zip(node.args, node.args[4:6])
    return [s.layouts[layout].within(b) if layout else Tokens(b, *x.shape[:2]) for x, layout in pairs]


def in_band(b: Builder, node: Node, query_positions: Value, key_positions: Value) -> Value:
    """Whether each query sees each key, from positions that broadcast. None if all do."""
    offset, seen = b.Sub(key_positions, query_positions), None
    for side, compare, sign in ("left", b.GreaterOrEqual, -1), ("right", b.LessOrEqual, 1):
        if (reach := node.attrs.get(side)) is not None:
            seen = b.And(seen, compare(offset, sign * reach)) if seen else compare(offset, sign * reach)
    return seen


class GridAttention:
    """`b` may be a branch's, and `is_full` says that it is taken only where there is no padding."""

    def __init__(self, s: Scope, node: Node, b: Builder, is_full: bool = False) -> None:
        self.s, self.b, self.node, self.dtype = s, b, node, s.dtype(node)
        self.queries, self.keys = (Tokens(b, x.batch, x.length) if is_full else x for x in streams(s, node, b))
        self.bias, self.width = node.args[3], node.shape[-1]
        self.band = node.attrs.get("left"), node.attrs.get("right")
        self.is_selection = node.rank == 2 and node.shape[0] == self.queries.batch  # one query in each row
        self.sees_itself = node.args[4] is node.args[5] and not self.queries.query_only
        self.is_square = self.queries.length == self.keys.length and not self.is_selection
        self.is_causal = self.band == (None, 0) and self.sees_itself and self.is_square
        takes_lengths = s.form.attention == "MultiHeadAttention" or s.form.is_for_onnxruntime_cpu or not self.keys.real
        # The fastest kernels take no mask. With all padding on the right, a causal query sees none of it.
        self.is_flush = not self.bias and (self.is_causal or (self.band == (None, None) and takes_lengths))

    def emit(self) -> Value:
        b, keys = self.b, self.keys
        query, key, value = self._grids()
        if self.is_flush:
            lengths = None if self.is_causal or not keys.real else b.Squeeze(keys.real_counts, [1])
            y = self._fused(query, key, value, lengths=lengths, is_causal=self.is_causal)
        elif None not in self.band and self.is_square and not self.bias:
            y = self._in_blocks(query, key, value)
        else:
            y = self._masked(
                query, key, value, self._mask(), 1 if self.is_selection else self.queries.length, keys.length
            )
        if self.is_selection:
            return b.Reshape(y, [-1, self.width])
        return self.queries.pack(y, self.width, self.is_flush) if self.node.args[4] else y

    def _grids(self) -> list[Value]:
        """The thirds of a merged projection are taken apart in one node."""
        parts = self.node.args[:3]
        wholes, starts, widths = zip(*map(columns_of, parts))
        sizes = [x.shape[-1] for x in parts]
        is_whole = len(set(wholes)) == 1 and wholes[0].shape[-1] == widths[0] and self.s.dtype(wholes[0]) == self.dtype
        if is_whole and [*starts, widths[0]] == [*itertools.accumulate(sizes, initial=0)]:
            return self.b.split(self._grid(wholes[0], self.keys), 2, sizes)
        return [*map(self._grid, parts, (self.queries, self.keys, self.keys))]

    def _grid(self, x: Node, tokens: Tokens) -> Value:
        if self.is_selection and tokens is self.queries:
            return self.b.Unsqueeze(self.s.read(x, self.dtype), [1])
        matrix, width, start, end = Columns.of(self.s, x, self.dtype)
        grid = tokens.unpack(matrix, width, self.b.number(0, self.dtype), self.is_flush)
        return grid if end - start == width else self.b.narrow(grid, 2, start, end)

    def _mask(self) -> Value:
        b, keys, queries = self.b, self.keys, self.queries
        positions = queries.positions if self.is_selection else b.range(queries.length)
        positions = b.Reshape(positions, [-1, 1, 1, 1] if self.is_selection else [1, 1, -1, 1])
        mask = b.constant(torch.zeros(1, 1, 1, 1))
        if bias := self.bias:
            bias = bias.args[0] if bias.op == "expand" else bias
            shape = to_rank(bias.shape, 4)
            mask = b.reshape(self.s.read(bias), shape)
            if self.is_selection and shape[2] != 1:
                rows = b.Expand(positions, [1, shape[1], 1, shape[3]])
                mask = b.GatherElements(b.Expand(mask, [queries.batch, 1, 1, 1]), rows, axis=2)
        return self._blocked(mask, in_band(b, self.node, positions, b.range(keys.length)), keys.real, [1, 2])

    def _blocked(self, mask: Value, band: Value, real: Value, new_axes: list[int]) -> Value:
        for seen in filter(None, (band, real and self.b.Unsqueeze(real, new_axes))):
            mask = self.b.Where(seen, mask, self.b.number(-math.inf))
        return mask

    def _in_blocks(self, query: Value, key: Value, value: Value) -> Value:
        """Each block of queries becomes a row of a larger batch, with the keys that it can see."""
        b, length, (left, right) = self.b, self.keys.length, map(self.node.attrs.__getitem__, ("left", "right"))
        span = sympy.Min(length, _BLOCK + left + right)
        height = sympy.Min(length, _BLOCK)
        blocks = floordiv(length + _BLOCK - 1, _BLOCK)
        starts = b.Unsqueeze(b.Mul(b.range(blocks), _BLOCK), [1])
        rows = b.Min(b.Add(starts, b.range(height)), b.size(length - 1))
        columns = b.Add(b.Min(b.Max(b.Sub(starts, left), 0), b.size(length - span)), b.range(span))
        band = in_band(b, self.node, b.Unsqueeze(rows, [2]), b.Unsqueeze(columns, [1]))
        mask = self._blocked(b.number(0), band, self.keys.real and b.Gather(self.keys.real, columns, axis=1), [2])
        mask = b.Reshape(b.Expand(mask, [self.keys.batch, 1, 1, 1]), [-1, 1, height, span])
        parts = zip((query, key, value), (rows, columns, columns), (height, span, span), self.node.args)
        query, key, value = (
            b.Reshape(b.Gather(x, at, axis=1), [-1, size, node.shape[-1]]) for x, at, size, node in parts
        )
        y = self._masked(query, key, value, mask, height, span)
        return b.narrow(b.Reshape(y, [self.keys.batch, -1, self.width]), 1, 0, length)

    def _masked(self, query: Value, key: Value, value: Value, mask: Value, queries: Size, keys: Size) -> Value:
        """A query that sees no key gives zero, where a softmax would give NaN."""
        b = self.b
        sees = b.Greater(b.ReduceMax(mask, [3]), b.number(-math.inf))
        mask = b.Max(b.Where(sees, mask, b.number(0)), b.number(BLOCKED[self.dtype]))
        mask = mask if self.dtype == torch.float32 else b.cast(mask, self.dtype)
        y = self._fused(query, key, value, b.Expand(mask, [1, 1, queries, keys]))
        if self.sees_itself and not self.bias:
            return y
        keeps = b.Transpose(b.cast(sees, self.dtype), perm=[0, 2, 1, 3])
        return b.Reshape(b.Mul(b.Reshape(y, [0, 0, self.node.attrs["heads"], -1]), keeps), [0, 0, self.width])

    def _fused(self, *parts: Value, lengths: Value = None, is_causal: bool = False) -> Value:
        """Takes a query, a key and a value as [batch, length, heads * size], and perhaps a mask."""
        b, (query, key, value, *mask), operator = self.b, parts, self.s.form.attention
        heads, key_heads, scale = (self.node.attrs[name] for name in ("heads", "key_heads", "scale"))
        if self.s.form.is_for_onnxruntime_cpu:
            options = {"q_num_heads": heads, "kv_num_heads": key_heads, "scale": scale, "is_causal": int(is_causal)}
            return b.Attention(*parts, *([None, None, None, lengths] if lengths else []), **options)
        if heads != key_heads:
            key, value = (
                b.Reshape(b.Expand(b.Reshape(x, [0, 0, key_heads, 1, -1]), [heads // key_heads, 1]), [0, 0, -1])
                for x in (key, value)
            )
        if operator == "MultiHeadAttention":
            lengths = lengths and b.cast(b.Max(lengths, 1), torch.int32)
            options = {"num_heads": heads, "scale": scale, "unidirectional": int(is_causal), "domain": MICROSOFT}
            return b.MultiHeadAttention(query, key, value, None, lengths, *mask, **options)
        query, key, value = (
            b.Transpose(b.Reshape(x, [0, 0, heads, -1]), perm=[0, 2, 1, 3]) for x in (query, key, value)
        )
        if operator == "Attention":
            y = b.Attention(query, key, value, *mask, scale=scale, is_causal=int(is_causal))
        else:
            scores = b.MatMul(b.Mul(query, b.number(scale)), b.Transpose(key, perm=[0, 1, 3, 2]))
            if is_causal:
                positions = b.range(self.keys.length)
                mask = [
                    self._blocked(b.number(0), in_band(b, self.node, b.Unsqueeze(positions, [1]), positions), None, [])
                ]
            y = b.MatMul(b.Softmax(b.Add(scores, *mask) if mask else scores, axis=-1), value)
        return b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, self.width])
