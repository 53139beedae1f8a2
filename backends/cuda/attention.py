"""Flash attention on packed tokens. A block takes a tile of one row's queries for one head.

The next keys and values are copied while these are used, and scores never leave the registers. Blocks of keys count
from the row's first, so a row's sums are taken in one order whatever the tile and the batch.
"""

import functools
import math
import operator

from graphopt.backends.cuda.functions import LOG2_E, exp2
from graphopt.backends.cuda.launch import ROWS, Launch, pieces
from graphopt.backends.cuda.products import GroupProducts, Operand, Sums, WarpProducts
from graphopt.backends.cuda.script import (
    HALVES,
    WARP,
    Memory,
    Registers,
    across_lanes,
    fma,
    ptx,
    small,
    split,
    strided,
    widest,
)
from graphopt.backends.cuda.shared import SWIZZLE_SPAN, SharedTile, Source
from graphopt.backends.cuda.sight import Sight
from graphopt.backends.cuda.specs import AttentionTile, CudaAttention
from graphopt.backends.script import Expr, Variable, divide_up, equal, least, let, most, real, select, when

_QUAD = (1, 2)  # lanes this far apart hold the same rows


class AttentionKernel:
    def __init__(self, spec: CudaAttention, tile: AttentionTile, launch: Launch) -> None:
        self.spec, self.tile, self.launch = spec, tile, launch
        is_light = tile.by_group and tile.values <= 64 and not spec.has_bias
        launch.begin(WARP * tile.warps, resident=16 // tile.warps if is_light else 1)
        self.query, self.key, self.value = (launch.memory(x.dtype) for x in (spec.query, spec.key, spec.value))
        self.sight, self.output, self.longest = Sight(spec, tile, launch), launch.memory(spec.dtype), launch.size()
        self.sight.take_sizes(launch.sizes[self.longest])
        size, depth = spec.operands.itemsize, spec.head_bytes
        self.queries, self.keys, self.values = (
            SharedTile(launch.shared(copies * SharedTile.size(rows, width), SWIZZLE_SPAN), rows, width)
            for copies, rows, width in (
                (1, tile.queries, depth),
                (2, tile.keys, depth),
                (2, tile.keys, tile.values * size),
            )
        )
        self.down = tile.queries // tile.warps // 16
        self.first_row = let(launch.warp * (16 * self.down))
        self.rows = [let(self.first_row + (launch.lane >> 2) + 8 * row) for row in range(2 * self.down)]
        self.is_scaled = spec.has_bias or spec.scale <= 0  # else the scale is left to the exponent
        self.exponent = LOG2_E * (1.0 if self.is_scaled else spec.scale)

    def emit(self) -> None:
        spec, tile, launch = self.spec, self.tile, self.launch
        block = spec.block or tile.queries  # no tile of queries lies across two of a pattern's blocks
        parts, in_block = divide_up(spec.value_depth, tile.values), divide_up(block, tile.queries)
        tiles = let(divide_up(small(launch.sizes[self.longest]), block) * in_block)
        for unit in launch.units(ROWS * pieces(self.longest, block) * (in_block * spec.heads * parts)):
            unit, number = split(unit, tiles)  # a head's tiles run together, and share its keys in the cache
            unit, part = split(unit, parts)
            row, self.head = split(unit, spec.heads)
            self.first_value = let(part * tile.values)
            own, within = split(tiles - 1 - number, in_block)
            self.first_query, self.count = self.sight.open_row(row, let(own * block + within * tile.queries))
            if block % tile.queries:
                self.count = let(least(self.count, block - within * tile.queries))
            with when(self.count > 0):
                self._attend()
                launch.sync()

    def _attend(self) -> None:
        spec, tile = self.spec, self.tile
        tokens = [let(self.first_query + least(row, self.count - 1)) for row in self.rows]
        blocks, first_key = self.sight.look(tokens, self.head)
        following = Variable(small(0))
        with when(blocks > 0):
            memory = self.query.row(self.first_query, spec.query.stride) + self.head * spec.depth
            self._fill(self.queries, Source(memory, spec.query.stride, self.count, spec.depth, spec.alignments[0]))
            following.value = first_key(small(0))
            self._load(small(0), let(following.value))
        self.sums = Sums(spec.operands, self.down, tile.values // 8)
        self.tops, self.totals = (Registers("float32", len(self.rows), fill) for fill in (-math.inf, 0.0))
        for number in strided(0, blocks):
            ptx("cp.async.wait_group", 0)
            if tile.by_group:
                ptx("fence.proxy.async.shared::cta")
            self.launch.sync()
            base = let(following.value)
            with when(number + 1 < blocks):
                following.value = first_key(number + 1)
                self._load(number + 1, let(following.value))
            if tile.by_group:
                has_work = ((self.launch.warp >> 2) * 64 < self.count) & (base < self.sight.key_count)
            else:
                has_work = (self.first_row < self.count) & self.sight.warp_sees(base)
            with when(has_work):
                self._block(base, *self._buffers(number))
        self._store()

    def _fill(self, tile: SharedTile, source: Source) -> None:
        tile.fill(source, self.spec.operands, self.launch.thread, self.launch.threads)

    def _buffers(self, number: Expr) -> list[SharedTile]:
        return [x.moved((number & 1) * SharedTile.size(x.rows, x.row_bytes)) for x in (self.keys, self.values)]

    def _load(self, number: Expr, base: Expr) -> None:
        spec, (keys, values) = self.spec, self._buffers(number)
        head, rows = split(self.head, spec.heads // spec.key_heads)[0], let(self.sight.key_count - base)

        def own(memory: Memory, stride: int, column: Expr) -> Memory:
            return memory.row(self.sight.first_key + base, stride) + column

        memory = own(self.key, spec.key.stride, head * spec.depth)
        self._fill(keys, Source(memory, spec.key.stride, rows, spec.depth, spec.alignments[1]))
        memory = own(self.value, spec.value.stride, head * spec.value_depth + self.first_value)
        self._fill(
            values, Source(memory, spec.value.stride, rows, spec.value_depth - self.first_value, spec.alignments[2])
        )
        ptx("cp.async.commit_group")

    def _block(self, base: Expr, keys: SharedTile, values: SharedTile) -> None:
        dtype = self.spec.operands
        scores = Sums(dtype, self.down, keys.rows // 8)
        if self.tile.by_group:
            group = GroupProducts(dtype)
            group.multiply(scores, Operand(self.queries, (self.launch.warp >> 2) * 64, [0]), keys)
            group.finish(scores)
            self._to_weights(scores, base)
            group.weigh(self.sums, scores, values)
            group.finish(self.sums)
        else:
            warp, queries = WarpProducts(dtype, self.launch.lane), range(0, 16 * self.down, 16)
            warp.multiply(
                scores, Operand(self.queries, self.first_row, queries), Operand(keys, 0, range(0, keys.rows, 8))
            )
            self._to_weights(scores, base)
            warp.weigh(self.sums, scores, values)

    def _to_weights(self, scores: Sums, base: Expr) -> None:
        """Also moves what each query has gathered so far to its new highest score."""
        if self.spec.has_bias:
            self.sight.add_bias(scores, base)
        elif self.is_scaled:
            for place in range(scores.count):
                scores[place] *= float(self.spec.scale)
        self.sight.repeat_first(scores, base, 1.0 if self.is_scaled else self.spec.scale)
        self.sight.mask(scores, base)
        for row in range(len(self.rows)):
            places, old = scores.places(row), let(self.tops[row])
            self.tops[row] = across_lanes(most, let(functools.reduce(most, (scores[n] for n in places), old)), _QUAD)
            top = let(select(self.tops[row] > -math.inf, self.tops[row], real(0.0)))
            if self.spec.operands in HALVES and not self.is_scaled:  # a bias may be so low that scaling it overflows
                shift = let(top * -self.exponent)
                decay, powers = old * self.exponent + shift, [fma(scores[n], self.exponent, shift) for n in places]
            else:
                decay, *powers = ((x - top) * self.exponent for x in (old, *(scores[n] for n in places)))
            for place, power in zip(places, powers):
                scores[place] = exp2(power)
            decay = exp2(decay)
            self.totals[row] = fma(self.totals[row], decay, functools.reduce(operator.add, (scores[n] for n in places)))
            for place in self.sums.places(row):
                self.sums[place] *= decay

    def _store(self) -> None:
        spec, column = self.spec, let(self.first_value + 2 * (self.launch.lane & 3))
        run = widest(spec.dtype, 2, spec.value_depth)
        for number, row in enumerate(self.rows):
            total = across_lanes(operator.add, self.totals[number], _QUAD)
            scale = let(select(equal(total, 0.0), real(0.0), 1.0 / total))
            values = [self.sums[place] * scale for place in self.sums.places(number)]
            own = self.output.row(self.first_query + row, spec.heads * spec.value_depth) + (
                self.head * spec.value_depth + column
            )
            for start in range(0, len(values), run):
                offset = start // 2 * 8 + start % 2
                is_inside = column + offset < spec.value_depth if spec.value_depth % self.tile.values else True
                own.store(offset, values[start : start + run], (row < self.count) & is_inside)
