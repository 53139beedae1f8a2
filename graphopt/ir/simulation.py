"""Rounding as training sees it (Prato et al. 2019): results are the integers', and gradients pass straight through."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from graphopt.ir.build import constant
from graphopt.ir.graph import Graph, Node

MOMENTUM = 0.9  # of a running range


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, exact: Tensor, rounded: Tensor) -> Tensor:
        return rounded.view_as(rounded)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(exact: Tensor, rounded: Tensor) -> Tensor:
    return _StraightThrough.apply(exact, rounded.detach()) if exact.requires_grad else rounded


def unrounded(weight: Node) -> Tensor:
    """A copy of a weight to train."""
    if weight.op == "constant":
        return weight.tensor.clone()
    return weight.args[0].tensor * weight.args[1].tensor[:, None]


@torch.no_grad()
def _codes(weight: Node, values: Tensor) -> tuple[Tensor, Tensor]:
    """Still in floating point, with as many bits as the weight had. Each row takes its own true range."""
    limit = 127 if weight.args[0].tensor.max() > 63 or weight.args[0].tensor.min() < -63 else 63
    scale = torch.maximum(values.amax(1), -values.amin(1)) / limit
    return (values / scale.clamp(min=1e-30)[:, None]).round_(), scale


def as_used(weight: Node, values: Tensor) -> Tensor:
    if weight.op == "constant":
        return values
    codes, scale = _codes(weight, values)
    return straight_through(values, codes.mul_(scale[:, None]))


def as_node(weight: Node, values: Tensor) -> Node:
    if weight.op == "constant":
        return constant(values.detach().clone())
    codes, scale = _codes(weight, values)
    return weight.but(args=(constant(codes.to(torch.int8)), constant(scale)))


class Ranges(nn.Module):
    """A graph's fixed ranges. In training mode each follows the least and the most that it is given."""

    bounds: Tensor

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        fixed = [node for node in graph.find("quantize") if node.args[1].op == "constant"]
        self._nodes, self._rows = [x.args[1] for x in fixed], {x.args[0]: row for row, x in enumerate(fixed)}
        self.register_buffer("bounds", torch.tensor([x.tensor.tolist() for x in self._nodes]))

    def values(self) -> dict[Node, Tensor]:
        return dict(zip(self._nodes, self.bounds))

    def nodes(self) -> dict[Node, Node]:
        return {node: constant(bounds.clone()) for node, bounds in self.values().items()}

    def forward(self, node: Node, value: Tensor, earlier: Mapping[Node, Tensor]) -> Tensor:
        """Sees each value in turn. `earlier` must hold what each `quantize` has read."""
        if self.training and node in self._rows and value.numel():
            self.bounds[self._rows[node]].lerp_(torch.stack(value.detach().aminmax()), 1 - MOMENTUM)
        if node.op != "dequantize" or not (x := earlier[node.args[0].args[0]]).requires_grad:
            return value
        if (row := self._rows.get(node.args[0].args[0])) is not None:
            x = x.clamp(*self.bounds[row].tolist())  # what is clipped has no gradient
        return straight_through(x, value)
