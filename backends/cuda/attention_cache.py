"""Attention of one query a row over a cache. A block takes one head of one row, and its warps share the keys.

A warp takes 32 keys at a time: a lane scores one key, and then gathers its own channels of all 32 values.
"""

import math
import operator
from collections.abc import Callable

import torch

from graphopt.backends.cuda.functions import LOG2_E, exp2
from graphopt.backends.cuda.launch import ROWS, Launch
from graphopt.backends.cuda.script import WARP, Memory, across_lanes, fma, shuffle, small, split, strided, widest
from graphopt.backends.cuda.shared import load_word, store_word
from graphopt.backends.script import (
    Expr,
    Variable,
    cast,
    divide_up,
    equal,
    integer,
    least,
    let,
    most,
    real,
    select,
    when,
)
from graphopt.backends.steps import CachedAttention

_WARPS = 4
_LOWEST = -1e30


class CachedAttentionKernel:
    def __init__(self, spec: CachedAttention, launch: Launch) -> None:
        launch.begin(WARP * _WARPS)
        self.spec, self.launch, self.query = spec, launch, launch.memory(spec.query.dtype)
        dtypes = [torch.uint8, torch.float32] if spec.quantized else [torch.float32]
        self.past, self.own = ([[*map(launch.memory, dtypes)] for _ in range(2 * n)] for n in (1, spec.has_own))
        self.entries, self.counts = launch.memory(torch.int32), launch.memory(torch.int64)
        self.bias = launch.memory(torch.float32) if spec.has_bias else None
        self.output, self.width = launch.memory(torch.float32), launch.sizes[launch.size()]
        self.parts = launch.shared(4 * _WARPS * spec.depths[1])

    def emit(self) -> None:
        spec, launch, size = self.spec, self.launch, self.spec.depths[1]
        for unit in launch.units(ROWS * spec.heads):
            self.row, self.head = split(unit, spec.heads)
            self.key_head, self.count = split(self.head, spec.heads // spec.key_heads)[0], small(self.counts[self.row])
            self.top, self.total = Variable(real(_LOWEST)), Variable(real(0.0))
            self.sums = [Variable(real(0.0)) for _ in range(divide_up(size, WARP))]
            start, end = (
                small(0) if spec.left is None else most(self.count - spec.left, 0),
                self.count + int(spec.has_own),
            )
            for first in strided(let(start + launch.warp * WARP), let(end), WARP * _WARPS):
                self._block(first, let(least(end - first, WARP)))
            (top,) = launch.across_block((most, self.top.value))
            decay = exp2((self.top.value - top) * LOG2_E)
            for number, part in enumerate(self.sums):
                with when(number * WARP + launch.lane < size):
                    store_word(self.parts + 4 * (launch.warp * size + number * WARP + launch.lane), part.value * decay)
            (total,) = launch.across_block((operator.add, let(self.total.value * decay)))
            scale = let(select(equal(total, 0.0), real(0.0), 1.0 / total))
            for channel in strided(launch.thread, size, launch.threads):
                parts = [load_word(self.parts + 4 * (warp * size + channel), "float32") for warp in range(_WARPS)]
                self.output.row(unit, size)[channel] = sum(parts[1:], parts[0]) * scale
            launch.sync()

    def _entry(self, side: int, column: Expr) -> tuple[Memory, Callable[[Expr], Expr]]:
        """Where a key or a value lies, and what its numbers stand for."""
        is_own, table = let(column >= self.count), self.entries.row(self.row, self.width)
        place = let(integer(select(is_own, self.row, table[column])) * self.spec.key_heads + integer(self.key_head))
        pairs = zip(self.past[side], (self.own or self.past)[side])
        data, *bounds = (Memory(let(select(is_own, own.address, past.address)), past.dtype) for past, own in pairs)
        if not bounds:
            return data.row(place, self.spec.depths[side]), lambda x: x
        low, high = bounds[0].row(place, 2).load(0, 2)
        step = let((high - low) * (1 / 255))
        return data.row(place, self.spec.depths[side]), lambda x: fma(cast(x, "float32"), step, low)

    def _block(self, first: Expr, count: Expr) -> None:
        spec, lane, (depth, size) = self.spec, self.launch.lane, self.spec.depths
        column = let(first + least(lane, count - 1))
        (key, number), query = self._entry(0, column), self.query.row(self.row, spec.query.stride) + self.head * depth
        run, product = widest(key.dtype, depth), Variable(real(0.0))
        for start in strided(0, depth, run):
            for offset, x in enumerate(key.load(start, run)):
                product.value = fma((query + start)[offset], number(x), product.value)
        score = product.value * spec.scale
        if self.bias:
            score += self.bias.row(integer(self.head) * self.launch.sizes[ROWS] + integer(self.row), self.width)[column]
        score, old = let(select(lane < count, score, real(-math.inf))), let(self.top.value)
        self.top.value = top = let(most(old, across_lanes(most, score)))
        weight, decay = exp2((score - top) * LOG2_E), exp2((old - top) * LOG2_E)
        self.total.value = fma(self.total.value, decay, weight)
        for part in self.sums:
            part.value *= decay
        for turn in strided(0, count):
            (value, number), own = self._entry(1, let(first + turn)), shuffle("shfl", weight, turn)
            for index, part in enumerate(self.sums):
                part.value = fma(own, number(value[least(index * WARP + lane, size - 1)]), part.value)
