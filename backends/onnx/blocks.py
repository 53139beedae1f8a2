"""Block-sparse attention in standard operators: a loop over blocks of queries, each of which gathers its keys."""

import math
from collections.abc import Callable

import onnx_ir as ir
import torch

from graphopt.backends.onnx.attention import BLOCKED, Columns, streams
from graphopt.backends.onnx.builder import Builder, Value, typed
from graphopt.backends.onnx.scope import Scope
from graphopt.ir import Node
from graphopt.ir.blocks import Pattern
from graphopt.ir.build import to_rank
from graphopt.ir.sizes import floordiv


def block_attention(s: Scope, node: Node, dense: Callable[[Builder], Value]) -> Value:
    """A batch with no long row goes by `dense`."""
    b, pattern, dtype = s.b, Pattern(*node.attrs["pattern"]), s.dtype(node)
    longest = b.ReduceMax(streams(s, node, b)[1].real_counts, keepdims=0)
    crossover = pattern.dense_up_to - pattern.dense_up_to % pattern.block * (node.attrs.get("right") == 0)
    result = b.choose(
        b.LessOrEqual(longest, crossover),
        lambda b: dense(b) if dtype == torch.float32 else b.cast(dense(b), torch.float32),
        lambda b: _Blocks(s, node, b).emit(),
    )
    return result if dtype == torch.float32 else b.cast(result, dtype)


class _Blocks:
    """Every row's blocks are numbered one after another, and tables have an entry for each."""

    def __init__(self, s: Scope, node: Node, b: Builder) -> None:
        self.s, self.node, self.b, self.pattern = s, node, b, Pattern(*node.attrs["pattern"])
        self.tokens, size = streams(s, node, b)[1], self.pattern.block
        self.is_causal = node.attrs.get("right") == 0
        starts = b.Mul(b.range(floordiv(self.tokens.length + size - 1, size)), size)
        found = b.NonZero(b.Less(starts, self.tokens.counts))
        self.rows, self.numbers = b.Gather(found, 0), b.Gather(found, 1)
        firsts, counts, self.lengths = (
            b.Gather(x, self.rows) for x in (self.tokens.firsts, self.tokens.counts, self.tokens.real_counts)
        )
        ranks = b.Add(b.Unsqueeze(b.Mul(self.numbers, size), [1]), b.range(size))
        self.is_present, self.is_key = b.Less(ranks, counts), b.Less(ranks, self.lengths)
        self.members = b.Add(firsts, b.Min(ranks, b.Sub(counts, 1)))
        self.positions = b.Gather(self.tokens.positions, self.members)

    def emit(self) -> Value:
        b, node, size = self.b, self.node, self.pattern.block
        self.query, self.key, self.value = map(self._table, node.args[:3], ("heads", "key_heads", "key_heads"))
        self.mask = b.Where(self.is_key, self._bias(), b.number(BLOCKED[torch.float32]))
        self.preference = self.s.read(node.args[6]) if node.args[6:] else None
        body = Builder(b)
        number, going = (typed(ir.Value(name=b.name()), dtype, []) for dtype in (torch.int64, torch.bool))
        block = typed(self._block(body, number), torch.float32, [size, node.shape[-1]])
        results = [typed(body.Identity(going), torch.bool, []), block]
        graph = ir.Graph([number, going], results, nodes=body.nodes, name=f"blocks{b.name()}")
        y = b.Loop(b.Squeeze(b.Shape(self.rows), [0]), b.number(True, torch.bool), body=graph)
        places = b.Gather(b.NonZero(b.Reshape(self.is_present, [-1])), 0)
        return b.reshape(b.Gather(b.Reshape(y, [-1, node.shape[-1]]), places), node.shape)

    def _table(self, x: Node, heads: str) -> Value:
        """[blocks, heads, tokens, size]."""
        b, (matrix, width, start, end) = self.b, Columns.of(self.s, x, torch.float32)
        matrix = matrix if end - start == width else b.narrow(matrix, 1, start, end)
        blocks = b.Reshape(b.Gather(matrix, self.members), [0, 0, self.node.attrs[heads], -1])
        return b.Transpose(blocks, perm=[0, 2, 1, 3])

    def _bias(self) -> Value:
        b, bias = self.b, self.node.args[3]
        if not bias:
            return b.number(0)
        grid = b.Expand(
            b.reshape(self.s.read(bias), to_rank(bias.shape, 4)[::3]), [self.tokens.batch, self.tokens.length]
        )
        return b.Gather(b.Reshape(grid, [-1]), self.members)

    def _block(self, b: Builder, number: Value) -> Value:
        """One block's result. Heads with the same number of extras go together."""
        pattern, (heads, key_heads) = self.pattern, (self.node.attrs[name] for name in ("heads", "key_heads"))
        own, length = b.Gather(self.numbers, number), b.Squeeze(b.Gather(self.lengths, number), [0])
        first_block, count = b.Sub(number, own), b.Max(b.Div(b.Add(length, pattern.block - 1), pattern.block), 1)
        own = b.Min(own, b.Sub(count, 1))
        end, reach = (b.Add(own, 1), b.Mul(b.Add(own, 1), pattern.block)) if self.is_causal else (count, length)

        def is_outer(block: Value) -> Value:
            return b.Or(b.Less(block, pattern.first), b.GreaterOrEqual(block, b.Sub(end, pattern.last)))

        blocks, is_global = b.Range(0, end, 1), b.Or(b.LessOrEqual(reach, pattern.dense_up_to), is_outer(own))
        always = b.Or(b.Or(is_global, is_outer(blocks)), b.LessOrEqual(b.Abs(b.Sub(blocks, own)), pattern.window))
        liked = b.constant(torch.zeros(heads, 1))
        if self.preference:
            row = b.Gather(self.rows, number) if self.node.args[6].shape[0] != 1 else b.number(0, torch.int64)
            row, own_, end_ = (b.Unsqueeze(x, [0]) for x in (row, own, end))
            liked = b.Slice(self.preference, [row, own_, 0], [b.Add(row, 1), b.Add(own_, 1), end_], [0, 2, 3])
            liked = b.Reshape(liked, [heads, -1])
        liked, fixed = b.Where(always, b.number(math.inf), liked), b.ReduceSum(b.cast(always, torch.int64))
        weight = b.Where(is_global, b.number(0), b.number(math.log(pattern.first_weight)))
        query = b.Mul(b.Gather(self.query, number), b.number(self.node.attrs["scale"]))
        groups = {x: [head for head in range(heads) if pattern.extras[head] == x] for x in pattern.extras}
        results = []
        for extras, group in groups.items():
            chosen = b.top_k(b.Gather(liked, group), b.Min(b.Add(fixed, extras), end))
            entries, owners = b.Add(chosen, first_block), torch.tensor(group)[:, None] * key_heads // heads
            mask = b.Gather(self.mask, entries)
            if pattern.first_weight != 1:
                mask = b.Add(mask, b.Unsqueeze(b.Where(b.Equal(chosen, 0), weight, b.number(0)), [2]))
            places = b.Add(b.Mul(entries, key_heads), owners)
            results.append(self._attend(b, b.Gather(query, group), places, self._masked(b, mask, entries, number)))
        order = torch.tensor([head for group in groups.values() for head in group]).argsort()
        y = b.Gather(b.Concat(*results, axis=0), order) if len(results) > 1 else results[0]
        y = b.Reshape(b.Transpose(y, perm=[1, 0, 2]), [0, -1])
        if not self.tokens.query_only:
            return y
        sees = b.Greater(length, 0)
        if self.is_causal:
            first_key = b.Gather(b.Gather(self.positions, first_block), 0)
            sees = b.And(sees, b.Unsqueeze(b.GreaterOrEqual(b.Gather(self.positions, number), first_key), [1]))
        return b.Mul(y, b.cast(sees, torch.float32))

    def _masked(self, b: Builder, mask: Value, entries: Value, number: Value) -> Value:
        mask = b.Reshape(mask, [0, 1, -1])
        if not self.is_causal:
            return mask
        keys = b.Reshape(b.Gather(self.positions, entries), [0, 1, -1])
        is_past = b.LessOrEqual(keys, b.Unsqueeze(b.Gather(self.positions, number), [1]))
        return b.Where(is_past, mask, b.number(BLOCKED[torch.float32]))

    def _attend(self, b: Builder, query: Value, places: Value, mask: Value) -> Value:
        sizes = (x.shape[-1] // self.node.attrs["key_heads"] for x in self.node.args[1:3])
        key, value = (
            b.Reshape(b.Gather(self.b.Reshape(table, [-1, self.pattern.block, size]), places), [0, -1, size])
            for table, size in zip((self.key, self.value), sizes)
        )
        return b.MatMul(b.Softmax(b.Add(b.MatMul(query, b.Transpose(key, perm=[0, 2, 1])), mask), axis=-1), value)
