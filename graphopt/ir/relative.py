"""Scores between tokens and their distances, which DeBERTa adds to attention's own.

    relative_scores(q, k, A, B)[i, j] = q[i] . A[L + j - i] + k[j] . B[L + i - j]          for each head

Queries and keys are [batch, L, heads * size], the tables [2 L, heads * size], and the result [batch, heads, L, L].
"""

from collections.abc import Callable

from torch import Tensor

from graphopt.ir import build
from graphopt.ir.build import narrow, permute, reshape, swap
from graphopt.ir.graph import Node
from graphopt.ir.ops import define


@define
def relative_scores(query: Tensor, key: Tensor, query_table: Tensor, key_table: Tensor, *, heads: int) -> Tensor:
    length = query.shape[1]

    def scores(x: Tensor, table: Tensor) -> Tensor:
        every = x.unflatten(2, (heads, -1)).transpose(1, 2) @ table.unflatten(1, (heads, -1)).permute(1, 2, 0)
        return every.flatten(2)[..., length:].unflatten(2, (length, -1))[..., :length]

    return scores(query, query_table) + scores(key, key_table).mT


def opened(node: Node, multiply: Callable[[Node, Node], Node] = build.matmul) -> Node:
    """In plain ops. Each token meets every distance; read in rows that are one shorter, those line up by position."""
    batch, heads, length, _ = node.shape

    def scores(x: Node, table: Node) -> Node:
        size = x.shape[2] // heads
        x, table = reshape(x, (batch, length, heads, size)), reshape(table, (2 * length, heads, size))
        every = reshape(multiply(swap(x, 1, 2), permute(table, (1, 2, 0))), (batch, heads, 2 * length * length))
        rows = reshape(narrow(every, 2, length, length * (2 * length - 1)), (batch, heads, length, 2 * length - 1))
        return narrow(rows, 3, 0, length)

    return build.elementwise("add", scores(*node.args[::2]), swap(scores(*node.args[1::2]), 2, 3))


def is_own_bias(attention: Node, scores: Node) -> bool:
    """Whether the scores are of the attention's own queries and keys, however those are packed."""
    return all(_tokens(x) is _tokens(y) for x, y in zip(attention.args[:2], scores.args))


def _tokens(x: Node) -> Node:
    return _tokens(x.args[0]) if x.op in ("pack", "unpack") else x
