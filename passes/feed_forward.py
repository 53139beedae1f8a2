"""Feed-forward layers become one node, for the passes that restructure them.

linear(act(linear(x))) -> ffn(x)          linear(act(gate(x)) * up(x)) -> ffn(x, gated)
"""

import itertools
from dataclasses import dataclass

from graphopt.ir import Graph, Node
from graphopt.ir.build import constant, is_op, linear
from graphopt.ir.ops import ACTIVATIONS
from graphopt.passes.base import Context, Pass
from graphopt.passes.merge import stacked


@dataclass(frozen=True)
class FeedForward(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        found = {}
        for down in graph.find("linear"):
            if match := _match(graph, down.args[0]):
                activation, ups = match
                up = stacked(ups, context)
                attrs = {"activation": activation.op, "gated": up.shape[-1] != down.args[0].shape[-1]}
                origin = f"{up.origin} > {down.origin}"
                found[down] = Node("ffn", (*up.args[:3], *down.args[1:3]), down.shape, down.dtype, attrs, origin)
        return graph.replace(found)


def _match(graph: Graph, hidden: Node) -> tuple[Node, list[Node]] | None:
    """The activation, and the linears that feed it: the gate first."""

    def is_private(*nodes: Node) -> bool:
        return all(len(graph.users[node]) == 1 for node in nodes)

    if hidden.op in ACTIVATIONS:
        return (
            (hidden, [*hidden.args]) if is_op(hidden.args[0], "linear") and is_private(hidden, *hidden.args) else None
        )
    if hidden.op != "mul" or len(set(hidden.operands)) != 2:
        return None
    for activation, up in itertools.permutations(hidden.args):
        if activation.op not in ACTIVATIONS or not is_private(hidden, activation, up, gate := activation.args[0]):
            continue
        if gate.op not in ("linear", "slice") or (gate.op, gate.shape, gate.args[0]) != (up.op, up.shape, *up.args[:1]):
            continue
        if gate.op == "linear":
            return activation, [gate, up]
        if (
            (both := gate.args[0]).op == "linear"
            and len(graph.users[both]) == 2
            and (halves := _halves(both, gate, up))
        ):
            return activation, halves
    return None


def _halves(both: Node, gate: Node, up: Node) -> list[Node] | None:
    """One linear that makes the gate and the values side by side, as two."""
    if any(part.attrs["dim"] != both.rank - 1 or part.attrs["step"] != 1 for part in (gate, up)):
        return None
    x, weight, bias, _ = both.args
    spans = [slice(part.attrs["start"], part.attrs["start"] + part.attrs["size"]) for part in (gate, up)]
    if spans == [slice(0, both.shape[-1] // 2), slice(both.shape[-1] // 2, both.shape[-1])]:
        return [both]
    halves = (linear(x, constant(weight.tensor[span]), bias and constant(bias.tensor[span])) for span in spans)
    return [half.but(origin=both.origin) for half in halves]
