"""Block-sparse attention: which blocks of keys each block of queries sees."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Pattern(NamedTuple):
    """Blocks count a row's real tokens from its first, so padding never moves them.

    The first and last blocks are global: all see them, and they see all. Any other block also sees its window and, of
    the rest, the extra blocks that it prefers; ties go to the earlier. Causal attention has no last blocks, and takes
    its extras from the past.
    """

    block: int  # tokens
    extras: tuple[int, ...]  # blocks, for each head
    window: int = 1  # blocks on each side
    first: int = 1
    last: int = 1
    dense_up_to: int = 0  # tokens; a row no longer than this, or this much of a causal one, sees everything
    first_weight: float = 1.0  # how many times block 0 counts for a block that is not global


EVERY = 2**20  # so many extras make a head dense


class Sight(NamedTuple):
    """Each broadcasts to [batch, 1, query blocks, key blocks]."""

    is_global: Tensor
    always: Tensor
    optional: Tensor


def sight(pattern: Pattern, lengths: Tensor, blocks: int, is_causal: bool) -> Sight:
    """For rows of `lengths` real tokens. A query past the last of those sees what that one does."""
    lengths, key = lengths.reshape(-1, 1, 1, 1), torch.arange(blocks)
    count = -(-lengths // pattern.block)
    query = torch.minimum(key[:, None], count - 1)
    end, reach = (query + 1, (query + 1) * pattern.block) if is_causal else (count, lengths)
    is_global = (reach <= pattern.dense_up_to) | (query < pattern.first) | (query >= end - pattern.last)
    always = is_global | (key < pattern.first) | (key >= end - pattern.last) | ((key - query).abs() <= pattern.window)
    return Sight(is_global, always & (key < end), ~always & (key < end))


def turns(seen: Sight, preference: Tensor) -> Tensor:
    """How many extras it takes to see each block: 0 for one that is always seen, and more than `EVERY` for none."""
    order = preference.where(seen.optional, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    return torch.where(seen.optional, order.argsort(-1) + 1, torch.where(seen.always, 0, EVERY + 1))


def in_blocks(x: Tensor, block: int) -> Tensor:
    """[..., length, size] -> [..., blocks, block, size]."""
    return F.pad(x, (0, 0, 0, -x.shape[-2] % block)).unflatten(-2, (-1, block))


def attend(
    parts: list[Tensor],
    key_bias: Tensor,
    lengths: Tensor,
    preference: Tensor | None,
    pattern: Pattern,
    scale: float,
    ends: Tensor | None,
) -> Tensor:
    """A query, a key and a value as [batch, heads, length, size], with each row's real tokens first.

    If it is causal, `ends` is [batch, length, 1], and counts the keys that are not after each query.
    """
    (batch, heads, length, _), size = parts[0].shape, pattern.block
    if parts[0].is_meta:
        return parts[0].new_empty(batch, heads, length, parts[2].shape[-1])
    key_bias = key_bias.where(torch.arange(length) < lengths[:, None], -torch.inf)
    key_bias = F.pad(key_bias, (0, -length % size), value=-torch.inf).unflatten(1, (-1, size))
    query, key, value = (in_blocks(x, size) for x in parts)
    seen = sight(pattern, lengths, query.shape[2], ends is not None)
    waits = turns(seen, torch.zeros(()) if preference is None else preference)
    chosen = waits <= torch.tensor(pattern.extras)[:, None, None]
    rows, key_heads = torch.arange(batch)[:, None, None], (torch.arange(heads) * key.shape[1] // heads)[:, None]
    results = []
    for number, (queries, wanted) in enumerate(zip(query.unbind(2), chosen.unbind(2))):
        blocks = wanted.argsort(dim=-1, descending=True, stable=True)[..., : max(int(wanted.sum(-1).max()), 1)]
        is_repeated = (blocks == 0) & ~seen.is_global[:, :, number]
        weights = torch.where(is_repeated, pattern.first_weight, 1.0) * wanted.gather(-1, blocks)
        mask = (key_bias[rows, blocks] + weights.log()[..., None]).flatten(2)[:, :, None]
        if ends is not None:
            keys = (blocks[..., None] * size + torch.arange(size)).flatten(2)[:, :, None]
            mask = mask.where(keys < in_blocks(ends, size)[:, None, number], -torch.inf)
        own_keys, own_values = (x[rows, key_heads, blocks].flatten(2, 3) for x in (key, value))
        results.append(F.scaled_dot_product_attention(queries, own_keys, own_values, mask, scale=scale))
    return torch.cat(results, 2)[:, :, :length]
