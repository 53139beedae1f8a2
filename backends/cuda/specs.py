"""What a GPU's kernels need to know beyond the shared descriptions, and the tiles that each is built with."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from graphopt.backends.cuda.shared import SharedTile
from graphopt.backends.steps import Attention, Kernel, Matmul, Rows
from graphopt.errors import UnsupportedError
from graphopt.runtime.cuda.layouts import COLUMNS, SLAB

_ROOM = 94 * 1024  # for attention's tiles: every GPU gives a block 99 KiB of shared memory
_SMALLEST = 2**15  # weights; a smaller matmul takes too little time to be worth tuning
_NARROWEST = 256  # and so does a norm of fewer channels


@dataclass(frozen=True, kw_only=True)
class CudaMatmul(Matmul):
    """It reads no pair sums and no chains."""

    operands: torch.dtype  # in which it multiplies
    alignment: int  # of x, in elements
    residual_alignment: int
    is_planned: bool  # x has a fixed address, which the copy engine needs

    @property
    def halves(self) -> int:
        return 1 + self.gated

    @property
    def weight_rows(self) -> int:
        return -(-self.width // COLUMNS) * COLUMNS * self.halves

    @property
    def stacked_rows(self) -> int:
        """Of all experts' weights."""
        return self.weight_rows * (self.experts or 1)

    @property
    def slabs(self) -> int:
        return -(-self.depth * self.operands.itemsize // SLAB)


@dataclass(frozen=True, kw_only=True)
class CudaAttention(Attention):
    operands: torch.dtype
    alignments: tuple[int, ...]  # of a head's query, key and value, in elements

    @property
    def block(self) -> int | None:
        return self.pattern[0] if self.pattern else None

    @property
    def head_bytes(self) -> int:
        """Of a query or a key in shared memory, which products take 64 at a time."""
        return -(-self.depth * self.operands.itemsize // 64) * 64


@dataclass(frozen=True)
class Begin(Kernel):
    """Fills a call's frame from its own operands, and checks ids. The count of each input's ids follows the cells."""

    cells: int
    ids: tuple[tuple[int, torch.dtype, int], ...]  # the cell with an input's address, its type, and its limit


class WarpTile(NamedTuple):
    """Of a matmul with mma.sync. Columns count rows of weights, so a gated matmul has half as many results."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int
    slabs: int = 1  # in a stage


class GroupTile(NamedTuple):
    """Of a matmul with wgmma. Teams take tiles in turn, so that one's epilogue hides behind the other's product."""

    rows: int
    columns: int
    teams: int
    groups: int  # warpgroups in a team
    resident: int = 1


class AttentionTile(NamedTuple):
    queries: int
    warps: int
    keys: int
    values: int  # columns
    by_group: bool = False


class NormTile(NamedTuple):
    """With few registers, many rows are in flight at once. With many, all of one row's loads are."""

    registers: int


Tile = WarpTile | GroupTile | AttentionTile | NormTile | None

_FEW_ROWS = (WarpTile(16, 32, 1, 4, 6, 2), WarpTile(32, 32, 2, 2, 5, 2))
_WARP_TILES = (
    WarpTile(64, 64, 2, 2, 4),
    WarpTile(128, 64, 2, 2, 3),
    WarpTile(128, 128, 2, 2, 3),
    WarpTile(128, 256, 2, 4, 3),
)
_FLOAT32_TILES = (WarpTile(32, 64, 1, 4, 4), WarpTile(128, 64, 4, 2, 3), _FEW_ROWS[0])
_GROUP_TILES = (
    GroupTile(64, 64, 1, 1, resident=2),
    GroupTile(64, 32, 1, 1, resident=2),
    GroupTile(64, 128, 2, 1),
    GroupTile(128, 128, 2, 1),
    GroupTile(256, 128, 1, 2),
)


def tiles(spec: Kernel, is_hopper: bool) -> list[Tile]:
    """The first fits any GPU of the kind.

    All of a kernel's tiles give the same bits, as a row must not depend on its batch. So none splits the depth, and
    floats are never summed by wgmma in one and by mma.sync in another.
    """
    if isinstance(spec, CudaMatmul):
        return list(_matmul_tiles(spec, is_hopper))
    if isinstance(spec, CudaAttention):
        return list(_attention_tiles(spec, is_hopper))
    if isinstance(spec, Rows) and (result := spec.fragment.outputs[-1]).op in ("norm", "quantize"):
        few = 128 if spec.fragment.find("embedding", "pack") else 96 if spec.fragment.find("norm") else 80
        return [NormTile(255), NormTile(few)] if result.shape[-1] >= _NARROWEST else [NormTile(255)]
    return [None]


def _matmul_tiles(spec: CudaMatmul, is_hopper: bool) -> list[WarpTile | GroupTile]:
    is_direct = spec.is_planned and spec.x.dtype == spec.operands and spec.alignment * spec.operands.itemsize >= 16
    found: tuple[WarpTile | GroupTile, ...] = _WARP_TILES + _FEW_ROWS
    if spec.operands == torch.float32:
        found = _FLOAT32_TILES
    elif is_hopper and is_direct:
        found = _GROUP_TILES + _FEW_ROWS * spec.quantized
    if spec.depth * spec.width < _SMALLEST:
        return [found[0]]
    widened = [_for_gate(tile) if spec.gated else tile for tile in found]
    return [tile for tile in dict.fromkeys(widened) if tile.columns <= max(spec.weight_rows, found[0].columns)]


def _for_gate(tile: WarpTile | GroupTile) -> WarpTile | GroupTile:
    """It needs a group of each half. Its stages are then made shallower, to take no more room."""
    if tile.columns > COLUMNS:
        return tile
    wider = tile._replace(columns=2 * COLUMNS)
    return wider._replace(slabs=1) if isinstance(wider, WarpTile) else wider


def _attention_tiles(spec: CudaAttention, is_hopper: bool) -> list[AttentionTile]:
    size, is_half = spec.operands.itemsize, spec.operands != torch.float32
    values = -(-spec.value_depth // 16) * 16 if spec.value_depth <= 128 else 128
    if is_hopper and is_half and {spec.depth, spec.value_depth} <= {64, 128}:
        found = [AttentionTile(64, 4, 64, values, True), AttentionTile(128, 8, 64, values, True)]
    else:
        shapes = [(64, 64)] * is_half + [(64, 32), (32, 16), (16, 16)]
        fitting = [
            (queries, keys)
            for queries, keys in shapes
            if SharedTile.size(queries + 2 * keys, spec.head_bytes) + SharedTile.size(2 * keys, values * size) <= _ROOM
        ]
        if not fitting:
            raise UnsupportedError(f"heads of {spec.depth} channels are too large for the GPU; use target='cpu'")
        queries, keys = fitting[0]
        found = [AttentionTile(queries, queries // 16, keys, values)]
        if keys == 64 and spec.depth >= 32:
            found.append(AttentionTile(32, 2, keys, values))
        if keys == 64 and 32 <= spec.depth <= 64 and values <= 64 and not spec.has_bias:  # else registers run out
            found.append(AttentionTile(128, 4, keys, values))
    return [tile for tile in found if tile is found[0] or tile.queries <= (spec.block or tile.queries)]
