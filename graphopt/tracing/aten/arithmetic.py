"""Ops on each element, and those that only make or view a tensor."""

import functools
import math
from typing import Any

import torch

from graphopt.ir import build
from graphopt.ir.build import cast, elementwise, expand, permute, reshape
from graphopt.ir.graph import Node
from graphopt.ir.ops import COMPARISONS, ELEMENTWISE
from graphopt.ir.sizes import is_symbolic
from graphopt.tracing.aten.rules import RULES, Result, rule


def _typed(value: Any, dtype: torch.dtype) -> Any:
    """Tensors take the type, so that no later stage needs torch's promotion rules."""
    if isinstance(value, Node) or is_symbolic(value):
        return cast(value, dtype)
    return int(value) if isinstance(value, float) and not dtype.is_floating_point else value


def apply(op: str, out: Result, *args: Any) -> Node:
    return elementwise(op, *(_typed(arg, out.dtype) for arg in args), dtype=out.dtype)


def compare(op: str, out: Result, *args: Any) -> Node:
    floating = any(isinstance(arg, float) or getattr(arg, "dtype", None) == torch.float32 for arg in args)
    dtypes = {arg.dtype for arg in args if isinstance(arg, Node)}
    common = torch.float32 if floating else dtypes.pop() if len(dtypes) == 1 else torch.int64
    return elementwise(op, *(_typed(arg, common) for arg in args))


for _op in ELEMENTWISE - {"cast", "gelu_tanh", "gelu_quick", "relu_squared"}:
    RULES[_op] = functools.partial(compare if _op in COMPARISONS else apply, _op)


@rule("add")
def add(out: Result, x: Any, y: Any, alpha: float = 1, op: str = "add") -> Node:
    if out.dtype == torch.bool:
        return apply("logical_or", out, x, y)
    return apply(op, out, x, y if alpha == 1 else apply("mul", out, y, alpha) if isinstance(y, Node) else y * alpha)


@rule("div")
def divide(out: Result, x: Any, y: Any, rounding_mode: str | None = None) -> Node:
    if rounding_mode != "trunc":
        return apply("floor_divide" if rounding_mode else "div", out, x, y)
    if out.dtype.is_floating_point:
        return apply("trunc", out, apply("div", out, x, y))
    down, up = (
        apply("floor_divide", out, x, y),
        apply("neg", out, apply("floor_divide", out, apply("neg", out, x), y)),
    )
    return where(out, elementwise("lt", down, 0), up, down)


@rule("where")
def where(out: Result, condition: Node, x: Any, y: Any) -> Node:
    return elementwise("where", cast(condition, torch.bool), cast(x, out.dtype), cast(y, out.dtype))


@rule("clamp", "hardtanh")
def clamp(out: Result, x: Node, low: Any, high: Any) -> Node:
    x = x if low is None else apply("maximum", out, x, cast(low, out.dtype))
    return x if high is None else apply("minimum", out, x, cast(high, out.dtype))


@rule("elu")
def _elu(out: Result, x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    below = apply("mul", out, apply("expm1", out, apply("mul", out, x, input_scale)), alpha)
    return apply("mul", out, where(out, elementwise("gt", x, 0), x, below), scale)


@rule("round")
def _round(out: Result, x: Node, decimals: int = 0) -> Node:
    return apply("div", out, apply("round", out, apply("mul", out, x, 10.0**decimals)), 10.0**decimals)


RULES.update(
    sub=functools.partial(add, op="sub"),
    mul=lambda out, x, y: apply("logical_and" if out.dtype == torch.bool else "mul", out, x, y),
    bitwise_and=lambda out, x, y: apply("logical_and" if out.dtype == torch.bool else "bitwise_and", out, x, y),
    bitwise_or=lambda out, x, y: apply("logical_or" if out.dtype == torch.bool else "bitwise_or", out, x, y),
    bitwise_not=lambda out, x: apply("logical_not", out, x) if out.dtype == torch.bool else apply("sub", out, -1, x),
    logical_xor=lambda out, x, y: apply("ne", out, x, y),
    reciprocal=lambda out, x: apply("div", out, 1.0, x),
    gelu=lambda out, x, approximate="none": apply("gelu" if approximate == "none" else "gelu_tanh", out, x),
    leaky_relu=lambda out, x, slope: where(out, elementwise("gt", x, 0), x, apply("mul", out, x, slope)),
    log2=lambda out, x: apply("mul", out, apply("log", out, x), 1 / math.log(2)),
    log10=lambda out, x: apply("mul", out, apply("log", out, x), 1 / math.log(10)),
    sign=lambda out, x: apply("sub", out, elementwise("gt", x, 0), elementwise("lt", x, 0)),
    fmod=lambda out, x, y: apply("sub", out, x, apply("mul", out, divide(out, x, y, "trunc"), y)),
    isnan=lambda out, x: elementwise("ne", x, x),
    isinf=lambda out, x: compare("eq", out, elementwise("abs", x), math.inf),
    masked_fill=lambda out, x, mask, value: where(out, mask, value, x),
    full=lambda out, _, value, **options: build.full(out.shape, value, out.dtype),
    full_like=lambda out, _, value, **options: build.full(out.shape, value, out.dtype),
    scalar_tensor=lambda out, value, **options: cast(value, out.dtype),
    copy=lambda out, _, source, *rest: expand(cast(source, out.dtype), out.shape),
    expand=lambda out, x, *_, **options: expand(x, out.shape),
    permute=lambda out, x, order: permute(x, order),
    cat=lambda out, parts, dim: build.cat([cast(part, out.dtype) for part in parts], dim),
    embedding=lambda out, table, ids, *_: build.embedding(table, ids),
)


@rule("empty", "empty_permuted", "empty_strided")
def _empty(out: Result, *_: Any, **options: Any) -> Node:
    return build.full(out.shape, 0, out.dtype)


@rule("_to_copy", "clone", "alias", "detach", "lift_fresh_copy", "contiguous")
def _same(out: Result, x: Node, **options: Any) -> Node:
    return cast(x, out.dtype)


@rule("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
def _reshape(out: Result, x: Node, *args: Any) -> Node:
    if args and isinstance(args[0], torch.dtype):
        raise NotImplementedError("to another type")
    return reshape(x, out.shape)


@rule("arange")
def _arange(out: Result, *args: Any, **options: Any) -> Node:
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    return apply("add", out, apply("mul", out, build.arange(out.shape[0]), step), start)
