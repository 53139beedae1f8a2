"""Linear layers on Hopper: one thread has the copy engine (TMA) fill a ring of stages, and warpgroups multiply them.

Blocks are persistent, and the ring runs on from one tile to the next, so loads never stop for an epilogue.
"""

import torch

from graphopt.backends.cuda.epilogue import Epilogue, Share
from graphopt.backends.cuda.launch import Launch
from graphopt.backends.cuda.matmul import WEIGHTS, TileOrder, X, prefetch_weights
from graphopt.backends.cuda.products import GROUP, GroupProducts, Operand, Sums
from graphopt.backends.cuda.script import WARP, branch, ptx, small, split, strided, word
from graphopt.backends.cuda.shared import SWIZZLE_SPAN, SharedTile
from graphopt.backends.cuda.specs import CudaMatmul, GroupTile
from graphopt.backends.script import Expr, Variable, equal, let, repeat_while, when
from graphopt.runtime.cuda.layouts import SLAB

_SHARED_BYTES, _RESERVED_BYTES = 228 * 1024, 1024 + 256  # a multiprocessor's; for each block, the system's and barriers
_MOST_STAGES = 8
_FEW_REGISTERS, _MANY_REGISTERS = 40, 232  # the producer gives up what two warpgroups of consumers need
_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"


class _Barriers:
    def __init__(self, launch: Launch, count: int, arrivals: int) -> None:
        self._start, self._lane = launch.shared(8 * count), launch.lane
        with when(launch.thread < count):
            ptx("mbarrier.init.shared.b64", self.at(launch.thread), word(arrivals))

    def at(self, number: Expr) -> Expr:
        return word(self._start + 8 * number)

    def wait(self, number: Expr, parity: Expr) -> None:
        """For the phase of this parity to end. A new barrier counts as past one of parity 1."""
        is_done = Variable(word(0))
        with repeat_while(equal(is_done.value, word(0))):
            ptx("mbarrier.try_wait.parity.shared.b64", is_done.value, self.at(number), word(parity))

    def arrive(self, number: Expr) -> None:
        """For the whole warp."""
        with when(equal(self._lane, 0)):
            ptx("mbarrier.arrive.shared.b64", self.at(number))


class _Cursor:
    """A place in the ring, and the parity of the lap."""

    def __init__(self, stages: int, position: Expr) -> None:
        lap, stage = split(position, stages)
        self._stages, self.stage, self.parity = stages, Variable(stage), Variable(lap & 1)

    def advance(self) -> None:
        self.stage.value += 1
        with when(equal(self.stage.value, self._stages)):
            self.stage.value, self.parity.value = small(0), self.parity.value ^ 1


class GroupMatmul:
    def __init__(self, spec: CudaMatmul, tile: GroupTile, launch: Launch) -> None:
        self.spec, self.tile, self.launch = spec, tile, launch
        self.team_threads, self.consumers = tile.groups * GROUP, tile.teams * tile.groups * GROUP
        self.trades_registers = tile.rows * tile.columns >= 128 * self.team_threads
        launch.begin(self.consumers + (GROUP if self.trades_registers else WARP), tile.resident, persistent=True)
        if self.trades_registers:
            launch.description["registers"] = (
                _FEW_REGISTERS * GROUP + _MANY_REGISTERS * self.consumers
            ) // launch.threads
        self.stage_bytes = (tile.rows + tile.columns) * SLAB
        self.factor_bytes = Epilogue.shared_bytes(spec, tile.rows, tile.columns)
        room = _SHARED_BYTES // tile.resident - _RESERVED_BYTES - tile.teams * self.factor_bytes
        self.stages = min(room // self.stage_bytes, _MOST_STAGES)
        self.ring = launch.shared(self.stages * self.stage_bytes, SWIZZLE_SPAN)
        self.factors = launch.shared(tile.teams * self.factor_bytes)
        warps, size = self.team_threads // WARP, spec.operands.itemsize
        self.full, self.empty = _Barriers(launch, self.stages, 1), _Barriers(launch, self.stages, warps)
        self.turn = _Barriers(launch, tile.teams, warps)
        self.maps = [
            launch.tensor_map(X, spec.depth * size, spec.x.stride * size, tile.rows),
            launch.tensor_map(WEIGHTS, spec.slabs * SLAB, spec.slabs * SLAB, tile.columns, spec.stacked_rows),
        ]

    def emit(self) -> None:
        launch = self.launch
        with when(equal(launch.thread, self.consumers)):
            for described in self.maps:
                ptx("prefetch.tensormap", described)
        prefetch_weights(self.spec, launch)
        ptx("fence.proxy.async.shared::cta")  # the copy engine must see the barriers
        launch.sync()
        branch((launch.warp >> 2) < self.consumers // GROUP, self._consume, self._produce)

    def _tiles(self, stage: Expr) -> tuple[SharedTile, SharedTile]:
        x = SharedTile(let(self.ring + stage * self.stage_bytes), self.tile.rows, SLAB)
        return x, SharedTile(x.start + x.rows * SLAB, self.tile.columns, SLAB)

    def _produce(self) -> None:
        launch = self.launch
        if self.trades_registers:
            ptx("setmaxnreg.dec.sync.aligned.u32", _FEW_REGISTERS)
        launch.wait()
        with when(equal(launch.thread, self.consumers)):
            order, cursor = TileOrder(self.spec, self.tile, launch), _Cursor(self.stages, small(0))
            for number in strided(launch.block, order.count, launch.blocks):
                corner = order.corner(number)
                for slab in strided(0, self.spec.slabs):
                    self.empty.wait(cursor.stage.value, cursor.parity.value ^ 1)
                    full = self.full.at(cursor.stage.value)
                    ptx("mbarrier.arrive.expect_tx.shared.b64", full, word(self.stage_bytes))
                    for tile, described, row in zip(
                        self._tiles(cursor.stage.value), self.maps, (corner.row, corner.stacked_row)
                    ):
                        ptx(_LOAD, word(tile.start), described, slab * SLAB, row, full)
                    cursor.advance()

    def _consume(self) -> None:
        tile, launch = self.tile, self.launch
        if self.trades_registers:
            ptx("setmaxnreg.inc.sync.aligned.u32", _MANY_REGISTERS)
        for _ in (X, WEIGHTS):  # only now, as what is held across the trade would be spilled
            launch.memory(torch.uint8)
        epilogue, order = Epilogue(self.spec, launch, tile.rows, tile.columns), TileOrder(self.spec, tile, launch)
        team, group = split((launch.warp >> 2), tile.groups)
        rows, thread = tile.rows // tile.groups, let(launch.thread & self.team_threads - 1)
        share = Share(
            let(group * rows + (launch.warp & 3) * 16), range(0, rows, 64), 0, tile.columns // self.spec.halves
        )
        factors, done = let(self.factors + team * self.factor_bytes), Variable(small(0))
        for number in strided(launch.block + team * launch.blocks, order.count, tile.teams * launch.blocks):
            epilogue.fetch(factors, order.corner(number), thread, self.team_threads)
            ptx("cp.async.commit_group")
            sums = self._product(team, done.value, let(group * rows), share)
            ptx("cp.async.wait_group", 0)
            ptx("bar.sync", word(1 + team), word(self.team_threads))
            epilogue.emit(sums, share)
            ptx("bar.sync", word(1 + team), word(self.team_threads))
            done.value += 1

    def _product(self, team: Expr, done: Expr, first_row: Expr, share: Share) -> Sums:
        """A team waits for its turn, as a parity cannot tell its own lap of the ring from the other team's."""
        spec, tile, products = self.spec, self.tile, GroupProducts(self.spec.operands)
        sums = Sums(spec.operands, len(share.row_pieces), tile.columns // 8)
        cursor, last = _Cursor(self.stages, let((done * tile.teams + team) * spec.slabs)), Variable(small(0))
        if tile.teams > 1:
            self.turn.wait(team, (done ^ team ^ 1) & 1)
        for slab in strided(0, spec.slabs):
            self.full.wait(cursor.stage.value, cursor.parity.value)
            x, weights = self._tiles(cursor.stage.value)
            products.multiply(sums, Operand(x, first_row, share.row_pieces), weights)
            ptx("wgmma.wait_group.sync.aligned", 1)
            with when(slab > 0):
                self.empty.arrive(last.value)
            last.value = cursor.stage.value
            cursor.advance()
        if tile.teams > 1:
            self.turn.arrive(team ^ 1)
        products.finish(sums)
        self.empty.arrive(last.value)
        return sums
