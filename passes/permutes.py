"""Permutations move down past elementwise ops until they cancel, which keeps a convolutional stem channels-last.

f(permute(x), y) -> permute(f(x, unpermute(y)))          where y is fixed, or is permuted in the same way
"""

from dataclasses import dataclass

from graphopt.ir import Graph, Node, build
from graphopt.ir.ops import ELEMENTWISE
from graphopt.passes.base import Context, Pass
from graphopt.passes.simplify import simplified


@dataclass(frozen=True)
class SinkPermutes(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        return graph.rewrite(lambda node: _sink(node) or simplified(node))


def _sink(node: Node) -> Node | None:
    computed = [x for x in node.operands if x.op != "constant"]
    if node.op not in ELEMENTWISE or not computed or any(x.op != "permute" or x.rank != node.rank for x in computed):
        return None
    order = computed[0].args[1]
    if any(x.args[1] != order for x in computed):
        return None
    back = [order.index(axis) for axis in range(node.rank)]
    inner = node.with_operands(
        lambda x: simplified(build.permute(simplified(build.reshape(x, build.to_rank(x.shape, node.rank))), back))
    )
    return build.permute(inner.but(shape=tuple(node.shape[axis] for axis in back)), order)
