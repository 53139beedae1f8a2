"""Sums, extremes, softmax and statistics."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import sympy

from graphopt.ir import build
from graphopt.ir.build import cast, elementwise, reshape
from graphopt.ir.graph import Node
from graphopt.ir.sizes import plain, product
from graphopt.tracing.aten.arithmetic import apply, compare
from graphopt.tracing.aten.rules import RULES, Result, rule


def reduce_over(op: str, x: Node, dims: int | Sequence[int] | None) -> Node:
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    for dim in sorted((dim % x.rank for dim in dims), reverse=True) if x.rank else ():
        x = build.reduce(op, x, dim)
    return x


def _reduction(op: str, out: Result, x: Node, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return reshape(reduce_over(op, cast(x, out.dtype), dims), out.shape)


def _arg(op: str, out: Result, x: Node, dim: int | None, keepdim: bool) -> Node:
    return reshape(build.reduce(op, reshape(x, (product(x.shape),)) if dim is None else x, dim or 0), out.shape)


def _extreme(name: str, out: Any, x: Node, other: Any = None, keepdim: bool = False) -> Any:
    if isinstance(other, Node):
        return apply(f"{name}imum", out, x, other)
    if other is None:
        return _reduction(f"a{name}", out, x)
    return [_reduction(f"a{name}", out[0], x, other), _arg(f"arg{name}", out[1], x, other, keepdim)]


RULES.update(
    {op: functools.partial(_reduction, op) for op in ("sum", "mean", "prod", "amax", "amin")},
    **{op: functools.partial(_arg, op) for op in ("argmax", "argmin")},
    **{op: functools.partial(_extreme, op) for op in ("max", "min")},
    any=functools.partial(_reduction, "amax"),
    cumsum=lambda out, x, dim, dtype=None: build.along_last("cumsum", cast(x, out.dtype), dim),
)


@rule("isin")
def _isin(out: Result, x: Any, others: Any, assume_unique: bool = False, invert: bool = False) -> Node:
    x = reshape(x, (*x.shape, 1)) if isinstance(x, Node) else x
    others = reshape(others, (product(others.shape),)) if isinstance(others, Node) else others
    found = _reduction("amax", out, compare("eq", out, x, others), -1)
    return elementwise("logical_not", found) if invert else found


@rule("_softmax", "softmax")
def _softmax(out: Result, x: Node, dim: int, *_: Any) -> Node:
    return build.along_last("softmax", x, dim)


@rule("_log_softmax")
def _log_softmax(out: Result, x: Node, dim: int, *_: Any) -> Node:
    shifted = elementwise("sub", x, build.reduce("amax", x, dim))
    return elementwise("sub", shifted, elementwise("log", build.reduce("sum", elementwise("exp", shifted), dim)))


@rule("var")
def _var(out: Result, x: Node, dims: Any = None, unbiased: bool = True, keep: bool = False, **options: Any) -> Node:
    if isinstance(dims, bool):
        dims, unbiased = None, dims
    correction = int(unbiased) if options.get("correction") is None else options["correction"]
    biased = reduce_over("mean", elementwise("pow", elementwise("sub", x, reduce_over("mean", x, dims)), 2), dims)
    count = plain(sympy.cancel(sympy.sympify(product(x.shape)) / product(biased.shape)))
    return reshape(
        apply("div", out, apply("mul", out, biased, count), count - correction) if correction else biased, out.shape
    )


@rule("linalg_vector_norm")
def _vector_norm(out: Result, x: Node, order: float, dims: Any, keepdim: bool, dtype: Any = None) -> Node:
    if order == 0:
        return _reduction("sum", out, elementwise("ne", x, 0), dims)
    if math.isinf(order):
        return _reduction("amax" if order > 0 else "amin", out, elementwise("abs", x), dims)
    return elementwise("pow", _reduction("sum", out, elementwise("pow", elementwise("abs", x), order), dims), 1 / order)
