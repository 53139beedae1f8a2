"""Slices, indexing, padding and scatters."""

import itertools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from graphopt.ir import build
from graphopt.ir.build import cast, elementwise, expand, narrow, reshape
from graphopt.ir.graph import Node
from graphopt.ir.sizes import Size, is_symbolic, plain, product
from graphopt.tracing.aten.arithmetic import clamp, where
from graphopt.tracing.aten.rules import Result, rule


def _position(index: Size, size: Size) -> Size:
    """Python's reading of a negative index."""
    return plain(index + size) if sympy.sympify(index).is_negative else index


@rule("slice")
def _slice(out: Result, x: Node, dim: int, start: Size | None, end: Size | None, step: int) -> Node:
    runs_to_the_end = step == 1 and (end is None or (not is_symbolic(end) and end >= 2**62))
    if runs_to_the_end and not (isinstance(start, int) and start >= 0):
        return narrow(x, dim, x.shape[dim] - out.shape[dim], out.shape[dim])
    first = _position(start or 0, x.shape[dim])
    return narrow(
        x, dim, first if is_symbolic(first) and out.shape[dim] == 1 else sympy.Max(first, 0), out.shape[dim], step
    )


@rule("select")
def _select(out: Result, x: Node, dim: int, index: Size) -> Node:
    return reshape(narrow(x, dim, _position(index, x.shape[dim]), 1), out.shape)


@rule("split", "split_with_sizes")
def _split(outs: list[Result], x: Node, _: Any, dim: int) -> list[Node]:
    sizes = [out.shape[dim] for out in outs]
    return [narrow(x, dim, start, size) for start, size in zip(itertools.accumulate(sizes, initial=0), sizes)]


def along(node: Node, dim: int, rank: int) -> Node:
    return reshape(node, build.resized((1,) * rank, dim % rank, node.shape[0]))


@rule("index")
def _index(out: Result, x: Node, indices: Sequence[Node | None]) -> Node:
    return Node("index", (x, tuple(indices)), out.shape, x.dtype)


@rule("index_select")
def _index_select(out: Result, x: Node, dim: int, index: Node) -> Node:
    return _index(out, x, [*[None] * (dim % x.rank), reshape(index, (product(index.shape),))])


@rule("gather")
def _gather(out: Result, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    return Node("gather", (x, dim % x.rank, index), out.shape, x.dtype)


@rule("flip")
def _flip(out: Result, x: Node, dims: Sequence[int]) -> Node:
    for dim in dims:
        backwards = elementwise("sub", cast(x.shape[dim] - 1, torch.int64), build.arange(x.shape[dim]))
        x = _index_select(out, x, dim, backwards)
    return x


@rule("repeat")
def _repeat(out: Result, x: Node, counts: Sequence[Size]) -> Node:
    shape = build.to_rank(x.shape, len(counts))
    spread = reshape(x, tuple(part for size in shape for part in (1, size)))
    return reshape(expand(spread, tuple(part for pair in zip(counts, shape) for part in pair)), out.shape)


@rule("constant_pad_nd")
def _pad(out: Result, x: Node, pads: Sequence[Size], value: float) -> Node:
    for dim, before, after in zip(reversed(range(x.rank)), pads[::2], pads[1::2]):
        cuts = [-pad if sympy.sympify(pad).is_negative else 0 for pad in (before, after)]
        sides = [
            build.full(build.resized(x.shape, dim, pad + cut), value, x.dtype)
            for pad, cut in zip((before, after), cuts)
        ]
        x = build.cat([sides[0], narrow(x, dim, cuts[0], x.shape[dim] - sum(cuts)), sides[1]], dim)
    return x


@rule("slice_scatter")
def _slice_scatter(out: Result, x: Node, part: Node, dim: int, start: Size | None, end: Size | None, step: int) -> Node:
    if part.shape == x.shape:
        return part
    dim %= x.rank
    offset = elementwise("sub", build.arange(x.shape[dim]), cast(_position(start or 0, x.shape[dim]), torch.int64))
    last = cast(part.shape[dim] - 1, torch.int64)
    source = clamp(Result(offset.shape, torch.int64), elementwise("floor_divide", offset, step), 0, last)
    is_written = elementwise("eq", elementwise("mul", source, step), offset)
    return where(out, along(is_written, dim, x.rank), _index_select(out, part, dim, source), x)


@rule("select_scatter")
def _select_scatter(out: Result, x: Node, part: Node, dim: int, index: Size) -> Node:
    return _slice_scatter(out, x, reshape(part, build.resized(x.shape, dim % x.rank, 1)), dim, index, None, 1)


@rule("index_put")
def _index_put(out: Result, x: Node, indices: Sequence[Node | None], value: Node, accumulate: bool) -> Node:
    mask = indices[0]
    if accumulate or len(indices) > 1 or mask is None or mask.dtype != torch.bool or product(value.shape) != 1:
        raise NotImplementedError("except to write one value under a mask")
    return where(out, reshape(mask, mask.shape + (1,) * (x.rank - mask.rank)), reshape(value, ()), x)
