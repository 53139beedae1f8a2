"""Attention of one new token a row, over keys and values that were computed before.

A cache is a list of entries, one for each token, and a table says which belong to each row. So a cache only ever grows
at its end: rows that finish, and beams that branch, change the table and move no entry.
"""

import torch
from torch import Tensor

from graphopt.ir import build, ops
from graphopt.ir.build import elementwise, reshape
from graphopt.ir.graph import Node


@ops.define
def cached_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    own_key: Tensor | None,
    own_value: Tensor | None,
    entries: Tensor,
    counts: Tensor,
    bias: Tensor | None,
    *,
    heads: int,
    scale: float,
    left: int | None = None,
) -> Tensor:
    """A query is [rows, heads * size], a key or a value is [key heads, size], and `bias` is [heads, rows, width].

    A row sees the first `counts` of its `entries`, and then its own key; of the former, only the last `left`.
    """
    offset = torch.arange(entries.shape[1]) - counts[:, None]

    def grid(past: Tensor, own: Tensor | None) -> Tensor:
        found = past[entries].flatten(2)
        return found if own is None else found.where(offset[..., None] < 0, own.flatten(1)[:, None])

    is_seen = (offset < int(own_key is not None)) & (left is None or offset >= -left)
    mask = (torch.zeros(()) if bias is None else bias.transpose(0, 1)).where(is_seen[:, None], -torch.inf)
    parts = query[:, None], grid(keys, own_key), grid(values, own_value), mask[:, :, None]
    return ops.attention(*parts, None, None, heads=heads, key_heads=keys.shape[1], scale=scale)[:, 0]


def opened(node: Node) -> Node:
    """The same as plain attention on gathered entries, for a back end that has no kernel for it."""
    query, keys, values, own_key, own_value, entries, counts, bias = node.args
    rows, width = entries.shape
    offset = elementwise("sub", build.arange(width), reshape(counts, (rows, 1)))

    def grid(past: Node, own: Node | None) -> Node:
        found = Node("index", (past, (entries,)), (rows, width, *past.shape[1:]), past.dtype)
        found = reshape(found, (rows, width, size := past.shape[1] * past.shape[2]))
        is_past = reshape(elementwise("lt", offset, 0), (rows, width, 1))
        return elementwise("where", is_past, found, reshape(own, (rows, 1, size))) if own else found

    is_seen = elementwise("lt", offset, int(own_key is not None))
    if (left := node.attrs.get("left")) is not None:
        is_seen = elementwise("logical_and", is_seen, elementwise("ge", offset, -left))
    zero, never = (build.cast(x, torch.float32) for x in (0.0, -torch.inf))
    mask = elementwise("where", reshape(is_seen, (rows, 1, width)), build.swap(bias, 0, 1) if bias else zero, never)
    parts = reshape(query, (rows, 1, query.shape[1])), grid(keys, own_key), grid(values, own_value)
    attrs = {"heads": node.attrs["heads"], "key_heads": keys.shape[1], "scale": node.attrs["scale"]}
    args = (*parts, reshape(mask, (*mask.shape[:2], 1, width)), None, None)
    return reshape(Node("attention", args, (rows, 1, node.shape[1]), node.dtype, attrs), node.shape)
