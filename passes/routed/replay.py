"""Runs a graph on many samples a layer at a time, so that a layer can be fitted and changed before the next is run."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from graphopt.ir import Graph, Node, ancestry, evaluate
from graphopt.ir.interpreter import bind_all
from graphopt.passes.rough import RoughProducts
from graphopt.runtime.memory import give_back


class Replay:
    """Holds only the values that later nodes will read."""

    def __init__(
        self, graph: Graph, samples: Iterable[Mapping[str, Tensor]], check_time: Callable[[], None] = lambda: None
    ) -> None:
        self._graph, self._done, self._check_time = graph, set(graph.inputs), check_time
        self._calls = [bind_all(graph, sample) for sample in samples]

    def rows(self, nodes: Sequence[Node]) -> list[Tensor]:
        """Each node's rows on all the samples."""
        self._advance(nodes, {})
        return [self.peek(node) for node in nodes]

    def peek(self, node: Node) -> Tensor:
        """The rows of a node that need not be the graph's own. Nothing is kept of the work."""
        return torch.cat([evaluate([node], *call)[0].reshape(-1, node.shape[-1]) for call in self._calls])

    def replace(self, old: Node, new: Node) -> None:
        """Later nodes will read the value of `new` for that of `old`."""
        self._advance([old], {old: new})

    def _advance(self, nodes: Sequence[Node], replacements: Mapping[Node, Node]) -> None:
        self._done.update(ancestry(nodes, lambda node: () if node in self._done else node.operands))
        waiting = (x for x in self._done if x.op != "constant" and not self._done.issuperset(self._graph.users[x]))
        kept = list(dict.fromkeys([*self._graph.inputs, *nodes, *waiting]))
        with RoughProducts():
            for number, (values, sizes) in enumerate(self._calls):
                self._check_time()
                found = evaluate([replacements.get(x, x) for x in kept], values, sizes)
                self._calls[number] = dict(zip(kept, found)), sizes
        give_back()  # or the holes add up to gigabytes
