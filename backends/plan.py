"""Groups steps into stages and gives each buffer its memory. The result is the program that the runtime follows.

Steps that work row by row, such as everything between two attentions, form one stage. A thread takes a block of rows
through a whole stage without waiting for the others, and what the stage makes and uses up stays in that thread's cache.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import sympy

from graphopt.backends.fusion import base
from graphopt.backends.lowering import Lowered
from graphopt.backends.steps import Attention, CachedAttention, Layout, Matmul, Routes, Rows, Step
from graphopt.ir import Node, Size
from graphopt.ir.serial import Constants
from graphopt.ir.sizes import plain, product, quotient, symbol
from graphopt.ir.text import dtype_name

_BLOCK_ROWS = 120  # enough to use each weight many times; few enough for the second-level cache
# Pieces for each thread. In attention, rows differ in length.
_SHARES = {Matmul: 1, Rows: 1, Attention: 8, CachedAttention: 2, Layout: 0, Routes: 0}


def plan(lowered: Lowered, constants: Constants, in_blocks: bool = True) -> dict[str, Any]:
    """Unless `in_blocks`, each step is a stage of its own, as on a GPU."""
    stages = _stages(lowered.steps) if in_blocks else [_Stage([step]) for step in lowered.steps]
    memory = _Memory(lowered, stages)
    sizes: dict[Size, int] = {}

    def size(value: Size) -> int:
        return sizes.setdefault(plain(value), len(sizes))

    def operand(node: Node, offset: int = 0, layout: str = "plain") -> dict[str, Any]:
        is_weight = node.op == "constant"
        place = {"weight": constants.name(node.tensor), "layout": layout} if is_weight else memory.places[node]
        return {**place, "offset": offset * lowered.dtypes.get(node, node.dtype).itemsize}

    def describe(step: Step) -> dict[str, Any]:
        factor, unit = sympy.sympify(step.rows).as_coeff_Mul()  # a count of tokens is known only as the program runs
        operands = [operand(read.node, read.offset, read.layout) for read in step.reads]
        operands += [*map(operand, step.writes), *({"size": size(value)} for value in step.sizes)]
        return {
            "kernel": step.kernel.name,
            "origin": step.writes[0].origin,
            "operands": operands,
            "rows": [size(unit), int(factor)],
            "work": size(step.work),
            "shares": next(count for kind, count in _SHARES.items() if isinstance(step.kernel, kind)),
        }

    described = [{"block": stage.block, "steps": [*map(describe, stage.steps)]} for stage in stages]
    return {
        "inputs": [node.attrs["name"] for node in lowered.inputs],
        "outputs": [
            {"dtype": dtype_name(node.dtype), "shape": [_at_most(size, lowered) for size in node.shape]}
            for node in lowered.outputs
        ],
        "sizes": [_at_most(value, lowered) for value in sizes],
        "slots": [_at_most(value, lowered) for value in memory.slots],
        "stages": described,
    }


def _at_most(size: Size, lowered: Lowered) -> str:
    return str(sympy.sympify(size).xreplace(lowered.counts))


@dataclass(eq=False)
class _Stage:
    steps: list[Step] = field(default_factory=list)
    written: set[Node] = field(default_factory=set)

    @property
    def block(self) -> int:
        return _BLOCK_ROWS if len(self.steps) > 1 else 0

    def admits(self, step: Step) -> bool:
        if not all(isinstance(x.kernel, Matmul | Rows) for x in (self.steps[0], step)):
            return False
        return step.rows == self.steps[0].rows and all(read.by_row for read in step.reads if read.node in self.written)


def _stages(steps: list[Step]) -> list[_Stage]:
    stages: list[_Stage] = []
    for step in steps:
        if not stages or not stages[-1].admits(step):
            stages.append(_Stage())
        stages[-1].steps.append(step)
        stages[-1].written.update(step.writes)
    return stages


class _Memory:
    """Buffers whose sizes differ only by a factor share slots."""

    def __init__(self, lowered: Lowered, stages: list[_Stage]) -> None:
        self.places: dict[Node, dict[str, int]] = {node: {"input": n} for n, node in enumerate(lowered.inputs)}
        self.places |= {base(node): {"output": n} for n, node in enumerate(lowered.outputs)}
        self.slots: list[Size] = []
        self._dtypes = lowered.dtypes
        self._free: dict[Hashable, list[int]] = defaultdict(list)
        self._kinds: dict[Node, Hashable] = {}
        last_stage = {node: stage for stage in stages for step in stage.steps for node in _touched(step)}
        for stage in stages:
            local = [node for step in stage.steps for node in step.writes if last_stage[node] is stage]
            self._place_stage(stage, [node for node in local if node not in self.places and stage.block])
            for node in [node for node in self._kinds if last_stage[node] is stage]:
                self._release(node)

    def _place_stage(self, stage: _Stage, local: list[Node]) -> None:
        sizes = {node: quotient(self._bytes(node), stage.steps[0].rows) for node in local}
        row_bytes = {node: size for node, size in sizes.items() if isinstance(size, int)}
        last_step = {node: step for step in stage.steps for node in _touched(step)}
        for step in stage.steps:
            for node in step.writes:
                if node in row_bytes:
                    self._claim(node, symbol("threads") * _BLOCK_ROWS * row_bytes[node], kind=("row", row_bytes[node]))
                    self.places[node]["row_bytes"] = row_bytes[node]
                elif node not in self.places:
                    self._claim(node, self._bytes(node), kind=sympy.sympify(self._bytes(node)).as_coeff_Mul()[1])
            for node in [node for node in row_bytes if last_step[node] is step]:
                self._release(node)

    def _bytes(self, node: Node) -> Size:
        return product(node.shape) * self._dtypes[node].itemsize

    def _claim(self, node: Node, size: Size, kind: Hashable) -> None:
        if not self._free[kind]:
            self._free[kind].append(len(self.slots))
            self.slots.append(size)
        slot = min(self._free[kind], key=lambda slot: abs(_factor(self.slots[slot]) - _factor(size)))
        self._free[kind].remove(slot)
        self.slots[slot] = max(self.slots[slot], size, key=_factor)
        self.places[node], self._kinds[node] = {"slot": slot}, kind

    def _release(self, node: Node) -> None:
        self._free[self._kinds.pop(node)].append(self.places[node]["slot"])


def _touched(step: Step) -> list[Node]:
    return [*(read.node for read in step.reads), *step.writes]


def _factor(size: Size) -> int:
    return int(sympy.sympify(size).as_coeff_Mul()[0])
