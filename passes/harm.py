"""Estimates what each change to a graph costs in quality, and which are best undone.

A change's harm is its own error, weighed by the gradient of a random projection of the outputs. One backward pass so
covers every layer. These are estimates that order the tries; the budget is held on measurements.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphopt.ir import Graph, Node, ancestry, evaluate, run
from graphopt.ir.interpreter import bind, resized
from graphopt.passes.base import Context

_ROWS = 512
_LONGEST = 1024  # tokens
_PROJECTIONS = 2
_PROGRESS = 0.75  # of the harm may remain, for a cure to be worth a try after the one before


class Harm(NamedTuple):
    error: float
    saving: float  # the work that undoing the change brings back


def estimate_harm(
    graph: Graph, changes: Mapping[Node, Node], context: Context, enough: int = _ROWS
) -> dict[Node, Harm]:
    """Starts with the change whose undoing buys the most quality for its cost in time."""
    errors, savings = dict.fromkeys(changes, 0.0), dict.fromkeys(changes, 1.0)
    random, rows = torch.Generator().manual_seed(0), 0
    for sample in context.samples or [context.example]:
        found = _weighed_errors(graph, changes, shortened(graph, sample, _LONGEST), random)
        for node, by_row in found.items():
            errors[node] += float(by_row.sum().nan_to_num(1e30))
            savings[node] += by_row.numel() * node.shape[-1] * (node.args[1].shape[1] if node.op == "linear" else 128)
        if (rows := rows + max(by_row.numel() for by_row in found.values())) >= enough:
            break
    return {node: Harm(errors[node], savings[node]) for node in sorted(changes, key=lambda x: -errors[x] / savings[x])}


def shortened(graph: Graph, sample: Mapping[str, Tensor], longest: int) -> Mapping[str, Tensor]:
    """Gradients keep every layer's values, which for a long row would take much memory."""
    sizes, lengths = bind(graph, sample)[1], {(x.args[5] or x.args[1]).shape[1] for x in graph.find("attention")}
    cut = {size: longest for size in lengths if sizes.get(size, 0) > longest}
    return resized(graph, sample, sizes | cut) if cut and not graph.find("foreign") else sample


def _weighed_errors(
    graph: Graph, changes: Mapping[Node, Node], sample: Mapping[str, Tensor], random: torch.Generator
) -> dict[Node, Tensor]:
    values, sizes = bind(graph, sample)
    errors, known = {}, set(graph.nodes)
    read = known.intersection(ancestry(changes.values(), lambda node: () if node in known else node.operands))

    def record(node: Node, value: Tensor) -> None:
        if node in read:
            values[node] = value
        if node in changes:
            errors[node] = evaluate([changes[node]], values, sizes)[0] - value

    projections = output_gradients(graph, list(changes), sample, record, random, _PROJECTIONS)
    return {
        node: torch.stack([(gradient * errors[node]).sum(-1).square() for gradient in gradients]).sum(0)
        for node, *gradients in zip(changes, *projections)
    }


def output_gradients(
    graph: Graph,
    nodes: Sequence[Node],
    sample: Mapping[str, Tensor],
    record: Callable[[Node, Tensor], None],
    random: torch.Generator,
    projections: int,
) -> list[Sequence[Tensor]]:
    """For each random projection of the outputs, its gradient at each of the nodes. `record` sees every value."""
    probes: dict[Node, Any] = dict.fromkeys(nodes)

    def probe(node: Node, value: Tensor) -> Tensor | None:
        record(node, value.detach())
        if node not in probes:
            return None
        probes[node] = torch.zeros((), requires_grad=True).expand_as(value)
        return value + probes[node]

    found: list[Sequence[Tensor]] = []
    with torch.set_grad_enabled(projections > 0):
        outputs = [x[x.abs() < 1e20] for x in run(graph, sample, probe) if x.requires_grad]
        for more in reversed(range(projections if outputs else 0)):
            parts = [x @ torch.randn(x.shape, generator=random) / x.detach().norm().clamp(min=1e-9) for x in outputs]
            found.append(torch.autograd.grad(parts, [*probes.values()], retain_graph=more > 0, materialize_grads=True))
    return found or [[torch.zeros(x.shape) for x in probes.values()]]


def cheapest_cures(harms: Mapping[Node, Harm]) -> Iterator[list[Node]]:
    """Sets of changes to undo, each dearer and more effective than the last. The last is all of them.

    A set is the best few by ratio and one more, which may be a large layer that does most of the harm.
    """
    nodes = list(harms)
    cured, spent = (list(itertools.accumulate(column, initial=0.0)) for column in zip(*harms.values()))
    options = (
        (spent[few] + harms[nodes[extra]].saving, cured[-1] - cured[few] - harms[nodes[extra]].error, few, extra)
        for few, extra in itertools.combinations_with_replacement(range(len(nodes)), 2)
    )
    remaining = cured[-1]
    for _, left, few, extra in sorted(options):
        if cured[-1] * 1e-4 < remaining and left < _PROGRESS * remaining and few + 1 < len(nodes):
            remaining = left
            yield [*nodes[:few], nodes[extra]]
    yield nodes
