"""Rewrites that bring a graph close to an ONNX form.

linear(x, W, b, residual, activation) -> activation(linear(x, W, b)) + residual
linear(round(x * f + o), W, linear(x[outliers], V, b)) -> linear(x, W f + V at the outliers, b + W o)
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from graphopt.backends.onnx.convolutions import convolutional
from graphopt.backends.onnx.int8 import smoothing_of, unrounded_input
from graphopt.backends.primitives import is_integer, outliers_of, with_epilogue
from graphopt.backends.ranges import fitting_float16
from graphopt.ir import Graph, Node, build, caching, evaluate, relative, routing
from graphopt.ir.build import constant, elementwise, loads_of
from graphopt.ir.ops import ACTIVATIONS, VIEWS

_HEAVY = {"linear", "attention"}
_FOLLOWING = {*ACTIVATIONS, *VIEWS, "add", "sub", "mul", "neg", "cat", "norm", "rotary", "pack", "unpack", "windows"}
_FOLLOWING |= {"dispatch", "combine"}


def opened(graph: Graph) -> Graph:
    """ONNX has no fused linear, and runtimes make their own.

    Convolutions compute in float. A range for each window costs more nodes than int8 saves, and the one fixed range
    that integer convolutions take costs several times the usual budget.
    """

    def rule(node: Node) -> Node | None:
        if node.op == "cached_attention":
            return caching.opened(node)
        if node.op == "relative_scores":
            return relative.opened(node)
        if node.op != "linear" or not (node.attrs or node.args[3]):
            return None
        return with_epilogue(node, build.linear(node.args[0], node.args[1], node.args[2], loads=loads_of(node)))

    graph = graph.rewrite(rule)
    return in_float(graph, filter(is_integer, convolutional(graph)))


def integer_linears(graph: Graph) -> list[Node]:
    return [node for node in graph.find("linear") if is_integer(node)]


def in_float(graph: Graph, linears: Iterable[Node]) -> Graph:
    """These layers keep their rounded weights, and take their inputs as they are."""
    return graph.replace({node: float_linear(node) for node in linears})


def float_linear(node: Node) -> Node:
    weight, bias, loads = *node.args[1:3], loads_of(node)
    if not (smoothing := smoothing_of(node)):
        return build.linear(unrounded_input(node), weight, bias, loads=loads)
    (x, factor, offset), (values,), channels, columns = smoothing, evaluate([weight], {}, {}), torch.arange(0), None
    if outliers := outliers_of(node):
        channels, columns, bias = outliers.args[1][-1].tensor, bias.args[1], bias.args[2]
    if (factor.index_fill(0, channels, 1) != 1).any():  # if not, the weight may be tied, and stays one tensor
        weight = elementwise("mul", weight, constant(factor))  # the file keeps the codes, and a runtime works this out
        if columns:
            places = torch.nn.functional.one_hot(channels, len(factor)).float()
            weight = elementwise("add", weight, Node("matmul", (columns, constant(places)), weight.shape, weight.dtype))
    return build.linear(x, weight, constant(values @ offset + (bias.tensor if bias else 0)), loads=loads)


def for_cuda(graph: Graph) -> Graph:
    """ONNX Runtime has no fast int8 product there. Weights are worked out now, to be stored in float16."""
    graph = in_float(graph, integer_linears(graph))
    weights = {node.args[1] for node in graph.find("linear") if node.args[1].op in ("add", "mul")}
    return graph.replace({node: constant(evaluate([node], {}, {})[0]) for node in weights if build.is_fixed(node)})


def halves(graph: Graph, samples: Iterable[Mapping[str, Tensor]]) -> frozenset[Node]:
    """The heavy nodes that fit float16, and the safe ones that follow from them.

    Sums over a length and angles made from positions grow with the input, so they never qualify.
    """
    fits, chosen = fitting_float16(graph, samples) - routing.routers(graph).keys(), set[Node]()
    for node in graph.nodes:
        operands = node.args[:3] if node.op == "attention" else node.operands
        if node not in fits or any(x.dtype.is_floating_point and x not in fits for x in operands):
            continue
        if node.op in _HEAVY or (node.op in _FOLLOWING and not chosen.isdisjoint(operands)):
            is_filled = abs(node.attrs.get("fill", 0)) > torch.finfo(torch.float16).max
            chosen |= set() if is_filled else {node}
        elif node.op == "embedding" and node.args[0].op in ("constant", "dequantize_weight"):
            chosen.add(node)
    return frozenset(chosen)
