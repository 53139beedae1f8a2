"""What follows a linear is done before its result leaves the registers.

ffn(x) -> linear(linear(x, activation))          act(linear(x)) -> linear(x, activation)
linear(x) + y -> linear(x, residual=y)          experts(x) -> combine(linear(linear(dispatch(x))))
"""

from dataclasses import dataclass

from graphopt.ir import Graph, Node, build, routing
from graphopt.ir.build import is_op
from graphopt.ir.ops import ACTIVATIONS
from graphopt.passes.base import Context, Pass


@dataclass(frozen=True)
class Fuse(Pass):
    needs = ""

    def apply(self, graph: Graph, context: Context) -> Graph:
        graph = graph.rewrite(_open_ffn)
        graph = graph.replace({node: fused for node in graph.find(*ACTIVATIONS) if (fused := _activation(graph, node))})
        return graph.replace({node: fused for node in graph.find("add") if (fused := _residual(graph, node))})


def _open_ffn(node: Node) -> Node | None:
    if node.op == "experts":
        return routing.opened(node)
    if node.op != "ffn":
        return None
    up, _, down = node.origin.partition(" > ")
    hidden = build.linear(*node.args[:3], **node.attrs).but(origin=up)
    return build.linear(hidden, *node.args[3:]).but(origin=down)


def _is_open(graph: Graph, x: object) -> bool:
    return isinstance(x, Node) and is_op(x, "linear") and len(graph.users[x]) == 1 and not x.args[3]


def _activation(graph: Graph, node: Node) -> Node | None:
    x = node.args[0]
    return x.but(attrs={"activation": node.op, "gated": False}) if _is_open(graph, x) and not x.attrs else None


def _residual(graph: Graph, node: Node) -> Node | None:
    for x, other in (node.args, node.args[::-1]):
        if _is_open(graph, x) and isinstance(other, Node) and other is not x and other.shape == x.shape:
            return x.but(args=(*x.args[:3], other))
    return None
