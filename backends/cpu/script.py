"""TVMScript's builder, in a form that reads like the code it makes.

`for i in loop(n)` and `with when(c)` make a loop and a branch in the kernel; Python's own `for` and `if` run as the
kernel is built, and so unroll and specialise it. Integers are 64-bit.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

Expr: TypeAlias = Any  # a TIR expression or a Python number; TVM has no types
Function: TypeAlias = Any

_UNBOUNDED = tirx.const(1 << 60, "int64")


def function(name: str, arguments: int, body: Callable[..., None], imports: str = "") -> Function:
    """A C function of integers. `imports` is LLVM IR for what TVM has no word for."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        args = [T.arg(f"arg{number}", tirx.Var(f"arg{number}", "int64")) for number in range(arguments)]
        with T.attr(0, "pragma_import_llvm", imports) if imports else contextlib.nullcontext():
            body(*args)
    return builder.get().with_attr({"global_symbol": name, "tirx.noalias": True})


def kind(x: Expr) -> str:
    return str(x.ty.dtype).partition("x")[0]


def lanes(x: Expr) -> int:
    return x.ty.dtype.lanes


def vector_type(dtype: str, count: int) -> str:
    return dtype if count == 1 else f"{dtype}x{count}"


def integer(x: Expr) -> Expr:
    return tirx.const(x, "int64") if isinstance(x, int) else cast(x, "int64")


def real(x: float, count: int = 1) -> Expr:
    return splat(tirx.const(x, "float32"), count)


def like(x: Expr, value: int) -> Expr:
    """A constant of `x`'s type. A bare Python integer would widen a narrow one."""
    return splat(tirx.const(value, kind(x)), lanes(x))


def let(x: Expr) -> Expr:
    """Computes `x` here, once. Not by `T.Bind`: TVM's analyser expands those, which takes exponential time."""
    return x if isinstance(x, int | float) else Variable(x).value


def cast(x: Expr, dtype: str) -> Expr:
    return x if kind(x) == dtype else T.Cast(vector_type(dtype, lanes(x)), x)


def bits(x: Expr, dtype: str) -> Expr:
    """The same bits as another type, in as many lanes as they fill."""
    count = lanes(x) * x.ty.dtype.bits // tvm.DataType(dtype).bits
    return x if kind(x) == dtype else T.reinterpret(vector_type(dtype, count), x)


def splat(x: Expr, count: int) -> Expr:
    return x if lanes(x) == count else T.Broadcast(x, count)


def ramp(start: Expr, count: int) -> Expr:
    return T.ramp(start, tirx.const(1, kind(start)), count)


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    yes, no = (integer(x) if isinstance(x, int) else x for x in (yes, no))
    count = max(map(lanes, (condition, yes, no)))
    return T.Select(splat(condition, count), splat(yes, count), splat(no, count))


def equal(x: Expr, y: Expr) -> Expr:
    return tirx.all(x >= y, x <= y)


def least(x: Expr, y: Expr) -> Expr:
    """`y` if either is NaN."""
    return min(x, y) if isinstance(x, int) and isinstance(y, int) else T.min(x, y)


def most(x: Expr, y: Expr) -> Expr:
    return max(x, y) if isinstance(x, int) and isinstance(y, int) else T.max(x, y)


def divide(x: Expr, y: Expr) -> Expr:
    """For integers that are not negative."""
    return x // y if isinstance(x, int) and isinstance(y, int) else T.truncdiv(x, y)


def divide_up(x: Expr, y: Expr) -> Expr:
    return divide(x + (y - 1), y)


def share(start: Expr, stop: Expr, part: Expr, parts: Expr) -> tuple[Expr, Expr]:
    """One of `parts` nearly equal runs of a range."""
    return let(start + divide((stop - start) * part, parts)), let(start + divide((stop - start) * (part + 1), parts))


def shuffle(vectors: Sequence[Expr], indices: Sequence[int]) -> Expr:
    return T.Shuffle(list(vectors), list(indices))


def constants(values: Sequence[int], dtype: str) -> Expr:
    return shuffle([tirx.const(value, dtype) for value in values], range(len(values)))


def widen(x: Expr, count: int, fill: Expr) -> Expr:
    """`x` with more lanes, which hold `fill`."""
    return x if lanes(x) == count else shuffle([x, splat(fill, count - lanes(x))], range(count))


def fold(combine: Callable[[Expr, Expr], Expr], x: Expr) -> Expr:
    """Reduces a vector, whose lanes are a power of two, to a number."""
    while (count := lanes(x)) > 1:
        x = let(x)
        x = combine(shuffle([x], range(count // 2)), shuffle([x], range(count // 2, count)))
    return let(x)


def intrinsic(name: str, dtype: str, *args: Expr) -> Expr:
    return T.call_llvm_pure_intrin(dtype, f"llvm.{name}", *args)


def pure(name: str, dtype: str, *args: Expr) -> Expr:
    return T.call_pure_extern(dtype, name, *args)


def call(name: str, *args: Expr, result: str = "int32") -> Expr:
    """Calls a C function of integers."""
    return T.Bind(T.call_extern(result, name, *map(integer, args)))


def loop(start: Expr, stop: Expr = None) -> Iterator[Expr]:
    start, stop = (0, start) if stop is None else (start, stop)
    with T.serial(integer(start), integer(stop)) as counter:
        yield counter


def vectors(width: int, count: int) -> Iterator[tuple[Expr, int]]:
    """Covers a row with vectors of `count` lanes and one shorter one: yields the start and the lanes of each."""
    if width >= count:
        for step in loop(width // count):
            yield step * count, count
    if width % count:
        yield width - width % count, width % count


@contextlib.contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def repeat_while(condition: Expr) -> Any:
    return T.While(condition)


class Pointer:
    """Typed memory. LLVM is told that pointers made apart never overlap, so derive one from another with `+`."""

    def __init__(self, buffer: Any, dtype: str, offset: Expr = 0) -> None:
        self._buffer, self.dtype, self._offset = buffer, dtype, offset

    @classmethod
    def at(cls, address: Expr, dtype: str) -> "Pointer":
        data = T.reinterpret(tvm.ir.PointerType(tvm.ir.PrimType(dtype)), integer(address))
        return cls(
            T.decl_buffer((_UNBOUNDED,), dtype, data=data, align=tvm.DataType(dtype).bits // 8, layout=None), dtype
        )

    def __add__(self, offset: Expr) -> "Pointer":
        return Pointer(self._buffer, self.dtype, let(self._offset + offset))

    def _index(self, index: Expr, count: int) -> Expr:
        start = integer(self._offset + index)
        return start if count == 1 else ramp(start, count)

    def load(self, index: Expr, count: int) -> Expr:
        return self._buffer[self._index(index, count)]

    def __getitem__(self, index: Expr) -> Expr:
        return self.load(index, 1)

    def __setitem__(self, index: Expr, value: Expr) -> None:
        value = tirx.const(value, self.dtype) if isinstance(value, int | float) else cast(value, self.dtype)
        T.buffer_store(self._buffer, value, [self._index(index, lanes(value))])

    @property
    def address(self) -> Expr:
        return T.reinterpret("int64", T.address_of(self._buffer[self._index(0, 1)]))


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


def prefetch(address: Expr) -> None:
    """Into the second-level cache. Any address will do."""
    T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", T.reinterpret("handle", address), 0, 2, 1))
