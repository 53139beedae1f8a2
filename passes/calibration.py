"""What the samples show of a graph's inner values. Padding never enters, as the graph is packed by then."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt.errors import QualityError
from graphopt.ir import Graph, Node, evaluate, run
from graphopt.ir.interpreter import bind
from graphopt.passes.base import Context

_ROWS = 2048  # kept for each layer
_HARM_ROWS = 512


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


def rank_by_harm(graph: Graph, changes: Mapping[Node, Node], context: Context) -> list[Node]:
    """The changed nodes, starting with the one whose undoing buys the most quality for its cost in time.

    A change's harm is its own error, weighed by the gradient of a random projection of the outputs. One backward pass
    so ranks every layer.
    """
    harm, cost = dict.fromkeys(changes, 0.0), dict.fromkeys(changes, 1.0)
    random, rows = torch.Generator().manual_seed(0), 0
    for sample in context.samples or [context.example]:
        errors, probes = {}, {}
        values, sizes = bind(graph, sample)

        def record(node: Node, value: Tensor) -> Tensor | None:
            values[node] = value.detach()  # noqa: B023
            if node not in changes:
                return None
            errors[node] = evaluate([changes[node]], values, sizes)[0] - value.detach()  # noqa: B023
            probes[node] = torch.zeros_like(value, requires_grad=True)  # noqa: B023
            return value + probes[node]  # noqa: B023

        with torch.enable_grad():
            outputs = [x[x.abs() < 1e20] for x in run(graph, sample, record) if x.requires_grad]
            scaled = [x / x.detach().norm().clamp(min=1e-9) for x in outputs]
            for _ in range(2 if scaled else 0):
                total = sum((x * torch.randn(x.shape, generator=random)).sum() for x in scaled)
                gradients = torch.autograd.grad(total, list(probes.values()), retain_graph=True, materialize_grads=True)
                for node, gradient in zip(probes, gradients):
                    harm[node] += float((gradient * errors[node]).sum(-1).square().sum())
        for node, error in errors.items():
            cost[node] += error.numel() * (node.args[1].shape[1] if node.op == "linear" else 128)
        if (rows := rows + max(error.numel() // error.shape[-1] for error in errors.values())) > _HARM_ROWS:
            break
    return sorted(changes, key=lambda node: -harm[node] / cost[node])
