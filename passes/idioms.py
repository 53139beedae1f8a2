"""Norms and activations that a model spells out become one node.

    (x - mean(x)) / sqrt(var(x) + eps) -> norm(x)          x * sigmoid(x) -> silu(x)

There are many spellings, so none is listed: a piece of graph that reads only `x` is run, and compared with each.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt.ir import Graph, Node, build, evaluate
from graphopt.ir.build import number
from graphopt.ir.ops import ACTIVATIONS, ELEMENTWISE, norm
from graphopt.ir.sizes import is_static
from graphopt.passes.base import Context, Pass

_MOST_NODES = 16


@dataclass(frozen=True)
class Idioms(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        order = {node: position for position, node in enumerate(graph.nodes)}
        found = {}
        for node in graph.find("mul", "div", "pow"):
            for source, piece in _pieces(node, order):
                reduces = any(part.op in ("mean", "sum") for part in piece)
                if idiom := (_as_norm if reduces else _as_activation)(node, source, piece):
                    found[node] = idiom
        return graph.replace(found)


def _pieces(root: Node, order: dict[Node, int]) -> Iterator[tuple[Node, list[Node]]]:
    """Each node that `root` is a function of alone, row by row, with the nodes between the two."""
    frontier, piece = {root}, list[Node]()
    while frontier and len(piece) < _MOST_NODES:
        node = max(frontier, key=order.__getitem__)
        reduces_row = node.op in ("mean", "sum") and node.attrs["dim"] == node.rank - 1
        if not (node.op in ELEMENTWISE or reduces_row) or not node.operands:
            return
        piece.append(node)
        frontier = frontier - {node} | {x for x in node.operands if x.op != "constant" or number(x) is None}
        if root.rank and [(x.shape, x.dtype, root.dtype) for x in frontier] == [
            (root.shape, torch.float32, torch.float32)
        ]:
            yield next(iter(frontier)), list(piece)


def _behaves_like(function: Callable[[Tensor], Tensor], root: Node, source: Node, probe: Tensor, slack: float) -> bool:
    probe = probe.reshape(build.to_rank(probe.shape, max(source.rank, 2)))
    probe = probe[0] if source.rank == 1 else probe
    return torch.allclose(evaluate([root], {source: probe}, {})[0], function(probe), rtol=1e-5, atol=slack)


def _as_activation(root: Node, source: Node, piece: list[Node]) -> Node | None:
    far = torch.logspace(1, 6, 11)
    probe = torch.cat([torch.linspace(-8, 8, 257), far, -far])
    for name, function in ACTIVATIONS.items():
        # Exactly at zero too: a clamp that guards a division is close to relu, and is no relu.
        if all(_behaves_like(function, root, source, *test) for test in ((probe, 2e-6), (torch.zeros(1), 0))):
            return build.elementwise(name, source)
    return None


def _as_norm(root: Node, source: Node, piece: list[Node]) -> Node | None:
    if not is_static(source.shape[-1:]):
        return None
    noise = torch.randn(8, source.shape[-1], generator=torch.Generator().manual_seed(0))
    probe = (noise + 0.5) * torch.logspace(-5, 2, 8)[:, None]  # the small rows show where eps is added
    for eps in filter(None, {number(arg) for node in piece if node.op == "add" for arg in node.args}):
        for centred in (True, False):
            if _behaves_like(lambda x: norm(x, None, None, eps, centred), root, source, probe, 1e-5):  # noqa: B023
                return build.norm(source, None, None, eps, centred)
    return None
