"""A fixed scale or shift per column moves into the linear or norm before it.

linear(x, W, b) * s + t -> linear(x, s W, s b + t)          norm(x, w, b) * s + t -> norm(x, s w, s b + t)
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt.ir import Graph, Node
from graphopt.ir.build import constant, is_op, number
from graphopt.ir.sizes import product
from graphopt.passes.base import Context, Pass


@dataclass(frozen=True)
class Absorb(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        found: dict[Node, Node] = {}
        for node in graph.find("add", "mul", "div"):
            for x, other in [node.args, node.args[::-1]][: 1 + (node.op != "div")]:
                layer = found.get(x, x)
                if not is_op(layer, "linear", "norm") or len(graph.users[x]) > 1 or x.shape != node.shape:
                    continue
                is_tied = layer.op == "linear" and len(graph.users.get(layer.args[1], ())) > 1
                is_plain = all(part.op == "constant" for part in layer.operands[1:]) and "activation" not in layer.attrs
                if is_plain and (node.op == "add" or not is_tied) and (change := _per_column(other, x)) is not None:
                    found[node] = _absorbed(layer, node.op, change)
        return graph.replace(found)


def _per_column(arg: object, x: Node) -> Tensor | None:
    if not isinstance(width := x.shape[-1], int):
        return None
    if (value := number(arg)) is not None:
        return torch.full((width,), float(value))
    is_row = isinstance(arg, Node) and arg.op == "constant" and product(arg.shape) == arg.shape[-1] == width
    return arg.tensor.flatten() if isinstance(arg, Node) and is_row else None


def _absorbed(layer: Node, op: str, change: Tensor) -> Node:
    x, weight, bias, *rest = layer.args
    if op == "add":
        bias = constant(bias.tensor + change if bias else change)
    else:
        scale = change if op == "mul" else 1 / change
        weight = constant(weight.tensor * (scale[:, None] if layer.op == "linear" else scale) if weight else scale)
        bias = bias and constant(bias.tensor * scale)
    return layer.but(args=(x, weight, bias, *rest))
