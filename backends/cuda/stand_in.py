"""What a GPU would compute, without one: the interpreter, rounding wherever the kernels do."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from graphopt.backends.base import Job
from graphopt.backends.cuda.lowering import CudaLowering
from graphopt.backends.cuda.script import HALVES
from graphopt.errors import InputError
from graphopt.ir import Graph, Node, evaluate, run
from graphopt.ir.build import constant
from graphopt.runtime.runner import Runner
from graphopt.runtime.tables import FAULT_MESSAGE

Watcher = Callable[[Node, Tensor], Tensor]  # sees each value under the graph's own node, and may change it


class Rounded:
    def __init__(self, graph: Graph, lowering: CudaLowering) -> None:
        originals, twins = lowering.originals, dict[Node, Node]()
        stored = {originals[node]: dtype for node, dtype in lowering.dtypes.items() if dtype != node.dtype}
        operands = {originals[node]: lowering.operand_type(node) for node in lowering.graph.find("linear", "attention")}
        for node in graph.nodes:
            twin = node.with_operands(twins.__getitem__)
            if node in operands:
                count = 3 if node.op == "attention" else 2
                args = (*(_through(x, operands[node]) for x in twin.args[:count]), *twin.args[count:])
                twin = twin.but(
                    args=args, attrs={name: x for name, x in twin.attrs.items() if name not in ("half", "integer")}
                )
            twins[node] = _through(twin, stored.get(node))
        self._graph, self._own = graph.with_outputs(twins[x] for x in graph.outputs), {y: x for x, y in twins.items()}

    def run(self, inputs: Mapping[str, Tensor], watch: Watcher = lambda node, value: value) -> list[Tensor]:
        try:
            with torch.no_grad():
                return run(
                    self._graph, inputs, lambda node, x: watch(self._own[node], x) if node in self._own else None
                )
        except (IndexError, RuntimeError) as error:
            raise InputError(f"{FAULT_MESSAGE} ({error})") from error


def _through(node: Node, dtype: torch.dtype | None) -> Node:
    if dtype not in HALVES:
        return node
    narrow = Node("cast", (node,), node.shape, dtype, {"dtype": dtype})
    wide = Node("cast", (narrow,), node.shape, node.dtype, {"dtype": node.dtype})
    return constant(evaluate([wide], {}, {})[0]) if node.op == "constant" else wide


class StandIn(Runner):
    instruction_set = "interpreter"

    def __init__(self, job: Job, lowering: CudaLowering, parts: Mapping[str, CudaLowering]) -> None:
        self._parts = {name: Rounded(job.parts[name], x) for name, x in parts.items()}
        self.threads, self._constants, self._rounded = job.threads, job.constants, Rounded(job.graph, lowering)

    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> list[np.ndarray]:
        return self.run_part("", inputs)

    def run_part(self, part: str, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        tensors = {name: torch.from_numpy(x) if x.flags.writeable else torch.tensor(x) for name, x in inputs.items()}
        return [x.numpy().copy() for x in self._parts.get(part, self._rounded).run(tensors)]

    def weight(self, name: str) -> np.ndarray:
        return self._constants.arrays()[name].copy()
