"""A graph as a `torch.nn.Module`, whose parameters are the graph's weights."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from graphopt.ir.graph import Graph, Node
from graphopt.ir.interpreter import Observer, apply, bind, evaluate
from graphopt.ir.routing import balance_loss, routers
from graphopt.ir.simulation import Ranges, as_node, as_used, unrounded

_WEIGHTS = {
    "linear": slice(1, 3),
    "norm": slice(1, 3),
    "ffn": slice(1, 5),
    "experts": slice(1, 5),
    "embedding": slice(0, 1),
}


def weights_of(graph: Graph) -> list[Node]:
    """The constants that layers learn. Others, such as masks and rotary angles, are structure."""
    found = (x for node in graph.find(*_WEIGHTS) for x in node.args[_WEIGHTS[node.op]] if x)
    return [x for x in dict.fromkeys(found) if x.op in ("constant", "dequantize_weight") and x.dtype.is_floating_point]


def _untied(graph: Graph) -> Graph:
    """Tracing keeps equal vectors once, such as the gains of a new model's norms. Each layer gets its own back."""
    own: dict[tuple[Node, str, int], Node] = {}

    def rule(node: Node) -> Node | None:
        args = list(node.args)
        for place in range(len(args))[_WEIGHTS.get(node.op, slice(0))]:
            if (x := args[place]) and x.op == "constant" and x.rank == 1:
                args[place] = own.setdefault((x, node.origin, place), x.but())
        return node.but(args=tuple(args)) if node.op in _WEIGHTS else None

    return graph.rewrite(rule)


class TrainableGraph(nn.Module):
    """After each call, `auxiliary_loss` holds `balance` times the routers' balance losses.

    In training mode a router's input is multiplied by noise within `jitter` of one, and fixed ranges follow the data.
    """

    def __init__(
        self, graph: Graph, trained: Iterable[Node] | None = None, balance: float = 0.01, jitter: float = 0.01
    ) -> None:
        super().__init__()
        graph = _untied(graph) if trained is None else graph
        self._graph, self._routers, self.balance, self.jitter = graph, routers(graph), balance, jitter
        self._trained = list(weights_of(graph) if trained is None else trained)
        self.weights, self.ranges = nn.ParameterList(map(unrounded, self._trained)), Ranges(graph)
        self.auxiliary_loss = torch.zeros(())

    def forward(self, inputs: Mapping[str, Tensor], observe: Observer | None = None) -> list[Tensor]:
        values, sizes = bind(self._graph, inputs)
        values |= {node: as_used(node, x) for node, x in zip(self._trained, self.weights)} | self.ranges.values()
        read = {x for node in (*self._routers, *self._graph.find("quantize")) for x in node.operands}
        operands, losses = dict(values), []

        def watch(node: Node, value: Tensor) -> Tensor:
            if node in self._routers:
                value = self._jittered(node, operands) if self.training and self.jitter else value
                losses.append(balance_loss(value, self._routers[node]))
            value = self.ranges(node, value, operands)
            seen = observe(node, value) if observe else None
            value = value if seen is None else seen
            if node in read:
                operands[node] = value
            return value

        for node in self._graph.inputs:
            self.ranges(node, values[node], operands)
        results = evaluate(self._graph.outputs, values, sizes, watch)
        self.auxiliary_loss = self.balance * sum(losses, torch.zeros(()))
        return results

    def _jittered(self, router: Node, operands: Mapping[Node, Tensor]) -> Tensor:
        x = operands[router.args[0]]
        noise = torch.empty_like(x).uniform_(1 - self.jitter, 1 + self.jitter)
        return apply(router, {**operands, router.args[0]: x * noise}, {})

    def graph(self) -> Graph:
        """With the weights and the ranges as they are now."""
        weights = {old: as_node(old, new) for old, new in zip(self._trained, self.weights)}
        return self._graph.replace(weights | self.ranges.nodes())
