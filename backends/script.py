"""TVMScript's builder, in a form that reads like the code it makes.

`for i in loop(n)` and `with when(c)` make a loop and a branch in the kernel; Python's own `for` and `if` run as the
kernel is built, and so unroll and specialise it. Integers are 64-bit.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

type Expr = Any  # a TIR expression or a Python number; TVM has no types
type Function = Any

ROUNDER = 1.5 * 2**23  # adding this to a float32 leaves the nearest integer in the low bits


def kind(x: Expr) -> str:
    return str(x.ty.dtype).partition("x")[0]


def lanes(x: Expr) -> int:
    return x.ty.dtype.lanes


def vector_type(dtype: str, count: int) -> str:
    return dtype if count == 1 else f"{dtype}x{count}"


def integer(x: Expr) -> Expr:
    return tirx.const(x, "int64") if isinstance(x, int) else cast(x, "int64")


def real(x: float, count: int = 1) -> Expr:
    return splat(tirx.const(float(x), "float32"), count)  # TVM takes a NumPy scalar for a tensor


def let(x: Expr) -> Expr:
    """Computes `x` here, once. Not by `T.Bind`: TVM's analyser expands those, which takes exponential time."""
    return x if isinstance(x, int | float) else Variable(x).value


def cast(x: Expr, dtype: str) -> Expr:
    return x if kind(x) == dtype else T.Cast(vector_type(dtype, lanes(x)), x)


def splat(x: Expr, count: int) -> Expr:
    return x if lanes(x) == count else T.Broadcast(x, count)


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    yes, no = (integer(x) if isinstance(x, int) else x for x in (yes, no))
    count = max(map(lanes, (condition, yes, no)))
    return T.Select(splat(condition, count), splat(yes, count), splat(no, count))


def equal(x: Expr, y: Expr) -> Expr:
    return tirx.all(x >= y, x <= y)


def least(x: Expr, y: Expr) -> Expr:
    """On a CPU, `y` if either is NaN."""
    return min(x, y) if isinstance(x, int) and isinstance(y, int) else T.min(x, y)


def most(x: Expr, y: Expr) -> Expr:
    return max(x, y) if isinstance(x, int) and isinstance(y, int) else T.max(x, y)


def divide(x: Expr, y: Expr) -> Expr:
    """For integers that are not negative."""
    return x // y if isinstance(x, int) and isinstance(y, int) else T.truncdiv(x, y)


def divide_up(x: Expr, y: Expr) -> Expr:
    return divide(x + (y - 1), y)


def pure(name: str, dtype: str, *args: Expr) -> Expr:
    return T.call_pure_extern(dtype, name, *args)


def loop(start: Expr, stop: Expr = None) -> Iterator[Expr]:
    start, stop = (0, start) if stop is None else (start, stop)
    with T.serial(integer(start), integer(stop)) as counter:
        yield counter


@contextlib.contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def repeat_while(condition: Expr) -> Any:
    return T.While(condition)


class Variable:
    """A value in a register."""

    def __init__(self, value: Expr) -> None:
        value = integer(value) if isinstance(value, int) else value
        on_stack = {"disable_lower_builtin": True}
        self._cell = T.alloc_buffer((1,), str(value.ty.dtype), scope="local", layout=None, annotations=on_stack)
        self.value = value

    @property
    def value(self) -> Expr:
        return self._cell[0]

    @value.setter
    def value(self, value: Expr) -> None:
        T.buffer_store(self._cell, integer(value) if isinstance(value, int) else value, [0])
