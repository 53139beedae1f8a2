"""The words that only GPU kernels use: PTX, registers, global memory, and a warp's shuffles.

Counters are 32-bit here, and only addresses are 64-bit.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tvm import tirx
from tvm.tirx.script import builder as T

from graphopt.backends.script import Expr, Variable, cast, integer, kind, let, pure, real, repeat_while
from graphopt.ir.text import dtype_name

WARP = 32
VECTOR = 16  # the bytes in the widest load, and the alignment of every buffer
PREFETCHED = 64  # the bytes that one prefetch surely brings
HALVES = {torch.float16: "f16", torch.bfloat16: "bf16"}  # as PTX names them
_PIN = """
__device__ __forceinline__ void pin(float& x) { asm volatile("" : "+f"(x) : : "memory"); }
__device__ __forceinline__ void pin(uint32_t& x) { asm volatile("" : "+r"(x) : : "memory"); }
"""

Combine = Callable[[Expr, Expr], Expr]


def ptx(instruction: str, *operands: Expr, only_if: Expr = True) -> None:
    """Destinations come first, as in PTX. A condition costs no branch."""
    T.evaluate(T.ptx[instruction](*operands, **({} if only_if is True else {"pred": only_if})))


def computed(instruction: str, dtype: str, *operands: Expr) -> Expr:
    ptx(instruction, result := Registers(dtype, 1)[0], *operands)
    return result


class Registers:
    """An array that stays in registers, since only Python numbers index it."""

    def __init__(self, dtype: str, count: int, fill: float | None = None) -> None:
        self._cells, self.count = T.alloc_buffer((count,), dtype, scope="local", layout=None), count
        if fill is not None:
            for number in unrolled(count):
                self[number] = tirx.const(fill, dtype)

    def __getitem__(self, number: int) -> Expr:
        return self._cells[number]

    def __setitem__(self, number: int, value: Expr) -> None:
        T.buffer_store(self._cells, value, [number])

    def __iter__(self) -> Iterator[Expr]:
        return (self[number] for number in range(self.count))

    def pin(self) -> None:
        """Keeps the compiler from moving their uses across this point. It cannot see when wgmma reads or writes."""
        for value in self:
            T.evaluate(T.cuda.func_call("pin", value, source_code=_PIN))


def small(x: Expr) -> Expr:
    return tirx.const(x, "int32") if isinstance(x, int) else cast(x, "int32")


def word(x: Expr) -> Expr:
    return tirx.const(x, "uint32") if isinstance(x, int) else cast(x, "uint32")


def as_word(x: Expr) -> Expr:
    return pure("__float_as_uint", "uint32", x)


def as_float(x: Expr) -> Expr:
    return pure("__uint_as_float", "float32", x)


def fma(*terms: Expr) -> Expr:
    """The compiler is told to fuse nothing itself, so that every variant of a kernel rounds alike."""
    return pure("fmaf", "float32", *(real(x) if isinstance(x, float) else x for x in terms))


def split(x: Expr, size: Expr) -> tuple[Expr, Expr]:
    """The quotient and the remainder of a number that is not negative."""
    if isinstance(size, int) and size & (size - 1) == 0:
        return let(x >> size.bit_length() - 1), let(x & size - 1)
    whole = let(T.truncdiv(x, size))
    return whole, let(x - whole * size)


def unrolled(count: int) -> Iterator[Expr]:
    with T.unroll(0, count) as counter:
        yield counter


def strided(start: Expr, stop: Expr, step: Expr = 1) -> Iterator[Expr]:
    """A loop that is never unrolled. It counts in the type of `start`."""
    counter = Variable(small(start) if isinstance(start, int) else start)
    with repeat_while(counter.value < stop):
        yield let(counter.value)
        counter.value += step


def branch(condition: Expr, yes: Callable[[], None], no: Callable[[], None]) -> None:
    with T.If(condition):
        with T.Then():
            yes()
        with T.Else():
            no()


def warp_call(name: str, dtype: str, *args: Expr) -> Expr:
    """One of CUDA's functions that all lanes of a warp call together."""
    return let(T.call_extern(dtype, f"__{name}_sync", word(2**WARP - 1), *args))


def shuffle(name: str, x: Expr, lanes: Expr) -> Expr:
    wide = x if x.ty.dtype.bits >= 32 else small(x)
    return cast(warp_call(name, kind(wide), wide, lanes), kind(x))


def across_lanes(combine: Combine, x: Expr, distances: Sequence[int] = (16, 8, 4, 2, 1)) -> Expr:
    """Every lane gets the result."""
    for distance in distances:
        x = let(combine(x, shuffle("shfl_xor", x, distance)))
    return x


def running_sum(x: Expr, lane: Expr) -> Expr:
    """Of this lane and those before it."""
    for distance in (1, 2, 4, 8, 16):
        x = let(T.Select(lane >= distance, x + shuffle("shfl_up", x, distance), x))
    return x


def widest(dtype: torch.dtype, *counts: int) -> int:
    """The most elements that one load can take at any multiple of all of these."""
    return min([VECTOR // dtype.itemsize, *(count & -count for count in counts if count)])


def pack(values: Sequence[Expr], dtype: torch.dtype) -> list[Expr]:
    """Values as the 32-bit words that hold them in this type."""
    if dtype == torch.float32:
        return [*map(as_word, values)]
    if dtype in HALVES:
        pairs = zip(values[::2], [*values[1::2], real(0.0)])
        return [computed(f"cvt.rn.{HALVES[dtype]}x2.f32", "uint32", high, low) for low, high in pairs]
    if dtype.itemsize == 8:
        return [word(integer(x) >> shift) for x in values for shift in (0, 32)]
    bits, words = 8 * dtype.itemsize, [word(0)] * -(-len(values) * dtype.itemsize // 4)
    for number, x in enumerate(values):
        words[number * bits // 32] |= (word(x) & word(2**bits - 1)) << word(number * bits % 32)
    return words


def unpack(words: Sequence[Expr], dtype: torch.dtype, count: int) -> list[Expr]:
    """Any floating type comes as float32, and bool as uint8."""
    if dtype.itemsize == 8:
        return [let(integer(low) | integer(high) << 32) for low, high in zip(words[::2], words[1::2])]
    parts = [words[at // 4] >> word(at % 4 * 8) for at in range(0, count * dtype.itemsize, dtype.itemsize)]
    if dtype == torch.float16:
        return [computed("cvt.f32.f16", "float32", cast(x, "uint16")) for x in parts]
    if dtype.is_floating_point:
        return [as_float(x << word(32 - 8 * dtype.itemsize)) for x in parts]
    return [cast(x, "uint8" if dtype == torch.bool else dtype_name(dtype)) for x in parts]


def access(size: int) -> str:
    """PTX's name for a load or store of so many bytes."""
    return {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size]


def _apart(index: Expr) -> tuple[Expr, int]:
    if isinstance(index, int | tirx.IntImm):
        return 0, int(index)
    if not isinstance(index, tirx.Add):
        return index, 0
    (left, first), (right, second) = _apart(index.a), _apart(index.b)
    return left + right, first + second


class Memory:
    """Global memory. An access of several elements must be aligned to its size, or to `VECTOR`."""

    def __init__(self, address: Expr, dtype: torch.dtype) -> None:
        self.address, self.dtype = address, dtype

    def __add__(self, count: Expr) -> Memory:
        return Memory(let(self.address + integer(count) * self.dtype.itemsize), self.dtype)

    def row(self, number: Expr, stride: Expr) -> Memory:
        return self + integer(number) * stride

    def at(self, index: Expr = 0, extra_bytes: int = 0) -> Any:
        """A constant is added last, where the instruction adds it for nothing."""
        varying, constant = _apart(index)
        start = self.address + integer(varying) * self.dtype.itemsize
        return T.reinterpret("handle", start + (constant * self.dtype.itemsize + extra_bytes))

    def words(self, index: Expr, count: int) -> list[Expr]:
        size = count * self.dtype.itemsize
        words = list(Registers("uint32", -(-size // 4)))
        for start in range(0, size, VECTOR):
            ptx(f"ld.global.{access(min(size, VECTOR))}", *words[start // 4 :][:4], self.at(index, start))
        return words

    def load(self, index: Expr, count: int) -> list[Expr]:
        return unpack(self.words(index, count), self.dtype, count)

    def store(self, index: Expr, values: Sequence[Expr], only_if: Expr = True) -> None:
        size, words = len(values) * self.dtype.itemsize, pack(values, self.dtype)
        for start in range(0, size, VECTOR):
            ptx(
                f"st.global.{access(min(size, VECTOR))}",
                self.at(index, start),
                *words[start // 4 :][:4],
                only_if=only_if,
            )

    def prefetch(self, index: Expr) -> None:
        ptx("prefetch.global.L2", self.at(index))

    def __getitem__(self, index: Expr) -> Expr:
        return self.load(index, 1)[0]

    def __setitem__(self, index: Expr, value: Expr) -> None:
        self.store(index, [value])
