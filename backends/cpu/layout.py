"""The kernels that number rows: the tokens that are not padding, and the tokens' choices by expert."""

import torch

from graphopt.backends.cpu.call import Call
from graphopt.backends.script import Expr, Variable, equal, least, let, loop, most, when
from graphopt.backends.steps import Routes
from graphopt.ir.ops import QUERY_ONLY, REAL


def emit_layout(run: Call) -> None:
    roles = run.pointer(torch.int8)
    spans, places, slots = (run.pointer(torch.int32) for _ in range(3))
    batch, length, count = run.size(), run.size(), Variable(0)
    for row in loop(batch):
        spans[3 * row] = first = let(count.value)
        for position in loop(length):
            slots[row * length + position] = -1
        for field, role in enumerate((REAL, QUERY_ONLY), 1):
            for position in loop(length):
                with when(equal(roles[row * length + position], role)):
                    places[2 * count.value], places[2 * count.value + 1] = row, position
                    slots[row * length + position] = count.value
                    count.value += 1
            spans[3 * row + field] = count.value - first
    run.set_size(count.value)


def emit_routes(spec: Routes, run: Call) -> None:
    """A counting sort."""
    choices = run.pointer(torch.int64)
    starts, places, slots = (run.pointer(torch.int32) for _ in range(3))
    tokens, nexts = run.size(), run.scratch(torch.int32, spec.experts)

    def choice(cell: Expr) -> Expr:
        return let(most(least(choices[cell], spec.experts - 1), 0))

    for expert in loop(spec.experts):
        nexts[expert] = 0
    for cell in loop(tokens * spec.k):
        nexts[expert := choice(cell)] += 1
        with when(~equal(expert, choices[cell])):
            run.report_fault()
    starts[0] = 0
    for expert in loop(spec.experts):
        starts[expert + 1] = starts[expert] + nexts[expert]
        nexts[expert] = starts[expert]
    for token in loop(tokens):
        for rank in loop(spec.k):
            expert = choice(token * spec.k + rank)
            slots[token * spec.k + rank] = row = let(nexts[expert])
            places[2 * row], places[2 * row + 1], nexts[expert] = token, rank, row + 1
