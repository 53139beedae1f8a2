"""How much each block of queries prefers each block of keys, as nodes. Attention takes the best few as its extras.

content: mean(queries of block i) . mean(keys of block j)
random: hash(head, i) * hash(head, j) mod 2 ** 24
"""

import torch

from graphopt.ir import Node, Shape, Size, build
from graphopt.ir.build import constant, elementwise, reshape
from graphopt.ir.sizes import floordiv, plain

_CODES = 2**24  # float32 holds every whole number below this
_PRIME = 2**24 - 3


def grid_of(attention: Node) -> tuple[Size, Size]:
    """The batch and the length of its keys."""
    return (attention.args[5] or attention.args[1]).shape[:2]


def is_causal(attention: Node) -> bool:
    return attention.attrs.get("right") == 0


def _blocks(attention: Node, block: int) -> Size:
    return plain(floordiv(grid_of(attention)[1] + block - 1, block))


def at_random(attention: Node, block: int, seed: int) -> Node:
    """A block's number is hashed, so a longer row keeps the preferences of a shorter one."""
    blocks, heads, random = _blocks(attention, block), attention.attrs["heads"], torch.Generator().manual_seed(seed)

    def hashed(shape: Shape) -> Node:
        x = build.arange(blocks)
        for _ in range(3):
            x = elementwise("add", x, constant(torch.randint(_PRIME, (heads, 1), generator=random)))
            x = elementwise("remainder", elementwise("mul", x, x), _PRIME)
        return reshape(x, shape)

    odd = elementwise("add", elementwise("mul", hashed((1, heads, blocks, 1)), 2), 1)
    products = elementwise("mul", odd, hashed((1, heads, 1, blocks)))
    return build.cast(elementwise("remainder", products, _CODES), torch.float32)


def by_content(attention: Node, block: int) -> Node:
    """A causal block goes by the queries of the one before it, so that no token depends on a later one.

    The block that a row does not fill has a wrong sum, which nothing reads: it is global, or else the causal last.
    """
    (batch, length), blocks, layout = grid_of(attention), _blocks(attention, block), attention.args[5]
    heads, key_heads = attention.attrs["heads"], attention.attrs["key_heads"]

    def sums(x: Node, shift: int) -> Node:
        """[batch, key heads, heads for each, blocks, size]."""
        width = x.shape[-1]
        places = elementwise("add", reshape(elementwise("mul", build.arange(blocks), block), (blocks, 1)), -shift)
        places = elementwise("maximum", elementwise("add", places, build.arange(block)), 0)
        places = elementwise("minimum", places, build.cast(length - 1, torch.int64))
        grid = build.unpack(x, _flush(layout), 0.0) if layout else x
        tokens = Node("index", (grid, (None, places)), (batch, blocks, block, width), x.dtype)
        size = attention.args[0].shape[-1] // heads
        total = reshape(build.reduce("sum", tokens, 2), (batch, blocks, key_heads, width // size // key_heads, size))
        return build.permute(total, (0, 2, 3, 1, 4))

    queries, keys = sums(attention.args[0], block * is_causal(attention)), sums(attention.args[1], 0)
    return reshape(build.matmul(queries, build.swap(keys, -1, -2)), (batch, heads, blocks, blocks))


def _flush(layout: Node) -> Node:
    """The same tokens with all padding on the right."""
    if build.number(layout.args[0]):
        return layout
    present = elementwise("logical_or", *layout.args) if layout.args[1] else layout.args[0]
    counts = build.reduce("sum", build.cast(present, torch.int64), 1)
    return build.token_layout(elementwise("lt", build.arange(layout.shape[1]), counts), None, layout.attrs["count"])
