"""Norms, products, attention, convolutions and pools."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from graphopt.ir import build
from graphopt.ir.build import cast, elementwise, expand, permute, reshape
from graphopt.ir.graph import Node
from graphopt.ir.sizes import Shape, is_static, product
from graphopt.tracing.aten.arithmetic import add, apply, divide, where
from graphopt.tracing.aten.movement import along
from graphopt.tracing.aten.reductions import reduce_over
from graphopt.tracing.aten.rules import Result, rule

_WIDE_GROUP = 16  # a convolution's group with so many outputs fills a matmul's panel, and becomes a linear


def _norm(x: Node, axes: Shape, weight: Node | None, bias: Node | None, eps: float, centred: bool) -> Node:
    rows = reshape(x, (*x.shape[: x.rank - len(axes)], product(axes)))
    weight, bias = (part and reshape(part, rows.shape[-1:]) for part in (weight, bias))
    if is_static(axes):
        return reshape(build.norm(rows, weight, bias, eps, centred), x.shape)
    rows = elementwise("sub", rows, build.reduce("mean", rows, -1)) if centred else rows  # the kernel's width is fixed
    variance = build.reduce("mean", elementwise("pow", rows, 2), -1)
    return reshape(elementwise("mul", rows, elementwise("rsqrt", elementwise("add", variance, eps))), x.shape)


def _per_channel(x: Node, weight: Node | None, bias: Node | None) -> Node:
    x = elementwise("mul", x, along(weight, 1, x.rank)) if weight else x
    return elementwise("add", x, along(bias, 1, x.rank)) if bias else x


@rule("layer_norm")
def _layer_norm(out: Result, x: Node, axes: Shape, weight: Node | None, bias: Node | None, eps: float, _: bool) -> Node:
    return _norm(x, axes, weight, bias, eps, centred=True)


@rule("rms_norm")
def _rms_norm(out: Result, x: Node, axes: Shape, weight: Node | None, eps: float | None) -> Node:
    return _norm(x, axes, weight, None, torch.finfo(torch.float32).eps if eps is None else eps, centred=False)


@rule("group_norm")
def _group_norm(out: Result, x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float, _: bool) -> Node:
    """Channels stay last, as a convolution leaves them. A group's statistics become its channels' scale and shift."""
    x = _channels_last(x)

    def group_mean(y: Node) -> Node:
        y = reduce_over("mean", y, range(1, x.rank - 1)) if x.rank > 2 else y
        grouped = reshape(y, (x.shape[0], groups, x.shape[-1] // groups))
        return reshape(expand(build.reduce("mean", grouped, -1), grouped.shape), y.shape)

    mean = group_mean(x)
    scale = elementwise(
        "rsqrt", elementwise("add", group_mean(elementwise("pow", elementwise("sub", x, mean), 2)), eps)
    )
    scale = elementwise("mul", scale, weight) if weight else scale
    shift = elementwise("sub", bias or 0.0, elementwise("mul", mean, scale))
    return _channels_first(elementwise("add", elementwise("mul", x, scale), shift), out)


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(_: Any, x: Node, weight: Node, bias: Node, mean: Node, var: Node, *rest: float) -> list[Node]:
    scale = elementwise("rsqrt", elementwise("add", var, rest[-1]))
    scale = elementwise("mul", scale, weight) if weight else scale
    return [_per_channel(x, scale, elementwise("sub", bias or 0.0, elementwise("mul", mean, scale)))]


@rule("matmul", "mm", "bmm")
def _matmul(out: Result, x: Node, y: Node) -> Node:
    x = reshape(x, (1, *x.shape)) if x.rank == 1 else x
    return reshape(build.matmul(x, reshape(y, (*y.shape, 1)) if y.rank == 1 else y), out.shape)


@rule("addmm", "baddbmm")
def _addmm(out: Result, bias: Node, x: Node, y: Node, beta: float = 1, alpha: float = 1) -> Node:
    if beta == alpha == 1 and x.rank == 2 and bias.shape == out.shape[-1:]:
        return _linear(out, x, build.swap(y, 0, 1), bias)
    scaled = apply("mul", out, _matmul(out, x, y), alpha)
    return add(out, scaled, bias, beta) if beta else scaled


@rule("linear")
def _linear(out: Result, x: Node, weight: Node, bias: Node | None) -> Node:
    y = _matmul(out, x, build.swap(weight, 0, -1))
    if y.op == "linear" and bias and bias.shape == y.shape[-1:] and build.is_fixed(bias):
        return build.linear(y.args[0], y.args[1], bias)
    return elementwise("add", y, bias) if bias else y


@rule("scaled_dot_product_attention")
def _attention(
    out: Result, query: Node, key: Node, value: Node, mask: Node | None, dropout: float, causal: bool, **options: Any
) -> Node:
    if dropout or not is_static(query.shape[-1:]):
        raise NotImplementedError("with dropout or a varying head size")
    if mask and mask.dtype == torch.bool:
        mask = where(out, mask, 0.0, -math.inf)

    def with_heads(x: Node) -> Node:
        if len(out.shape) > 4:  # the leading axes become one batch
            inner = build.to_rank(x.shape, 3)[-3:]
            return reshape(expand(x, out.shape[:-3] + inner), (product(out.shape[:-3]), *inner))
        return reshape(x, (x.shape[0], 1, *x.shape[1:]) if query.rank == x.rank == 3 else build.to_rank(x.shape, 4))

    parts = [with_heads(x) for x in (query, key, value)]
    batch = build.broadcast_shape([x.shape[:1] for x in parts])
    scale = query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]
    band = {"right": 0} if causal else {}
    query, key, value = (expand(x, batch + x.shape[1:]) for x in parts)
    result = build.attention(query, key, value, mask and with_heads(mask), scale, **band)
    return reshape(result, out.shape)


def _windows(x: Node, places: Shape, kernel: Sequence[int], *spacing: Sequence[int], fill: float = 0.0) -> Node:
    """[batch, *places, *kernel, channels]. `spacing` is the stride, the dilation and the padding."""
    kernel, stride, dilation, padding = (tuple(part) * (len(places) // len(part)) for part in (kernel, *spacing))
    attrs = {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": padding, "fill": fill}
    x, shape = _channels_last(x), (x.shape[0], *places, *kernel, x.shape[1])
    return (
        reshape(x, shape)
        if {*kernel, *stride} == {1} and not any(padding)
        else Node("windows", (x,), shape, x.dtype, attrs)
    )


def _channels_last(x: Node) -> Node:
    return permute(x, (0, *range(2, x.rank), 1))


def _with_channels(x: Node, start: int, count: int) -> Node:
    """They are taken where channels are last, so that the permutations on each side can cancel."""
    return permute(build.narrow(_channels_last(x), -1, start, count), (0, x.rank - 1, *range(1, x.rank - 1)))


def _channels_first(x: Node, out: Result) -> Node:
    rank = len(out.shape)
    return permute(reshape(x, (out.shape[0], *out.shape[2:], out.shape[1])), (0, rank - 1, *range(1, rank - 1)))


@rule("convolution")
def _convolution(out: Result, x: Node, weight: Node, bias: Node | None, *options: Any) -> Node:
    stride, padding, dilation, transposed, _, groups = options
    if transposed:
        raise NotImplementedError("when transposed")
    lead, taps, (width, depth) = (out.shape[0], *out.shape[2:]), product(weight.shape[2:]), weight.shape[:2]
    weight, kernel = reshape(_channels_last(weight), (width, taps * depth)), weight.shape[2:]

    def windows(x: Node) -> Node:
        return _windows(x, out.shape[2:], kernel, stride, dilation, padding)

    def one_group(number: int) -> Node:
        patches = windows(_with_channels(x, number * depth, depth))
        own = build.narrow(weight, 0, number * width // groups, width // groups)
        return build.matmul(reshape(patches, (*lead, taps * depth)), build.swap(own, 0, 1))

    if groups == 1 or min(width // groups, taps * depth) >= _WIDE_GROUP:
        y = build.cat([*map(one_group, range(groups))], -1)
    else:
        weight = permute(reshape(weight, (groups, width // groups, taps, depth)), (2, 3, 1, 0))
        patches = build.swap(reshape(windows(x), (*lead, taps, groups, 1, depth)), -1, -3)
        y = reduce_over("sum", elementwise("mul", patches, weight), [-4, -3] if depth > 1 else [-4])
        y = reshape(build.swap(y, -1, -2), (*lead, width))
    return _channels_first(elementwise("add", y, bias) if bias else y, out)


def _pool(op: str, out: Result, x: Node, kernel: Sequence[int], *spacing: Sequence[int], fill: float = 0.0) -> Node:
    patches = _windows(x, out.shape[2:], kernel, *spacing, fill=fill)
    return _channels_first(reduce_over(op, patches, range(x.rank - 1, patches.rank - 1)), out)


@rule("max_pool2d_with_indices")
def _max_pool(outs: list[Result], x: Node, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Any:
    if ceil or x.rank != 4:
        raise NotImplementedError("with ceil_mode or without a batch")
    return [_pool("amax", outs[0], x, kernel, stride or kernel, dilation, padding, fill=-math.inf)]


@rule("avg_pool2d")
def _avg_pool(out: Result, x: Node, kernel: Any, stride: Any, padding: Any, ceil: bool, padded: bool, by: Any) -> Node:
    if ceil or by or x.rank != 4:
        raise NotImplementedError("with ceil_mode, a divisor or no batch")
    mean = functools.partial(_pool, "mean", out)
    spacing = kernel, stride or kernel, [1], padding
    return (
        mean(x, *spacing) if padded else divide(out, mean(x, *spacing), mean(build.full(x.shape, 1, x.dtype), *spacing))
    )


@rule("_adaptive_avg_pool2d")
def _adaptive_avg_pool(out: Result, x: Node, _: Any) -> Node:
    """Along each axis, a product with a matrix of shares. Input i is in output o if their intervals overlap."""
    for axis in (-1, -2):
        before, after = (cast(shape[axis], torch.int64) for shape in (x.shape, out.shape))
        inputs = elementwise("mul", reshape(build.arange(x.shape[axis]), (x.shape[axis], 1)), after)
        gap = elementwise("sub", inputs, elementwise("mul", build.arange(out.shape[axis]), before))
        overlaps = elementwise(
            "logical_and", elementwise("lt", gap, before), elementwise("lt", elementwise("neg", gap), after)
        )
        shares = elementwise("div", overlaps := cast(overlaps, x.dtype), build.reduce("sum", overlaps, 0))
        x = build.swap(build.matmul(build.swap(x, axis, -1), shares), axis, -1)
    return x
