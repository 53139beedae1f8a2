"""What the samples show of a graph's inner values. Padding never enters, as the graph is packed by then."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt.errors import QualityError
from graphopt.ir import Graph, Interner, Node, evaluate
from graphopt.ir.interpreter import bind
from graphopt.passes.base import Context
from graphopt.passes.rough import RoughProducts

_ROWS = 2048  # kept for each layer
_SPARSE = 0.22  # of the values


@dataclass(frozen=True, eq=False)
class Activations:
    rows: Tensor  # some of them, in the samples' order
    low: Tensor  # of each channel, over all rows
    high: Tensor

    @functools.cached_property
    def is_sparse(self) -> bool:
        """Whether so much is zero, with nothing below it, that skipping the zeros is faster."""
        return bool(self.low.min() >= 0 and self.rows.count_nonzero() <= _SPARSE * self.rows.numel())


def observe(graph: Graph, context: Context) -> Mapping[Node, Activations]:
    """What enters each linear."""
    if graph.find("dispatch"):  # sharing would keep every try's experts in memory
        return context.once(("activations", graph), lambda: _observe(graph, context.samples))
    return context.once(("activations", graph), lambda: _shared(graph, context))


def extremes(graph: Graph, context: Context, calls: int) -> Mapping[Node, Activations]:
    """The same over more calls, as far as there are any, since a fixed range must hold for rare tokens too."""

    def seen() -> Mapping[Node, Activations]:
        with RoughProducts():
            return _observe(graph, [*context.spare, *itertools.islice(context.plenty(), calls)])

    return context.once(("extremes", graph, calls), seen)


def _shared(graph: Graph, context: Context) -> Mapping[Node, Activations]:
    """Long rows are slow to run, so graphs that differ only in a pass's block patterns are all seen without them."""

    def dense(node: Node) -> Node | None:
        attrs = {name: attr for name, attr in node.attrs.items() if name != "pattern"}
        return node.but(args=node.args[:6], attrs=attrs) if "pattern" in node.attrs else None

    def in_order() -> list[Activations | None]:
        found = _observe(twin, context.samples)
        return [found.get(node.args[0]) for node in twin.find("linear")]

    has_own = any("pattern" in node.attrs for node in (context.original or graph).nodes)
    twin = graph if has_own else graph.rewrite(dense)
    seen = context.once(("activations", *map(context.once("shared nodes", Interner), twin.outputs)), in_order)
    return {node.args[0]: found for node, found in zip(graph.find("linear"), seen) if found}


def _observe(graph: Graph, samples: Sequence[Mapping[str, Tensor]]) -> Mapping[Node, Activations]:
    readers = {node.args[0]: node for node in graph.find("linear")}
    parts: dict[Node, list[Activations]] = defaultdict(list)
    random = torch.Generator().manual_seed(0)

    def record(node: Node, value: Tensor) -> None:
        if node in readers and len(rows := value.reshape(-1, value.shape[-1])):
            low, high = rows.amin(0), rows.amax(0)
            if not (high - low).isfinite().all():
                raise QualityError(f"the input of {readers[node].origin} is not finite on the samples: it has no range")
            some = torch.randperm(len(rows), generator=random)[: -(-_ROWS // len(samples))]
            parts[node].append(Activations(rows[some], low, high))

    for sample in samples:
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
