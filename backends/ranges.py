"""Which tensors fit float16, as far as the samples show."""

from collections.abc import Container, Iterable, Mapping

import torch
from torch import Tensor

from graphopt.ir import Graph, Node, run

_HEADROOM = 8  # later inputs may be larger than the samples were


def fitting_float16(graph: Graph, samples: Iterable[Mapping[str, Tensor]]) -> set[Node]:
    """Inputs are left out, as their range is the caller's to choose."""
    fits: dict[Node, bool] = {}

    def record(node: Node, value: Tensor) -> None:
        if value.is_floating_point() and value.numel():
            room = torch.finfo(torch.float16).max / (1 if node.op == "constant" else _HEADROOM)
            fits[node] = fits.get(node, True) and bool(value.abs().max() <= room)

    for sample in samples:
        run(graph, sample, record)
    return {node for node, fit in fits.items() if fit}


def twins_fitting(part: Graph, graph: Graph, fitting: Container[Node]) -> set[Node]:
    """The same for a graph that was derived from this one, and has its layers on other rows."""

    def kind(node: Node) -> object:
        return node if node.op == "constant" else (node.op, node.origin, node.shape[-1:])

    safe = {kind(x) for x in graph.nodes} - {kind(x) for x in graph.nodes if x not in fitting}
    return {node for node in part.nodes if kind(node) in safe}
