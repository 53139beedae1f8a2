"""What the samples show of a graph's inner values. Padding never enters, as the graph is packed by then."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt.errors import QualityError
from graphopt.ir import Graph, Node, evaluate
from graphopt.ir.interpreter import bind
from graphopt.passes.base import Context

_ROWS = 2048  # kept for each layer


@dataclass(frozen=True)
class Activations:
    rows: Tensor  # some of them, in the samples' order
    low: Tensor  # of each channel, over all rows
    high: Tensor


def observe(graph: Graph, context: Context) -> Mapping[Node, Activations]:
    """What enters each linear."""
    return context.once(("activations", graph), lambda: _observe(graph, context))


def _observe(graph: Graph, context: Context) -> Mapping[Node, Activations]:
    readers = {node.args[0]: node for node in graph.find("linear")}
    parts: dict[Node, list[Activations]] = defaultdict(list)
    random = torch.Generator().manual_seed(0)

    def record(node: Node, value: Tensor) -> None:
        if node in readers and len(rows := value.reshape(-1, value.shape[-1])):
            low, high = rows.amin(0), rows.amax(0)
            if not (high - low).isfinite().all():
                raise QualityError(f"the input of {readers[node].origin} is not finite on the samples: it has no range")
            some = torch.randperm(len(rows), generator=random)[: -(-_ROWS // len(context.samples))]
            parts[node].append(Activations(rows[some], low, high))

    for sample in context.samples:
        values, sizes = bind(graph, sample)
        for node, value in values.items():
            record(node, value)
        evaluate(readers, values, sizes, record)
    return {
        node: Activations(
            torch.cat([part.rows for part in found]),
            torch.stack([part.low for part in found]).amin(0),
            torch.stack([part.high for part in found]).amax(0),
        )
        for node, found in parts.items()
    }
