"""Shared memory: tiles that tensor cores read without bank conflicts, and the copies that fill them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from tvm import tirx

from graphopt.backends.cuda.script import (
    VECTOR,
    Memory,
    Registers,
    access,
    as_float,
    as_word,
    computed,
    pack,
    ptx,
    small,
    split,
    strided,
    word,
)
from graphopt.backends.script import Expr, cast, kind, let, select, when
from graphopt.runtime.cuda.layouts import SLAB

SWIZZLE_SPAN = 8 * SLAB  # the pattern repeats after eight rows
DESCRIPTOR_TOP = 1 << 30 | SWIZZLE_SPAN >> 4  # the 128-byte swizzle, and the step from eight rows to the next


def load_word(address: Expr, dtype: str) -> Expr:
    x = computed("ld.shared.b32", "uint32", word(address))
    return as_float(x) if dtype == "float32" else cast(x, dtype)


def store_word(address: Expr, x: Expr) -> None:
    ptx("st.shared.b32", word(address), as_word(x) if kind(x) == "float32" else word(x))


def load_floats(address: Expr, count: int, afresh: bool) -> list[Expr]:
    """Unless `afresh`, the compiler may keep them in registers for a later load of the same."""
    words = list(Registers("uint32", count))
    ptx(f"ld{'.volatile' * afresh}.shared.{access(4 * count)}", *words, word(address))
    return [*map(as_float, words)]


def copy_async(address: Expr, source: Expr, is_there: Expr, size: int = VECTOR) -> None:
    """Writes zeros, and reads nothing, unless `is_there`."""
    cache = "cg" if size == VECTOR else "ca"
    ptx(f"cp.async.{cache}.shared.global", word(address), source, size, select(is_there, word(size), word(0)))


class Source(NamedTuple):
    """Rows in global memory. Past `rows` and `width` they are read as zeros."""

    memory: Memory
    stride: int
    rows: Expr
    width: Expr
    alignment: int  # a count of elements that divides the address, the stride and the width


@dataclass(frozen=True)
class SharedTile:
    """Rows of 16-byte chunks.

    Rows of whole slabs are held a slab at a time, each row's chunks swizzled as TMA and wgmma have them. Other rows
    are padded to an odd count of chunks.
    """

    start: Expr
    rows: int
    row_bytes: int

    @staticmethod
    def size(rows: int, row_bytes: int) -> int:
        return -(-rows * (row_bytes + VECTOR * (row_bytes % SLAB > 0)) // SWIZZLE_SPAN) * SWIZZLE_SPAN

    def moved(self, distance: Expr) -> SharedTile:
        return replace(self, start=let(self.start + distance))

    def at(self, row: Expr, chunk: Expr, below: int = 0) -> Expr:
        """The address `below` rows further down. Eight rows keep the swizzle, so those add only a constant."""
        row, below = row + below % 8, below - below % 8
        if self.row_bytes % SLAB:
            pitch = self.row_bytes + VECTOR
            return self.start + (row * pitch + chunk * VECTOR) + below * pitch
        slab = (chunk >> 3) * (self.rows * SLAB) if self.row_bytes > SLAB else 0
        return self.start + (slab + row * SLAB + ((chunk ^ row) & 7) * VECTOR) + below * SLAB

    def descriptor(self, row: Expr, byte: int) -> Expr:
        """How wgmma finds the matrix that starts here. `row` is a multiple of eight."""
        start = word((self.start + row * SLAB) >> 4 & 0x3FFF | 1 << 16) + word(
            (byte // SLAB * self.rows * SLAB + byte % SLAB) >> 4
        )
        return cast(start, "uint64") | tirx.const(DESCRIPTOR_TOP << 32, "uint64")

    def fill(self, source: Source, dtype: torch.dtype, thread: Expr, threads: int) -> None:
        """Asynchronously if the source has this type and is aligned. The caller commits, waits and synchronises."""
        across, each = self.row_bytes // VECTOR, VECTOR // dtype.itemsize
        if source.memory.dtype != dtype or source.alignment % each:
            for number in strided(thread, self.rows * across, threads):
                self._convert(source, dtype, *split(number, across))
            return
        if threads % across:
            for number in strided(thread, self.rows * across, threads):
                row, chunk = split(number, across)
                is_there = (row < source.rows) & (chunk * each < source.width)
                copy_async(self.at(row, chunk), source.memory.row(row, source.stride).at(chunk * each), is_there)
            return
        row, chunk = split(thread, across)
        own = source.memory.row(row, source.stride) + chunk * each
        rows_left = let(select(chunk * each < source.width, small(source.rows) - row, small(0)))
        for below in range(0, self.rows, threads // across):
            with when(row + below < self.rows if below + threads // across > self.rows else True):
                copy_async(self.at(row, chunk, below), own.at(below * source.stride), rows_left > below)

    def _convert(self, source: Source, dtype: torch.dtype, row: Expr, chunk: Expr) -> None:
        each = VECTOR // dtype.itemsize
        run, values = min(each, source.alignment), Registers("float32" if dtype.is_floating_point else "uint8", each, 0)
        memory = source.memory.row(row, source.stride) + chunk * each
        for start in range(0, each, run):
            with when((row < source.rows) & (chunk * each + start < source.width)):
                for number, x in enumerate(memory.load(start, run), start):
                    values[number] = x
        ptx("st.shared.v4.b32", word(self.at(row, chunk)), *pack(list(values), dtype))
