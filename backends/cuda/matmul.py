"""Linear layers with mma.sync, for any GPU: all threads copy a few stages ahead of what they multiply."""

import torch

from graphopt.backends.cuda.epilogue import Corner, Epilogue, Share, weight_pieces
from graphopt.backends.cuda.launch import ROWS, Launch, pieces
from graphopt.backends.cuda.products import Operand, Sums, WarpProducts
from graphopt.backends.cuda.script import VECTOR, WARP, Memory, ptx, small, split, strided, word
from graphopt.backends.cuda.shared import SWIZZLE_SPAN, SharedTile, Source
from graphopt.backends.cuda.specs import CudaMatmul, GroupTile, WarpTile
from graphopt.backends.script import Expr, Variable, divide_up, equal, least, let, repeat_while, select, when
from graphopt.runtime.cuda.layouts import SLAB

X, WEIGHTS = 0, 1  # operands
_CACHED_BYTES = 2**23  # of weights, which the second-level cache surely keeps while all rows pass over them
_PREFETCH_BYTES = 4096


class TileOrder:
    """Along the columns first, so that a row of x comes from memory once. Very wide weights are taken in bands.

    No tile holds the rows of two experts, and an expert that no token chose has none.
    """

    def __init__(self, spec: CudaMatmul, tile: WarpTile | GroupTile, launch: Launch) -> None:
        self.spec, self.tile, self.across = spec, tile, divide_up(spec.weight_rows, tile.columns)
        self.band = max(_CACHED_BYTES // (tile.columns * spec.slabs * SLAB), 8)
        self.count = let(small(launch.count((pieces(ROWS, tile.rows) + spec.experts) * self.across)))
        self.rows = let(small(launch.sizes[ROWS]))
        self.down = let(divide_up(self.rows, tile.rows))
        if spec.experts:
            self.starts, down = (
                Memory(launch.operand(3 + spec.quantized + bool(spec.outliers)), torch.int32),
                Variable(small(0)),
            )
            for expert in strided(0, spec.experts):
                down.value += self._tiles_of(expert)
            self.down, self.count = down.value, let(down.value * self.across)

    def _tiles_of(self, expert: Expr) -> Expr:
        return let(divide_up(self.starts[expert + 1] - self.starts[expert], self.tile.rows))

    def corner(self, number: Expr) -> Corner:
        if self.across <= self.band:
            down, across = split(number, self.across)
        else:
            band, rest = split(number, self.down * self.band)
            down, across = split(rest, let(least(self.across - band * self.band, self.band)))
            across += band * self.band
        if not self.spec.experts:
            return Corner(let(down * self.tile.rows), self.rows, let(across * self.tile.columns), 0)
        expert, left, own = Variable(small(0)), Variable(down), Variable(self._tiles_of(0))
        with repeat_while(left.value >= own.value):
            left.value -= own.value
            expert.value += 1
            own.value = self._tiles_of(expert.value)
        row, end = let(self.starts[expert.value] + left.value * self.tile.rows), let(self.starts[expert.value + 1])
        return Corner(row, end, let(across * self.tile.columns), let(expert.value * self.spec.weight_rows))


def prefetch_weights(spec: CudaMatmul, launch: Launch) -> None:
    """While the kernel before still runs. With few rows, the wait for weights would be most of the time."""
    if spec.experts:  # which will be read is not known yet
        return
    size = min(spec.weight_rows * spec.slabs * SLAB, _CACHED_BYTES)
    weights = Memory(launch.operand(WEIGHTS), torch.uint8)
    with when(equal(launch.warp, 0) & (launch.block < size // _PREFETCH_BYTES)):
        for piece in strided(launch.block + launch.lane * launch.blocks, size // _PREFETCH_BYTES, WARP * launch.blocks):
            ptx("cp.async.bulk.prefetch.L2.global", weights.at(piece * _PREFETCH_BYTES), word(_PREFETCH_BYTES))


class WarpMatmul:
    def __init__(self, spec: CudaMatmul, tile: WarpTile, launch: Launch) -> None:
        self.spec, self.tile, self.launch = spec, tile, launch
        launch.begin(WARP * tile.warps_down * tile.warps_across)
        if launch.overlaps:
            prefetch_weights(spec, launch)
        self.x, self.weights = launch.memory(spec.x.dtype), launch.memory(torch.uint8)
        self.epilogue = Epilogue(spec, launch, tile.rows, tile.columns)
        self.stage_depth = min(tile.slabs, spec.slabs) * SLAB
        self.turns = divide_up(spec.slabs * SLAB, self.stage_depth)
        self.stages, self.stage_bytes = min(tile.stages, self.turns + 1), (tile.rows + tile.columns) * self.stage_depth
        self.ring = launch.shared(self.stages * self.stage_bytes, SWIZZLE_SPAN)
        self.factors = launch.shared(Epilogue.shared_bytes(spec, tile.rows, tile.columns))

    def emit(self) -> None:
        spec, tile, launch = self.spec, self.tile, self.launch
        down, across = split(launch.warp, tile.warps_across)
        rows, columns = tile.rows // tile.warps_down, tile.columns // spec.halves // tile.warps_across
        share = Share(let(down * rows), range(0, rows, 16), let(across * columns), columns)
        order = TileOrder(spec, tile, launch)
        for number in strided(launch.block, order.count, launch.blocks):
            corner = order.corner(number)
            self.epilogue.fetch(self.factors, corner, launch.thread, launch.threads)
            self.epilogue.emit(self._product(share, corner), share)
            launch.sync()

    def _product(self, share: Share, corner: Corner) -> Sums:
        spec, launch = self.spec, self.launch
        for turn in strided(0, self.stages - 1):
            self._load(turn, turn, corner)
            ptx("cp.async.commit_group")
        first, columns = weight_pieces(spec, share)
        sums, products = (
            Sums(spec.operands, len(share.row_pieces), len(columns)),
            WarpProducts(spec.operands, launch.lane),
        )
        stage, free = Variable(small(0)), Variable(small(self.stages - 1))
        for turn in strided(0, self.turns):
            ptx("cp.async.wait_group", self.stages - 2)
            launch.sync()
            if self.turns >= self.stages:
                with when(turn + (self.stages - 1) < self.turns):
                    self._load(turn + (self.stages - 1), free.value, corner)
            ptx("cp.async.commit_group")
            x, weights = self._tiles(stage.value)
            products.multiply(sums, Operand(x, share.first_row, share.row_pieces), Operand(weights, first, columns))
            free.value = stage.value
            stage.value = select(stage.value < self.stages - 1, stage.value + 1, small(0))
        return sums

    def _tiles(self, stage: Expr) -> tuple[SharedTile, SharedTile]:
        x = SharedTile(let(self.ring + stage * self.stage_bytes), self.tile.rows, self.stage_depth)
        return x, SharedTile(x.start + x.rows * x.row_bytes, self.tile.columns, self.stage_depth)

    def _load(self, turn: Expr, stage: Expr, corner: Corner) -> None:
        spec, team, (row, end, weight_row, _) = self.spec, (self.launch.thread, self.launch.threads), corner
        done, stride = let(turn * (self.stage_depth // spec.operands.itemsize)), spec.slabs * SLAB
        x, weights = self._tiles(stage)
        memory = self.x.row(row, spec.x.stride) + done
        x.fill(
            Source(memory, spec.x.stride, end - row, spec.depth - done, spec.alignment),
            spec.operands,
            *team,
        )
        memory = self.weights.row(corner.stacked_row, stride) + (done := turn * self.stage_depth)
        weights.fill(Source(memory, stride, spec.weight_rows - weight_row, stride - done, VECTOR), torch.uint8, *team)
