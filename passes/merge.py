"""Linears that read the same input become one, such as the projections to queries, keys and values.

linear(x, A), linear(x, B) -> slices of linear(x, [A; B])
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import torch

from graphopt.ir import Graph, Node, build, routing
from graphopt.passes.base import Context, Pass


@dataclass(frozen=True)
class MergeProjections(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        readers: dict[Node, list[Node]] = defaultdict(list)
        routers = routing.routers(graph)  # which stay in float32
        for node in (node for node in graph.find("linear") if node not in routers):
            if None not in graph.users[node] and all(x.op == "constant" for x in node.operands[1:]):
                readers[node.args[0]].append(node)
        found: dict[Node, Node] = {}
        for group in (group for group in readers.values() if len(group) > 1):
            merged = stacked(group, context)
            starts = itertools.accumulate((node.shape[-1] for node in group), initial=0)
            found |= {node: build.narrow(merged, -1, start, node.shape[-1]) for node, start in zip(group, starts)}
        return graph.replace(found)


def stacked(linears: list[Node], context: Context) -> Node:
    """One linear with the columns of all. Layers that share their weights share the stacked ones too."""
    if len(linears) == 1:
        return linears[0]

    def stack() -> tuple[Node, Node | None]:
        biases = [node.args[2].tensor if node.args[2] else torch.zeros(node.shape[-1]) for node in linears]
        weight = build.constant(torch.cat([node.args[1].tensor for node in linears]))
        return weight, build.constant(torch.cat(biases)) if any(node.args[2] for node in linears) else None

    weight, bias = context.once(("stacked", *(part and part.tensor for x in linears for part in x.args[1:3])), stack)
    name = "+".join([linears[0].origin, *(node.origin.rpartition(".")[2] for node in linears[1:3])])
    return build.linear(linears[0].args[0], weight, bias).but(origin=name)
