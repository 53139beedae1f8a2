"""The layers that can be sparse, and how much a block of queries prefers each block of keys. The best are its extras.

content: mean(queries of block i) . mean(keys of block j)
random: hash(head, i) * hash(head, j) mod 2 ** 24
"""

import torch

from graphopt.ir import Graph, Node, Shape, Size, build
from graphopt.ir.blocks import Pattern
from graphopt.ir.build import constant, elementwise, reshape
from graphopt.ir.graph import named
from graphopt.ir.sizes import floordiv, plain
from graphopt.passes.base import Context

CHOICES = "random", "content"
_CODES = 2**24  # float32 holds every whole number below this
_PRIME = 2**24 - 3


def grid_of(attention: Node) -> tuple[Size, Size]:
    """The batch and the length of its keys."""
    return (attention.args[5] or attention.args[1]).shape[:2]


def is_causal(attention: Node) -> bool:
    return attention.attrs.get("right") == 0


def full_attentions(graph: Graph, context: Context, in_tiles: bool) -> dict[str, Node]:
    """Those of tokens to themselves, each under a name of its own. An extended model's are confined to tiles."""
    found = {}
    for name, node in named(graph.find("attention")).items():
        query, key, _, bias, query_layout, key_layout = node.args[:6]
        is_own = query_layout is key_layout and query.shape[:-1] == key.shape[:-1]
        is_full = node.attrs.get("left") is None and node.attrs.get("right") in (None, 0)
        if is_own and is_full and ("pattern" in node.attrs) == in_tiles:
            if bias:
                context.note(f"{node.origin}: attention stays dense, as it has a bias or computes its padding")
            else:
                found[name] = node
    return found


def own_pattern(attention: Node, pattern: Pattern) -> Pattern:
    return pattern._replace(last=0) if is_causal(attention) else pattern


def made_sparse(attention: Node, pattern: Pattern, choice: str | None, seed: int, graph: Graph) -> Node:
    liked = [preference(attention, pattern.block, choice, seed, graph)] if any(pattern.extras) else []
    attrs = {**attention.attrs, "pattern": (*own_pattern(attention, pattern),)}
    return attention.but(args=(*attention.args[:6], *liked), attrs=attrs)


def preference(attention: Node, block: int, choice: str | None, seed: int, graph: Graph) -> Node:
    layers = graph.find("attention")
    if choice == "random":
        return _at_random(attention, block, seed * len(layers) + layers.index(attention))
    return _by_content(attention, block)


def _blocks(attention: Node, block: int) -> Size:
    return plain(floordiv(grid_of(attention)[1] + block - 1, block))


def _at_random(attention: Node, block: int, seed: int) -> Node:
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


def _by_content(attention: Node, block: int) -> Node:
    """A causal block goes by the queries of the one before it, so that no token depends on a later one.

    The block that a row does not fill has a wrong sum, which nothing reads: it is global, or else the causal last.
    """
    (batch, length), blocks, layout = grid_of(attention), _blocks(attention, block), attention.args[5]
    heads, key_heads, flush = attention.attrs["heads"], attention.attrs["key_heads"], layout and _flush(layout)

    def sums(x: Node, shift: int) -> Node:
        """[batch, key heads, heads for each, blocks, size]."""
        width = x.shape[-1]
        places = elementwise("add", reshape(elementwise("mul", build.arange(blocks), block), (blocks, 1)), -shift)
        places = elementwise("maximum", elementwise("add", places, build.arange(block)), 0)
        places = elementwise("minimum", places, build.cast(length - 1, torch.int64))
        grid = build.unpack(x, flush, 0.0) if flush else x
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
