"""Lays keys and values out in blocks, once, for the kernel in `attention_blocks`.

A word holds four 8-bit codes or one float32. Codes are symmetric: a key has a scale of its own, and a value's channel
has one in each block.
"""

import dataclasses
import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch

from graphopt.backends.cpu import functions
from graphopt.backends.cpu.attention import runs
from graphopt.backends.cpu.call import Call, load
from graphopt.backends.cpu.script import Pointer, bits, fold, prefetch, share, widen
from graphopt.backends.lowering import Lowered
from graphopt.backends.script import (
    ROUNDER,
    Expr,
    Variable,
    cast,
    divide,
    divide_up,
    least,
    let,
    loop,
    most,
    real,
    when,
)
from graphopt.backends.steps import Attention, Read, Step
from graphopt.ir import Node
from graphopt.ir.sizes import floordiv
from graphopt.runtime.weights import PANEL

QUERY_ZERO = 128  # is added to a query's codes where a dot product wants them unsigned; a key's offset takes it out
_ROUNDER_BITS = 0x4B400000
_BLOCK = 64  # where no pattern sets it


def padded(size: int, unit: int = PANEL) -> int:
    return divide_up(size, unit) * unit


@dataclass(frozen=True)
class BlockAttention(Attention):
    """It reads the blocks last."""

    @property
    def block(self) -> int:
        return self.pattern[0] if self.pattern else _BLOCK

    @property
    def per_word(self) -> int:
        return 4 if self.integer else 1

    @property
    def key_words(self) -> int:
        return padded(self.depth) // self.per_word

    @property
    def part_words(self) -> list[int]:
        """Of one head's block: its keys, its values, the keys' scales and offsets, and the values' scales."""
        keys, channels = padded(self.block), padded(self.value_depth)
        return [keys * self.key_words, keys // self.per_word * channels, keys, keys, channels]

    def slot(self, row: Expr, first_key: Expr, keys: Expr, key_head: Expr) -> Expr:
        """Of a head's first block. Each row may end in a block that it does not fill."""
        return let((divide(first_key, self.block) + row) * self.key_heads + key_head * divide_up(keys, self.block))

    def parts(self, blocks: Pointer, slot: Expr) -> list[Pointer]:
        start = let(blocks.address + slot * (4 * sum(self.part_words)))
        dtypes = ["int32" if self.integer else "float32"] * 2 + ["float32"] * 3
        return [Pointer.at(start + 4 * sum(self.part_words[:n]), dtype) for n, dtype in enumerate(dtypes)]


@dataclass(frozen=True)
class KeyBlocks(BlockAttention):
    """Reads key, value and the keys' spans. Its size is the most keys in a row."""


def with_key_blocks(lowered: Lowered) -> Lowered:
    """Attention that is sparse or in integers becomes two steps."""
    steps, dtypes = [], dict(lowered.dtypes)
    for step in lowered.steps:
        if not isinstance(step.kernel, Attention) or not (step.kernel.pattern or step.kernel.integer):
            steps.append(step)
            continue
        fields = {field.name: getattr(step.kernel, field.name) for field in dataclasses.fields(step.kernel)}
        spec, spans = BlockAttention(**fields), step.reads[5].node
        (batch, length), words = spans.args[0].shape, spec.key_heads * sum(spec.part_words)
        slots = floordiv(spans.attrs["count"] + batch * spec.block, spec.block)
        blocks = Node("key_blocks", (), (slots, words), torch.int32, origin=step.writes[0].origin)
        dtypes[blocks] = blocks.dtype
        alike: dict[str, Any] = {"left": None, "right": None, "pattern": (spec.block,)}  # layers share one kernel
        reads = [*step.reads[1:3], step.reads[5]]
        steps.append(Step(KeyBlocks(**fields | alike), reads, [blocks], batch, length * words, [length]))
        steps.append(dataclasses.replace(step, kernel=spec, reads=[*step.reads, Read(blocks)]))
    return dataclasses.replace(lowered, steps=steps, dtypes=dtypes)


def head_vectors(source: Pointer, size: int) -> list[Expr]:
    return [let(widen(load(source, start, count), PANEL, real(0.0))) for start, count in runs(size, PANEL)]


def _step(largest: Expr) -> Expr:
    return let(most(real(1e-30), largest) * (1 / 127))


def _rounded(x: Expr, inverse: Expr, zero: int = 0) -> Expr:
    """The code is the low byte."""
    return let(bits(x * inverse + (ROUNDER + zero), "int32"))


def store_codes(words: Pointer, vectors: list[Expr], zero: int = 0) -> tuple[Expr, list[Expr]]:
    """Rounds a query or a key. Gives its scale, and each code plus the bits of `ROUNDER`."""
    step = _step(fold(most, functools.reduce(most, (functions.unary("fabs", x) for x in vectors))))
    inverse = let(1.0 / step)
    codes = [_rounded(x, inverse, zero) for x in vectors]
    for number, code in enumerate(codes):
        words[number * (PANEL // 4)] = bits(cast(code, "int8"), "int32")
    return step, codes


class KeyBlocksKernel:
    def __init__(self, spec: KeyBlocks, run: Call) -> None:
        self.spec, self.run = spec, run
        self.key, self.value = (run.pointer(x.dtype) for x in (spec.key, spec.value))
        self.spans, self.blocks, self.longest = run.pointer(torch.int32), run.pointer(torch.int32), run.size()

    def emit(self) -> None:
        spec, run = self.spec, self.run
        blocks = let(divide_up(self.longest, spec.block))
        for unit in loop(*share(0, run.stop * blocks, run.part, run.parts)):
            row = let(divide(unit, blocks))
            first_key, keys = (let(cast(self.spans[3 * row + n], "int64")) for n in (0, 1))
            block = let(unit - row * blocks)
            self.first = let(first_key + block * spec.block)
            self.count = let(least(keys - block * spec.block, spec.block))
            with when(self.count > 0):
                for self.head in loop(spec.key_heads):
                    parts = spec.parts(self.blocks, spec.slot(row, first_key, keys, self.head) + block)
                    self._keys(parts[0], *parts[2:4])
                    self._values(parts[1], parts[4])

    def _token(self, is_value: bool, number: Expr) -> list[Expr]:
        """Past the block's end, its last token repeats; it gets no weight."""
        spec = self.spec
        rows, matrix, size = (
            (self.value, spec.value, spec.value_depth) if is_value else (self.key, spec.key, spec.depth)
        )
        source = rows + ((self.first + least(number, self.count - 1)) * matrix.stride + self.head * size)
        for line in range(0, size * matrix.dtype.itemsize, 64):
            prefetch((source + size).address + line)  # the next head's
        return head_vectors(source, size)

    def _keys(self, words: Pointer, scales: Pointer, offsets: Pointer) -> None:
        spec = self.spec
        for key in loop(padded(self.count)):
            vectors, own = self._token(False, key), words + key * spec.key_words
            if not spec.integer:
                for number, x in enumerate(vectors):
                    own[number * PANEL] = x
                continue
            step, codes = store_codes(own, vectors)
            total = fold(operator.add, functools.reduce(operator.add, (code - _ROUNDER_BITS for code in codes)))
            scales[key], offsets[key] = step, cast(total, "float32") * step * -float(QUERY_ZERO)

    def _values(self, words: Pointer, scales: Pointer) -> None:
        spec, channels = self.spec, padded(self.spec.value_depth)
        if not spec.integer:
            for key in loop(padded(self.count)):
                for number, x in enumerate(self._token(True, key)):
                    words[key * channels + number * PANEL] = x
            return
        largest = [Variable(real(0.0, PANEL)) for _ in range(0, channels, PANEL)]
        for key in loop(self.count):
            for top, x in zip(largest, self._token(True, key)):
                top.value = most(top.value, functions.unary("fabs", x))
        inverses = []
        for number, top in enumerate(largest):
            scales[number * PANEL] = step = _step(top.value)
            inverses.append(let(1.0 / step))
        for group in loop(divide(padded(self.count), 4)):
            tokens = [self._token(True, 4 * group + n) for n in range(4)]
            for number, (inverse, *four) in enumerate(zip(inverses, *tokens)):
                codes = [(_rounded(x, inverse) & 255) << 8 * n for n, x in enumerate(four)]
                words[group * channels + number * PANEL] = functools.reduce(lambda x, y: x | y, codes)
