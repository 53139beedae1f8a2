"""How much a graph multiplies."""

from collections.abc import Mapping

from graphopt.ir.graph import Graph, Node
from graphopt.ir.sizes import Size, compute, product


def multiplications(graph: Graph, sizes: Mapping[Size, int]) -> dict[Node, int]:
    depths = {node: node.args[0].shape[-1] for node in graph.find("matmul", "linear")}
    depths |= {node: node.args[1].shape[0] + node.args[3].shape[1] for node in graph.find("ffn")}
    for node in graph.find("experts"):
        up, down, choices = node.args[1:6:2]
        depths[node] = (up.shape[0] // node.attrs["count"] + down.shape[1]) * choices.shape[-1]
    depths |= {node: 2 * (node.args[5] or node.args[1]).shape[1] for node in graph.find("attention")}
    return {node: compute(product(node.shape), sizes) * compute(depth, sizes) for node, depth in depths.items()}
