"""Sizes: plain integers, or sympy expressions over positive symbols such as `batch` and `length`."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy

from graphopt.runtime.formulas import FUNCTIONS

type Size = Any  # int | sympy.Expr; sympy has no types
type Shape = tuple[Size, ...]


class floordiv(sympy.Function):
    """Integer division. Its name is its spelling in saved folders."""

    is_integer = True

    @classmethod
    def eval(cls, top: Size, bottom: Size) -> Size | None:
        if top.is_Integer and bottom.is_Integer:
            return top // bottom
        return quotient(top, bottom)


def symbol(name: str) -> Size:
    return sympy.Symbol(name, integer=True, positive=True)


def is_symbolic(value: object) -> bool:
    return isinstance(value, sympy.Expr)


def plain(size: Size) -> Size:
    """The size as an `int` if it is a number."""
    return int(size) if is_symbolic(size) and size.is_Integer else size


def is_static(shape: Iterable[Size]) -> bool:
    return not any(map(is_symbolic, shape))


def product(shape: Iterable[Size]) -> Size:
    return plain(math.prod(shape))


@functools.lru_cache(4096)
def quotient(top: Size, bottom: Size) -> Size | None:
    """`top / bottom` if that is whole for every value of the symbols."""
    ratio = sympy.sympify(top) / bottom
    ratio = sympy.cancel(ratio) if ratio.has(sympy.Add) else ratio
    return plain(ratio) if ratio.is_integer else None


def same(left: Size, right: Size) -> bool:
    return left == right or sympy.expand(left - right) == 0


def symbols_in(sizes: Iterable[Any]) -> list[Size]:
    return sorted({found for size in sizes if is_symbolic(size) for found in size.free_symbols}, key=str)


def compute(size: Size, values: Mapping[Size, Any], functions: Mapping[str, Callable[..., Any]] = FUNCTIONS) -> Any:
    """The size's value, in whatever arithmetic `values` and `functions` bring."""
    size = plain(size)
    if not is_symbolic(size):
        return size
    if size.is_Symbol:
        return values[size]
    parts = [compute(part, values, functions) for part in size.args]
    if size.is_Pow:
        return functools.reduce(operator.mul, [parts[0]] * parts[1])
    combine = operator.add if size.is_Add else operator.mul if size.is_Mul else functions[type(size).__name__]
    return functools.reduce(combine, parts)


def parse(text: str, names: Iterable[str]) -> Size:
    """The inverse of `str`."""
    return plain(sympy.parse_expr(text, {"floordiv": floordiv, **{name: symbol(name) for name in names}}))
