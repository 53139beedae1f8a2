"""Lowering for a GPU: the shared steps, with types chosen from the ranges that the samples showed.

Unless results must be exact, the large tensors are stored and multiplied in float16 where they fit. One that does not
fit is multiplied in bfloat16, and stored so only if all its readers round it anyway.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Container

import torch

from graphopt.backends.cuda.script import VECTOR
from graphopt.backends.cuda.specs import CudaAttention, CudaMatmul
from graphopt.backends.fusion import base, columns_of, direct_reads, inlined
from graphopt.backends.lowering import Derived, Lowering
from graphopt.backends.primitives import is_integer
from graphopt.backends.steps import Read, Step
from graphopt.ir import Graph, Node, routing
from graphopt.ir.text import dtype_name

_LARGE = ("linear", "attention", "rotary", "norm")
_NARROWEST = 16  # fewer outputs than this, as in a classifier's head, cost no time and decide the answer


class CudaLowering(Lowering):
    fuses_relative = False

    def __init__(self, graph: Graph, fitting: Container[Node] | None, derived: Derived | None = None) -> None:
        """`fitting` has the nodes that fit float16. With None, everything stays float32."""
        self.fitting, self._routers = fitting, routing.routers(graph)
        super().__init__(graph, derived)

    def _fits(self, node: Node) -> bool:
        return node in self.originals and self.originals[node] in (self.fitting or ())

    def operand_type(self, node: Node) -> torch.dtype:
        """In which a linear or an attention multiplies."""
        if node.op == "linear" and is_integer(node):
            return torch.uint8
        may_round = node.attrs.get("half") if node.op == "attention" else node.shape[-1] >= _NARROWEST
        if self.fitting is None or not may_round or self.originals.get(node) in self._routers:
            return torch.float32
        operands = node.args[: 3 if node.op == "attention" else 2]
        return torch.float16 if all(self._fits(columns_of(x)[0]) for x in operands) else torch.bfloat16

    def _dtypes(self) -> dict[Node, torch.dtype]:
        wishes: dict[Node, set[torch.dtype | None]] = defaultdict(set)  # None: any type will do
        for node in self.graph.outputs:
            wishes[base(node)].add(torch.float32)
        for node, roots in self.groups.items():
            for position, x in enumerate(direct_reads(node) or inlined(roots, self.stored)[1]):
                wishes[x].add(self._wish(node, position, x))
        written = {root for roots in self.groups.values() for root in roots}
        may_round = {node for node in written if self.fitting is not None and node in self.originals}
        return {
            node: self._storage(node, wishes[node]) if node in may_round and node.dtype == torch.float32 else node.dtype
            for node in self.stored
        }

    def _wish(self, reader: Node, position: int, x: Node) -> torch.dtype | None:
        if reader.op == "attention":
            return self.operand_type(reader) if position < 3 else torch.float32
        if reader.op == "cached_attention":
            return torch.float32
        if reader.op == "linear" and position == 0:
            return self.operand_type(reader)
        if reader.op == "linear":  # its residual, or else the bounds and the outliers
            return None if reader.args[3] and x is columns_of(reader.args[3])[0] else torch.float32
        return torch.uint8 if reader.op == "quantize" else None

    def _storage(self, node: Node, wishes: set[torch.dtype | None]) -> torch.dtype:
        is_rounded = None not in wishes and node.op != "minmax"
        if torch.float32 in wishes or not (is_rounded or node.op in _LARGE) or node.op == "cached_attention":
            return torch.float32
        if node.op in ("linear", "attention") and self.operand_type(node) == torch.float32:
            return torch.float32
        if is_rounded and (wishes == {torch.bfloat16} or not self._fits(node)):
            return torch.bfloat16
        return torch.float16 if self._fits(node) else torch.float32

    def _matmul(self, node: Node) -> Step:
        step, operands = super()._matmul(node), self.operand_type(node)
        shared = vars(step.kernel)
        x, weights, columns, *others = step.reads
        if shared["bits"] == 7:
            del others[1:3]  # the pair sums and the chains
        kernel = CudaMatmul(
            **shared,
            operands=operands,
            alignment=_alignment(x, shared["x"].stride, shared["depth"]),
            residual_alignment=_alignment(others[-1], shared["residual"].stride, shared["width"])
            if node.args[3]
            else 1,
            is_planned=x.node.op not in ("input", "constant") and x.node not in map(base, self.graph.outputs),
        )
        weights = dataclasses.replace(
            weights, layout=f"{kernel.stacking}slabs {'int8' if kernel.quantized else dtype_name(operands)}"
        )
        columns = dataclasses.replace(columns, layout=f"{kernel.stacking}columns")
        return dataclasses.replace(step, kernel=kernel, reads=[x, weights, columns, *others])

    def _attention(self, node: Node) -> Step:
        step = super()._attention(node)
        shared = vars(step.kernel)
        parts = zip(step.reads, ("query", "key", "value"), ("depth", "depth", "value_depth"))
        alignments = tuple(_alignment(read, shared[matrix].stride, shared[depth]) for read, matrix, depth in parts)
        return dataclasses.replace(
            step, kernel=CudaAttention(**shared, operands=self.operand_type(node), alignments=alignments)
        )


def _alignment(read: Read, *counts: int) -> int:
    return min(count & -count for count in (VECTOR, read.offset, *counts) if count)
