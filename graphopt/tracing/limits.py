"""The sizes at which a captured graph holds."""

import bisect
import itertools
from collections.abc import Callable, Mapping

import sympy

from graphopt.errors import CaptureError, OptionError
from graphopt.ir import Graph, Node, Size, ancestry, evaluate
from graphopt.ir.interpreter import bind
from graphopt.ir.ops import MATMULS
from graphopt.ir.sizes import compute, is_symbolic
from graphopt.runtime.formulas import formulas
from graphopt.tracing.export import Exported
from graphopt.tracing.original import Inputs

Ranges = dict[Size, tuple[int, int]]
LONGEST = 2**17  # for a model with no limit of its own
MOST_ROWS = 2**20


def find_ranges(graph: Graph, exported: Exported, max_length: int | None) -> Ranges:
    ranges = {}
    for size, (least, most) in exported.ranges().items():
        most = int(min(most, MOST_ROWS if str(size) == "batch" else max_length or LONGEST))
        ranges[size] = least, _table_limit(graph, exported.example, size, _guard_limit(exported, size, most))
        if max_length and str(size) == "length" and ranges[size][1] < max_length:
            raise OptionError(f"max_length is {max_length}, but the model takes {ranges[size][1]} positions at most")
    return ranges


def find_conditions(exported: Exported, ranges: Ranges, works_at: Callable[[Size, int], bool]) -> list[str]:
    """The guards that some sizes within the ranges break."""
    conditions = []
    for guard in dict.fromkeys(map(exported.size, exported.guards)):
        symbols = sorted(guard.free_symbols, key=str)
        if (excluded := _excluded(guard)) is not None:
            # Mostly about strides, as when a slice takes a whole table. One size can simply be tried.
            least, most = ranges[symbols[0]]
            is_harmless = not max(least, 2) <= excluded <= most or works_at(symbols[0], excluded)
        else:
            points = itertools.product(*(_telling_values(*ranges[size], len(symbols)) for size in symbols))
            is_harmless = all(map(_tester(guard), (dict(zip(map(str, symbols), point)) for point in points)))
        conditions += [] if is_harmless else [str(guard)]
    return conditions


def _excluded(guard: Size) -> int | None:
    """The one value that a guard such as `length != 512` rules out, whichever way round it is written."""
    if not isinstance(guard, sympy.Ne) or len(guard.free_symbols) != 1:
        return None
    (size,), gap = guard.free_symbols, guard.lhs - guard.rhs
    return next((int(value) for value in (size - gap, size + gap) if value.is_Integer), None)


def _telling_values(least: int, most: int, axes: int) -> list[int]:
    """All of one axis's first values; fewer where they are crossed with another's."""
    values = range(max(least, 2), most + 1)
    return [*values[: round(20_000 ** (1 / axes))], *values[:: len(values) // 7 + 1], *values[-1:]]


def _tester(guard: Size) -> Callable[[Mapping[str, int]], bool]:
    holds = formulas([str(guard)])

    def test(sizes: Mapping[str, int]) -> bool:
        try:
            return bool(holds(sizes)[0])
        except NameError as error:
            raise CaptureError(f"the model branches on {guard}, which graphopt cannot check at a call") from error

    return test


def _guard_limit(exported: Exported, size: Size, most: int) -> int:
    """The largest value at which the guards on this size alone hold."""
    tests = [
        _tester(guard)
        for guard in set(map(exported.size, exported.guards))
        if guard.free_symbols == {size} and not isinstance(guard, sympy.Ne)
    ]
    name = str(size)
    return next((value for value in range(most, 1, -1) if all(test({name: value}) for test in tests)), most)


def lookups_of(node: Node) -> list[tuple[Node, Size]]:
    """The ids with which a node looks things up, and how many entries each has to choose from."""
    if node.op == "index":
        return [pair for pair in zip(node.args[1], node.args[0].shape) if pair[0]]
    if node.op == "gather":
        return [(node.args[2], node.args[0].shape[node.args[1]])]
    return [(node.args[1], node.args[0].shape[0])] if node.op == "embedding" else []


def counts_positions(ids: Node, size: Size) -> bool:
    sources = ancestry([ids])
    is_cheap = all(node.op not in MATMULS and node.shape.count(size) < 2 for node in sources)
    return is_cheap and any(node.op in ("arange", "cumsum") and node.shape[-1] == size for node in sources)


def _table_limit(graph: Graph, example: Inputs, size: Size, most: int) -> int:
    """The largest value of `size` at which positions stay inside the tables that they index."""
    lookups = [pair for node in graph.nodes for pair in lookups_of(node)]
    lookups = [(ids, rows) for ids, rows in lookups if not is_symbolic(rows) and counts_positions(ids, size)]

    def overflows(value: int) -> bool:
        values, sizes = bind(graph, example)
        sizes[size] = value
        full = {node: x.max().expand([compute(s, sizes) for s in node.shape]) for node, x in values.items()}
        try:
            found = evaluate([ids for ids, _ in lookups], full, sizes)
        except IndexError, RuntimeError:  # an earlier lookup has overflowed
            return True
        return any(int(ids.max()) >= rows for ids, (_, rows) in zip(found, lookups))

    return 1 + bisect.bisect_left(range(2, most + 1), True, key=overflows) if lookups else most
