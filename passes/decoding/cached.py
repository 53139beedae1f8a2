"""The two graphs that generate with a cache. Neither changes an input: each gives the entries to append.

start:  the prompts, and any encoder -> the last token's scores, the entries of every token and of the encoder's
step:   one token a row, and the cache -> its scores, its entries
"""

import functools
import itertools
from collections.abc import Iterator

import torch

from graphopt.ir import Graph, Node, build
from graphopt.ir.build import elementwise, placeholder, reshape
from graphopt.ir.graph import inherit
from graphopt.ir.sizes import symbol
from graphopt.ir.text import dtype_name
from graphopt.passes.decoding.stream import Stream
from graphopt.passes.selection import push_selection
from graphopt.runtime.generating.roles import Pool, Pools

_ROWS, _WIDTH = symbol("rows"), symbol("width")


def cached_graphs(stream: Stream, bits: int) -> tuple[dict[str, Graph], Pools]:
    """The cache holds float32, or 8 bits with a range for each head of each token."""
    own, source = (
        [part for node in nodes for x in node.args[1:3] for part in _entry(node, x, bits)]
        for nodes in (stream.own, stream.cross)
    )
    pools = Pools(*([Pool(dtype_name(x.dtype), [*x.shape[1:]]) for x in xs] for xs in (own, source)))
    return {"start": _start(stream, [*own, *source]), "step": _step(stream, own, source, bits)}, pools


def _entry(attention: Node, x: Node, bits: int) -> list[Node]:
    heads = attention.attrs["key_heads"]
    x = reshape(x, (x.shape[0], heads, x.shape[1] // heads))
    bounds = Node("minmax", (x,), (*x.shape[:2], 2), x.dtype)
    parts = [Node("quantize", (x, bounds), x.shape, torch.uint8, {"bits": 8}), bounds] if bits == 8 else [x]
    return [inherit(part, f"{attention.origin}.cache") for part in parts]


def _read(parts: Iterator[Node]) -> Node:
    if (first := next(parts)).dtype != torch.uint8:
        return first
    return Node("dequantize", (first, next(parts)), first.shape, torch.float32, {"bits": 8})


def _start(stream: Stream, entries: list[Node]) -> Graph:
    """Its outputs are the scores, each row's count of entries for itself and for any encoder, and the entries."""
    last = placeholder("last position", (stream.batch,), torch.int64)
    is_last = elementwise("eq", build.arange(stream.length), reshape(last, (stream.batch, 1)))
    few = build.token_layout(is_last, None, stream.batch)
    scores = build.pack(build.unpack(stream.scores, stream.layout, 0.0), few)
    layouts = [stream.layout, *([stream.source_layout] if stream.cross else [])]
    counts = [build.reduce("sum", build.cast(layout.args[0], torch.int64), 1) for layout in layouts]
    graph = Graph((*stream.graph.inputs, last), (scores, *counts, *entries), stream.graph.limits)
    return push_selection(graph, [scores], stream.layout, few)


def _step(stream: Stream, own: list[Node], source: list[Node], bits: int) -> Graph:
    def pools(name: str, entries: list[Node]) -> list[Node]:
        capacity = symbol(f"{name}_capacity")
        return [placeholder(f"{name} pool {n}", (capacity, *x.shape[1:]), x.dtype) for n, x in enumerate(entries)]

    def table(name: str, width: object) -> list[Node]:
        entries = placeholder(f"{name} entries", (_ROWS, width), torch.int32)
        return [entries, placeholder(f"{name} counts", (_ROWS,), torch.int64)]

    own_pools, source_pools, own_table = pools("own", own), pools("source", source), table("own", _WIDTH)
    source_table = table("source", symbol("source_width")) if source else []
    unread, added = {True: iter(own_pools), False: iter(source_pools)}, list[Node]()

    @functools.cache
    def whole(bias: Node, heads: int) -> Node:
        return build.expand(reshape(bias, bias.shape[1:]), (heads, _ROWS, _WIDTH))

    def attend(node: Node, query: Node, key: Node | None, value: Node | None, bias: Node | None) -> Node:
        past = [_read(unread[bool(key)]) for _ in range(2)]
        new = [_entry(node, x, bits) if x else [] for x in (key, value)]
        added.extend(itertools.chain(*new))
        bias = bias and whole(bias, node.attrs["heads"])
        args = query, *past, *(_read(iter(x)) if x else None for x in new), *(own_table if key else source_table), bias
        attrs = {name: node.attrs[name] for name in ("heads", "scale", "left") if name in node.attrs}
        return Node("cached_attention", args, (_ROWS, node.shape[1]), node.dtype, attrs)

    given = {name: placeholder(name, (_ROWS,), stream.inputs[name].dtype) for name in stream.roles.carried}
    scores = stream.rebuilt(own_table[1], given, attend, _WIDTH)
    return Graph((*given.values(), *own_table, *source_table, *own_pools, *source_pools), (scores, *added))
