"""The words that only CPU kernels use: vectors, memory, and what LLVM provides."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from graphopt.backends.script import (
    Expr,
    Function,
    cast,
    divide,
    integer,
    kind,
    lanes,
    let,
    loop,
    splat,
    vector_type,
)

_UNBOUNDED = tirx.const(1 << 60, "int64")


def function(name: str, arguments: int, body: Callable[..., None], imports: str = "") -> Function:
    """A C function of integers. `imports` is LLVM IR for what TVM has no word for."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        args = [T.arg(f"arg{number}", tirx.Var(f"arg{number}", "int64")) for number in range(arguments)]
        with T.attr(0, "pragma_import_llvm", imports) if imports else contextlib.nullcontext():
            body(*args)
    return builder.get().with_attr({"global_symbol": name, "tirx.noalias": True})


def like(x: Expr, value: int) -> Expr:
    """A constant of `x`'s type. A bare Python integer would widen a narrow one."""
    return splat(tirx.const(value, kind(x)), lanes(x))


def bits(x: Expr, dtype: str) -> Expr:
    """The same bits as another type, in as many lanes as they fill."""
    count = lanes(x) * x.ty.dtype.bits // tvm.DataType(dtype).bits
    return x if kind(x) == dtype else T.reinterpret(vector_type(dtype, count), x)


def ramp(start: Expr, count: int) -> Expr:
    return T.ramp(start, tirx.const(1, kind(start)), count)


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


def call(name: str, *args: Expr, result: str = "int32") -> Expr:
    """Calls a C function of integers."""
    return T.Bind(T.call_extern(result, name, *map(integer, args)))


def vectors(width: int, count: int) -> Iterator[tuple[Expr, int]]:
    """Covers a row with vectors of `count` lanes and one shorter one: yields the start and the lanes of each."""
    if width >= count:
        for step in loop(width // count):
            yield step * count, count
    if width % count:
        yield width - width % count, width % count


class Pointer:
    """Typed memory. LLVM is told that pointers made apart never overlap, so derive one from another with `+`."""

    def __init__(self, buffer: Any, dtype: str, offset: Expr = 0) -> None:
        self._buffer, self.dtype, self._offset = buffer, dtype, offset

    @classmethod
    def at(cls, address: Expr, dtype: str) -> Pointer:
        data = T.reinterpret(tvm.ir.PointerType(tvm.ir.PrimType(dtype)), integer(address))
        return cls(
            T.decl_buffer((_UNBOUNDED,), dtype, data=data, align=tvm.DataType(dtype).bits // 8, layout=None), dtype
        )

    def __add__(self, offset: Expr) -> Pointer:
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


def prefetch(address: Expr) -> None:
    """Into the second-level cache. Any address will do."""
    T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", T.reinterpret("handle", address), 0, 2, 1))
