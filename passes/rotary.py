"""x * cos + cat(-x[half:], x[:half]) * sin -> rotary(x, cos, sin)"""

import itertools
from dataclasses import dataclass

from graphopt.ir import Graph, Interner, Node, build
from graphopt.ir.build import is_op
from graphopt.passes.base import Context, Pass


@dataclass(frozen=True)
class Rotary(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        share = Interner()
        return graph.rewrite(lambda node: _match(node, share))


def _match(node: Node, share: Interner) -> Node | None:
    if node.op != "add" or not all(is_op(term, "mul") and len(term.operands) == 2 for term in node.args):
        return None
    for plain, turned in itertools.permutations(node.args):
        for (x, cos), (swapped, sin) in itertools.product(*map(itertools.permutations, (plain.args, turned.args))):
            if swapped.op == "cat" and x.shape == node.shape and isinstance(x.shape[-1], int) and x.shape[-1] % 2 == 0:
                half = x.shape[-1] // 2
                parts = [build.elementwise("neg", build.narrow(x, -1, half, half)), build.narrow(x, -1, 0, half)]
                if share(swapped) is share(build.cat(parts, -1)):
                    return Node("rotary", (x, cos, sin), x.shape, x.dtype)
    return None
