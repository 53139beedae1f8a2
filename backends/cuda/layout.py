"""The kernels that prepare a call: to fill its frame, to number its real tokens, and to sort them by expert."""

from collections.abc import Iterator

import torch

from graphopt.backends.cuda.launch import Launch
from graphopt.backends.cuda.script import WARP, Memory, running_sum, shuffle, small, split, strided, warp_call, word
from graphopt.backends.cuda.shared import load_word, store_word
from graphopt.backends.cuda.specs import Begin
from graphopt.backends.script import (
    Expr,
    Variable,
    divide_up,
    equal,
    integer,
    least,
    let,
    loop,
    most,
    pure,
    select,
    when,
)
from graphopt.backends.steps import Routes
from graphopt.ir.ops import PADDING, QUERY_ONLY, REAL
from graphopt.runtime.cuda.frame import BEGIN_THREADS, FAULT

_WARPS, _ROUTING_WARPS = 32, 16


def emit_begin(spec: Begin, launch: Launch) -> None:
    launch.begin(BEGIN_THREADS)
    thread = let(integer(launch.block) * BEGIN_THREADS + integer(launch.thread))
    with when(equal(thread, 0)):
        for cell in range(spec.cells):
            launch.frame[cell] = launch.operand(cell)
    for number, (cell, dtype, limit) in enumerate(spec.ids, spec.cells):
        for position in strided(thread, launch.operand(number), integer(launch.blocks) * BEGIN_THREADS):
            value = let(integer(Memory(launch.operand(cell), dtype)[position]))
            with when((value < 0) | (value >= limit)):
                Memory(launch.operand(FAULT), torch.int32)[0] = small(1)


class LayoutKernel:
    """One block counts each row's tokens, sums the counts, and then places the tokens. A warp takes a row at a time."""

    def __init__(self, launch: Launch) -> None:
        launch.begin(_WARPS * WARP)
        self.launch, self.roles = launch, launch.memory(torch.int8)
        self.spans, self.places, self.slots = (launch.memory(torch.int32) for _ in range(3))
        self.batch, self.length = (let(small(launch.sizes[size])) for size in (launch.size(), launch.size()))

    def emit(self) -> None:
        launch = self.launch
        for row in strided(launch.warp, self.batch, _WARPS):
            self._count(row)
        launch.sync()
        with when(equal(launch.warp, 0)):
            self._sum()
        launch.sync()
        for row in strided(launch.warp, self.batch, _WARPS):
            self._place(row)

    def _roles(self, row: Expr, turn: Expr) -> tuple[Expr, Expr, list[Expr]]:
        """This lane's position and role, and the lanes that are real and that are query-only."""
        position = let(small(turn) * WARP + self.launch.lane)
        role = small(self.roles.row(row, self.length)[least(position, self.length - 1)])
        role = let(select(position < self.length, role, small(PADDING)))
        return position, role, [warp_call("ballot", "uint32", equal(role, wanted)) for wanted in (REAL, QUERY_ONLY)]

    def _count(self, row: Expr) -> None:
        counts = [Variable(small(0)) for _ in range(2)]
        for turn in loop(divide_up(self.length, WARP)):
            for count, lanes in zip(counts, self._roles(row, turn)[2]):
                count.value += _ones(lanes)
        with when(equal(self.launch.lane, 0)):
            self.spans[3 * row + 1], self.spans[3 * row + 2] = counts[0].value, counts[0].value + counts[1].value

    def _sum(self) -> None:
        lane, before = self.launch.lane, Variable(small(0))
        for start in strided(0, self.batch, WARP):
            row = let(start + lane)
            count = let(select(row < self.batch, self.spans[3 * least(row, self.batch - 1) + 2], small(0)))
            total = let(before.value + running_sum(count, lane))
            with when(row < self.batch):
                self.spans[3 * row] = total - count
            before.value = shuffle("shfl", total, WARP - 1)
        with when(equal(lane, 0)):
            self.launch.set_size(before.value)

    def _place(self, row: Expr) -> None:
        first = let(self.spans[3 * row])
        nexts, earlier = (
            [Variable(first), Variable(first + self.spans[3 * row + 1])],
            (word(1) << word(self.launch.lane)) - word(1),
        )
        for turn in loop(divide_up(self.length, WARP)):
            position, role, lanes = self._roles(row, turn)
            real, query_only = (token.value + _ones(own & earlier) for token, own in zip(nexts, lanes))
            slot = let(select(equal(role, REAL), real, select(equal(role, QUERY_ONLY), query_only, small(-1))))
            with when(position < self.length):
                self.slots.row(row, self.length)[position] = slot
            with when(slot >= 0):
                self.places.store(2 * slot, [row, position])
            for token, own in zip(nexts, lanes):
                token.value += _ones(own)


class RoutesKernel:
    """A block takes an expert, and each of its warps a run of the choices: once to count, and once to place them."""

    def __init__(self, spec: Routes, launch: Launch) -> None:
        launch.begin(_ROUTING_WARPS * WARP)
        self.spec, self.launch, self.choices = spec, launch, launch.memory(torch.int64)
        self.starts, self.places, self.slots = (launch.memory(torch.int32) for _ in range(3))
        self.cells = let(small(launch.sizes[launch.size()]) * spec.k)
        self.counts = launch.shared(2 * 4 * _ROUTING_WARPS)

    def emit(self) -> None:
        launch = self.launch
        for expert in launch.units(self.spec.experts):
            lower, own = Variable(small(0)), Variable(small(0))
            for _, choice in self._own_choices():
                lower.value += _ones(warp_call("ballot", "uint32", choice < expert))
                own.value += _ones(warp_call("ballot", "uint32", equal(choice, expert)))
            with when(equal(launch.lane, 0)):
                store_word(self.counts + 8 * launch.warp, lower.value)
                store_word(self.counts + 8 * launch.warp + 4, own.value)
            launch.sync()
            row = Variable(small(0))
            for warp in range(_ROUTING_WARPS):
                lowers, owns = (load_word(self.counts + 8 * warp + at, "int32") for at in (0, 4))
                row.value += lowers + select(launch.warp > warp, owns, small(0))
            with when(equal(launch.thread, 0)):
                self.starts[expert] = row.value
                self.starts.store(self.spec.experts, [self.cells], equal(expert, 0))
            self._place(expert, row)
            launch.sync()

    def _own_choices(self) -> Iterator[tuple[Expr, Expr]]:
        """Past the end, a choice is of an expert that does not exist."""
        launch, last = self.launch, self.spec.experts - 1
        run = let(divide_up(self.cells, _ROUTING_WARPS * WARP) * WARP)
        for start in strided(launch.warp * run, let(least(launch.warp * run + run, self.cells)), WARP):
            cell = let(start + launch.lane)
            given = let(self.choices[least(cell, self.cells - 1)])
            launch.report_fault((given < 0) | (given > last))
            yield cell, let(select(cell < self.cells, small(most(least(given, last), 0)), small(last + 1)))

    def _place(self, expert: Expr, row: Variable) -> None:
        earlier = (word(1) << word(self.launch.lane)) - word(1)
        for cell, choice in self._own_choices():
            lanes = warp_call("ballot", "uint32", equal(choice, expert))
            with when(equal(choice, expert)):
                self.slots[cell] = slot = let(row.value + _ones(lanes & earlier))
                self.places.store(2 * slot, split(cell, self.spec.k))
            row.value += _ones(lanes)


def _ones(lanes: Expr) -> Expr:
    return pure("__popc", "int32", lanes)
