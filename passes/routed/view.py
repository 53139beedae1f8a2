"""Measures routed layers for the report. `graphopt.views.experts` has the form."""

from collections.abc import Mapping
from typing import Any

from graphopt.ir import Graph, Node, ancestry, routing
from graphopt.ir.sizes import product
from graphopt.passes.base import Context
from graphopt.passes.routed.replay import Replay


def routed_view(graph: Graph, changes: Mapping[Node, Node], context: Context) -> dict[str, Any] | None:
    """For the layers that `changes` makes, and those that the graph came with."""
    replay, layers = Replay(graph, context.samples or [context.example]), []
    for node in (node for node in graph.nodes if node in changes or node.op == "experts"):
        new, x = changes.get(node, node), node.args[0]
        made = set(ancestry([new])) - set(graph.nodes) or {node}
        parts = [part for part in made if part.op in ("ffn", "experts", "linear")]
        routed = next((part for part in parts if part.op == "experts"), None)
        loads = [1.0]
        if routed:
            replay.rows([x])
            choices = replay.peek(routed.args[5])
            loads = (routing.loads(choices, routed.attrs["count"]) / max(choices.numel(), 1)).tolist()
        replay.replace(node, new)
        layers.append(
            {
                "name": node.origin,
                "width": routed.args[3].shape[1] if routed else new.args[3].shape[1],
                "top_k": routed.args[5].shape[-1] if routed else 1,
                "loads": [round(share, 4) for share in loads],
                "work_saved": 1 - sum(_weights(part) * _share_run(part) for part in parts) / _weights(node),
                "weights_added": sum(map(_weights, parts)) - _weights(node) if node in changes else 0,
            }
        )
    return {"layers": layers} if layers else None


def _weights(node: Node) -> int:
    return sum(product(x.shape) for x in (node.args[1:2] if node.op == "linear" else node.args[1:4:2]))


def _share_run(node: Node) -> float:
    return node.args[5].shape[-1] / node.attrs["count"] if node.op == "experts" else 1
