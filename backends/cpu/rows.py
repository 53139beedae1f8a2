"""Everything that is not a product: norms, quantizing, reductions and the long tail, one row at a time.

Norms and quantizing are written on vectors. The rest are plain inner loops, which LLVM turns into vectors.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator

import torch

from graphopt.backends.cpu.call import Call, load
from graphopt.backends.cpu.elements import CpuElements
from graphopt.backends.cpu.functions import unary
from graphopt.backends.cpu.script import Pointer, bits, fold, prefetch, shuffle, vectors, widen
from graphopt.backends.elements import COMBINE, Index, identity, literal
from graphopt.backends.script import (
    ROUNDER,
    Expr,
    Variable,
    cast,
    divide_up,
    equal,
    integer,
    kind,
    least,
    let,
    loop,
    most,
    real,
    select,
    splat,
    when,
)
from graphopt.backends.steps import Rows
from graphopt.ir import Node, ancestry
from graphopt.ir.ops import REDUCTIONS
from graphopt.ir.sizes import is_static
from graphopt.runtime.memory import LINE

Reader = Callable[[Expr, int], Expr]  # a vector of a row, from its start and its lanes

_PARTIALS = 64  # a long sum is split into this many, which vectors can add at once


class _Places(CpuElements):
    """Gives the place of an element of `source`, and not its value."""

    def __init__(self, elements: CpuElements, source: Pointer) -> None:
        self.memory, self.sizes, self._source = elements.memory, elements.sizes, source

    def load(self, memory: Pointer, index: Expr) -> Expr:
        return integer(index) if memory is self._source else super().load(memory, index)


class RowsKernel:
    def __init__(self, spec: Rows, run: Call) -> None:
        self.spec, self.run, self.lanes = spec, run, 4 * run.isa.lanes  # four at once hide each one's latency
        inputs = {node: run.pointer(node.dtype) for node in spec.fragment.inputs}
        self.outputs = {node: run.pointer(dtype) for node, dtype in zip(spec.fragment.outputs, spec.dtypes)}
        self.elements = CpuElements(inputs, {size: run.size() for size in spec.symbols})

    def emit(self) -> None:
        elements, shape = self.elements, self.spec.fragment.outputs[-1].shape
        for row in loop(*self.run.own_rows()):
            for index in self._grid(elements.unflatten(shape[: self.spec.lead], row), shape[self.spec.lead : -1]):
                for node, output in self.outputs.items():
                    if node.op != "minmax":  # its quantize writes it
                        self._row(node, index, output + elements.flatten(node.shape, [*index, 0]))
                        elements.memory[node] = output
        with when(~equal(elements.faulty.value, 0)):
            self.run.report_fault()

    def _grid(self, index: Index, shape: tuple[Expr, ...]) -> Iterator[Index]:
        if not shape:
            yield index
        else:
            for position in loop(self.elements.size(shape[0])):
                yield from self._grid([*index, position], shape[1:])

    def _row(self, node: Node, index: Index, output: Pointer) -> None:
        if node.op in ("norm", "quantize", "cumsum"):
            getattr(self, f"_{node.op}")(node, index, output)
        elif node.op in REDUCTIONS:
            (self._reduce_row if node.attrs["dim"] == node.rank - 1 else self._reduce_across)(node, index, output)
        else:
            for column in self._columns(node):
                self.run.store(output, column, self.elements.compute(node, [*index, column][: node.rank]))

    def _columns(self, node: Node) -> Iterator[Expr]:
        """A loop for each run of columns in which every `cat` and `rotary` reads one place."""
        width, cuts = (node.shape or (1,))[-1], set()
        for source in ancestry([node]) if is_static([width]) else ():
            if source.shape[-1:] == (width,) and source.op == "rotary":
                cuts.add(width // 2)
            elif source.shape[-1:] == (width,) and source.op == "cat" and source.attrs["dim"] == source.rank - 1:
                cuts.update(itertools.accumulate(part.shape[-1] for part in source.args[0][:-1]))
        for start, stop in itertools.pairwise([0, *sorted(cuts), self.elements.size(width)]):
            yield from loop(start, stop)

    def _reader(self, node: Node, index: Index, width: int) -> Reader:
        """Arithmetic on stored rows is done on vectors as they are read. Anything else is first written to scratch."""
        stored = node.args[0] if node.op == "reshape" else node
        if node.shape[-1:] == (width,) and stored in self.elements.memory:
            row = self.elements.memory[stored] + self.elements.flatten(
                node.shape, [*index, 0][len(index) + 1 - node.rank :]
            )
            return functools.partial(load, row)
        if node.shape[-1:] == (width,) and (source := self._gathered_from(node)):
            return functools.partial(load, self._gathered_row(node, index, source))
        if node.op in ("add", "sub", "mul") and all(
            isinstance(x, Node) and x.shape[-1:] == (width,) for x in node.args
        ):
            left, right = (self._reader(x, index, width) for x in node.args)
            return lambda start, lanes: COMBINE[node.op](left(start, lanes), right(start, lanes))
        row = self.run.scratch(torch.float32, width)
        for column in self._columns(node):
            row[column] = self.elements.at(node, [*index, column])
        return row.load

    def _gathered_from(self, node: Node) -> Pointer | None:
        """The memory whose whole rows a node only puts in another order, as dispatch and combine do."""
        if node.rank != 2 or not any(x.op in ("pack", "unpack") for x in ancestry([node])):
            return None
        while node not in self.elements.memory:
            is_move = node.op in ("reshape", "expand", "slice", "pack", "unpack") and node.attrs.get("fill") is None
            if not is_move or node.args[0].shape[-1:] != node.shape[-1:]:
                return None
            node = node.args[0]
        return self.elements.memory[node] if node.dtype.is_floating_point else None

    def _gathered_row(self, node: Node, index: Index, source: Pointer) -> Pointer:
        """The next one is fetched too, as the processor cannot guess where it lies."""
        places, last = _Places(self.elements, source), self.elements.size(node.shape[0]) - 1
        own, following = (source + places.at(node, [row, 0]) for row in (index[-1], let(least(index[-1] + 1, last))))
        for line in range(0, node.shape[1] * (2 if source.dtype == "uint16" else 4), LINE):
            prefetch(following.address + line)
        return own

    def _sum(self, width: int, term: Reader) -> Expr:
        total = Variable(real(0.0, self.lanes))
        for start, lanes in vectors(width, self.lanes):
            total.value += widen(term(start, lanes), self.lanes, real(0.0))
        return fold(operator.add, total.value)

    def _norm(self, node: Node, index: Index, output: Pointer) -> None:
        width = node.shape[-1]
        x, weight, bias = (part and self._reader(part, index, width) for part in node.args)
        mean = let(self._sum(width, x) * (1 / width)) if node.attrs["centred"] else None

        def centred(start: Expr, lanes: int) -> Expr:
            return let(x(start, lanes) if mean is None else x(start, lanes) - mean)

        variance = self._sum(width, lambda start, lanes: (lambda y: y * y)(centred(start, lanes))) * (1 / width)
        scale = let(1.0 / unary("sqrt", variance + node.attrs["eps"]))
        for start, lanes in vectors(width, self.lanes):
            y = centred(start, lanes) * scale
            y = y * weight(start, lanes) if weight else y
            output[start] = y + bias(start, lanes) if bias else y

    def _quantize(self, node: Node, index: Index, output: Pointer) -> None:
        width, (source, bounds) = node.shape[-1], node.args
        x = self._reader(source, index, width)
        if bounds.op == "minmax":
            row = self.run.scratch(torch.float32, width)
            low, high = self._range(x, row, width)
            self.outputs[bounds][self.elements.flatten(bounds.shape, [*index, 0])] = shuffle([low, high], [0, 1])
            x = row.load
        else:
            low, high = (self.elements.at(bounds, [*index, side]) for side in (0, 1))
        scale = let((2.0 ** node.attrs["bits"] - 1) / most(real(1e-30), high - low))
        shift = ROUNDER + self.run.isa.code_offset(node.attrs["bits"])
        for start, lanes in vectors(width, self.lanes):
            y = x(start, lanes) if bounds.op == "minmax" else least(high, most(low, x(start, lanes)))
            output[start] = cast(bits((y - low) * scale + shift, "int32"), "uint8")

    def _range(self, x: Reader, copy: Pointer, width: int) -> tuple[Expr, Expr]:
        """Of a row, which is copied. A NaN makes both NaN, so that it shows in the result as it would in float."""
        low, high, check = (Variable(real(value, self.lanes)) for value in (math.inf, -math.inf, 0.0))
        for start, lanes in vectors(width, self.lanes):
            copy[start] = y = let(x(start, lanes))
            low.value = least(low.value, widen(y, self.lanes, real(math.inf)))
            high.value = most(high.value, widen(y, self.lanes, real(-math.inf)))
            check.value += widen(y, self.lanes, real(0.0))
        total = fold(operator.add, check.value)
        lowest, highest = (
            let(select(equal(total, total), fold(choose, bound.value), total))
            for choose, bound in ((least, low), (most, high))
        )
        return lowest, highest

    def _cumsum(self, node: Node, index: Index, output: Pointer) -> None:
        total = Variable(literal(0, torch.float64 if node.dtype.is_floating_point else node.dtype))
        for column in loop(self.elements.size(node.shape[-1])):
            total.value += cast(self.elements.at(node.args[0], [*index, column]), kind(total.value))
            output[column] = total.value

    def _reduce_across(self, node: Node, index: Index, output: Pointer) -> None:
        """Whole rows are combined in order, so that rows of zeros, wherever they are, change no bit."""
        x, dim = node.args[0], node.attrs["dim"]

        def term(position: Expr, column: Expr) -> Expr:
            return self.elements.at(x, [*index[:dim], position, *index[dim + 1 :], column])

        if node.op.startswith("arg"):
            for column in self._columns(node):
                output[column] = self.elements.best(node, functools.partial(term, column=column))
            return
        for column in self._columns(node):
            output[column] = identity(node)
        for position in loop(self.elements.size(x.shape[dim])):
            for column in self._columns(node):
                output[column] = self.elements.combine(node, output[column], term(position, column))

    def _reduce_row(self, node: Node, index: Index, output: Pointer) -> None:
        x, width = node.args[0], self.elements.size(node.args[0].shape[-1])
        if node.op.startswith("arg"):
            output[0] = self.elements.best(node, lambda column: self.elements.at(x, [*index, column]))
        elif node.dtype != torch.float32 or (isinstance(width, int) and width < _PARTIALS // 2):
            total = Variable(identity(node))
            for column in loop(width):
                total.value = self.elements.combine(node, total.value, self.elements.at(x, [*index, column]))
            output[0] = total.value
        else:
            partials = self.run.scratch(node.dtype, _PARTIALS)
            partials[0] = splat(identity(node), _PARTIALS)
            for run in loop(divide_up(width, _PARTIALS)):
                for lane in loop(least(width - run * _PARTIALS, _PARTIALS)):
                    partials[lane] = self.elements.combine(
                        node, partials[lane], self.elements.at(x, [*index, run * _PARTIALS + lane])
                    )
            output[0] = fold(functools.partial(self.elements.combine, node), partials.load(0, _PARTIALS))
