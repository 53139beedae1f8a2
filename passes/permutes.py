"""Permutations move down past elementwise ops until they cancel, which keeps a convolutional stem channels-last.

f(permute(x), y) -> permute(f(x, unpermute(y)))          where y is fixed, or is permuted in the same way
cat(permute(x), permute(y)) -> permute(cat(x, y))
permute(reshape(permute(x))) -> reshape(x)               where every element ends in the place that it had
"""

from collections.abc import Sequence
from dataclasses import dataclass

from graphopt.ir import Graph, Node, Shape, Size, build
from graphopt.ir.build import is_op
from graphopt.ir.ops import ELEMENTWISE
from graphopt.ir.sizes import product
from graphopt.passes.base import Context, Pass
from graphopt.passes.simplify import simplified


@dataclass(frozen=True)
class SinkPermutes(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        return graph.rewrite(lambda node: _sink(node) or _round_trip(node) or simplified(node))


def _sink(node: Node) -> Node | None:
    computed = [x for x in node.operands if x.op != "constant"]
    if node.op not in (*ELEMENTWISE, "cat") or {(x.op, x.rank) for x in computed} != {("permute", node.rank)}:
        return None
    order = computed[0].args[1]
    if any(x.args[1] != order for x in computed):
        return None
    back = [order.index(axis) for axis in range(node.rank)]
    inner = node.with_operands(
        lambda x: simplified(build.permute(simplified(build.reshape(x, build.to_rank(x.shape, node.rank))), back))
    )
    attrs = {"dim": order[node.attrs["dim"]]} if node.op == "cat" else node.attrs
    return build.permute(inner.but(shape=tuple(node.shape[axis] for axis in back), attrs=attrs), order)


def _round_trip(node: Node) -> Node | None:
    """As when an image's pixels become tokens."""
    if (
        node.op != "permute"
        or (middle := node.args[0]).op != "reshape"
        or not is_op(first := middle.args[0], "permute")
    ):
        return None
    x, back = first.args[0], [node.args[1].index(axis) for axis in range(node.rank)]
    return build.reshape(x, node.shape) if _runs(x.shape, first.args[1]) == _runs(node.shape, back) else None


def _runs(shape: Shape, order: Sequence[int]) -> list[tuple[Size, Size]]:
    """The sizes and strides of a permuted tensor, with axes joined wherever they can be."""
    runs: list[tuple[Size, Size]] = []
    for size, stride in ((shape[axis], product(shape[axis + 1 :])) for axis in order if shape[axis] != 1):
        outer = runs.pop()[0] if runs and runs[-1][1] == size * stride else 1
        runs.append((outer * size, stride))
    return runs
