"""Static pruning: every token runs the same few neurons, and the down projection is refitted to make up for the rest.

ffn(x, U, D) -> ffn(x, U[kept], D')
"""

from dataclasses import dataclass

from graphopt.ir import Graph, Node
from graphopt.passes.routed import nodes
from graphopt.passes.routed.fitting import Layer, Rows, narrowed
from graphopt.passes.routed.refit import Refit, width_of


@dataclass(frozen=True)
class Prune(Refit):
    def _fit(self, graph: Graph, ffn: Node, rows: Rows, keep: float) -> Node:
        return nodes.dense(ffn, narrowed(Layer.of(ffn), rows, width_of(ffn, keep)))
