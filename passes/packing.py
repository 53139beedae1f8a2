"""Token packing: padding is never computed.

    f(x) -> unpack(f(pack(x)))    for every f that keeps tokens apart, and for attention that masks the padding

Tokens may leave the packed form only where the padding's value is known (a masked mean) or unread (a selected row, an
output). Anywhere else padding would reach a real result, and the stream is left padded.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from graphopt.ir import Graph, Node, Size, ancestry, build, evaluate
from graphopt.ir.build import cast, elementwise, is_op, number, reshape
from graphopt.ir.graph import inherit
from graphopt.ir.ops import ELEMENTWISE, MATMULS, PADDING, VIEWS, definition
from graphopt.ir.sizes import is_static, symbol
from graphopt.passes.base import Context, Pass
from graphopt.passes.masks import MaskReader, probe
from graphopt.passes.token_axes import Grid, Tokens

NEVER_CHOSEN = -1e30  # a padded position's score: it wins no argmax, and two of them still add up to a number


@dataclass(frozen=True)
class Packing(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        grids = dict.fromkeys(node.args[1].shape[:2] for node in graph.find("attention"))
        for position, (batch, length) in enumerate(grids):
            try:
                if not is_static([batch]):
                    graph = _Stream(graph, context, batch, length, f"tokens{position or ''}").packed_graph()
            except _Refusal as refusal:
                context.note(f"padding is computed, as {refusal}")
        return graph


class _Refusal(Exception):
    pass


def _refusing_padding(wanted: Node, real: Node) -> Node:
    """Such a position depends on all the padding. It becomes an index out of range, unless its row is empty."""
    is_padding = elementwise("logical_and", elementwise("logical_not", real), build.reduce("amax", real, 1))
    places = cast(elementwise("logical_and", wanted, is_padding), torch.int64)
    return Node("index", (build.constant(torch.tensor([False])), (places,)), places.shape, torch.bool)


class _Stream:
    """Packs the tokens that lie on one batch and length."""

    def __init__(self, graph: Graph, context: Context, batch: Size, length: Size, name: str) -> None:
        self.graph, self.context, self.masks = graph, context, MaskReader(graph, context)
        readers = [node for node in graph.find("attention") if node.args[1].shape[:-1] == (batch, length)]
        reals = {self.masks(node).real for node in readers}
        if len(reals) > 1:
            raise _Refusal("the attention layers do not all mask the same keys")
        self.real, self.masks_queries = next(iter(reals), None), any(self.masks(x).masks_queries for x in readers)
        everywhere = build.full((batch, length), True, torch.bool)
        self.layout = build.token_layout(self.real or everywhere, None, symbol(name) if self.real else batch * length)
        self.grid = Grid(self.layout)
        self.dense: dict[Node, Node] = {}  # nodes that cost little until a matmul reads them have both forms
        self.packed: dict[Node, Tokens] = {}
        self.selections: list[Node] = []

    def packed_graph(self) -> Graph:
        for node in self.graph.nodes:
            self._visit(node)
        outputs, real_positions = zip(*map(self._output, self.graph.outputs))
        self.context.real_positions.update({number: real for number, real in enumerate(real_positions) if real})
        graph = self.graph.with_outputs(outputs)
        if self.real and self.selections:
            wanted = functools.reduce(functools.partial(elementwise, "logical_or"), self.selections)
            wanted = _refusing_padding(wanted, self.real) if self.masks_queries else wanted
            graph = graph.replace({self.layout: self.layout.but(args=(self.real, wanted))})
        return graph

    def _visit(self, node: Node) -> None:
        is_cheap = all(x in self.dense for x in node.operands)
        if "pattern" in node.attrs and all(parts := [*map(self._rows, node.args[:3])]):
            # Its blocks count positions, so it stays on the grid, where its bias hides the padding.
            grids = [build.unpack(x, self.layout, 0.0) for x in parts if x]
            result = node.but(args=(*grids, node.args[3] and self._leave(node.args[3], node), None, None))
            self.packed[node] = Tokens(build.pack(result, self.layout), (node.shape[1] * node.shape[2], node.shape[2]))
            return
        if node.op == "relative_scores" and all(parts := [*map(self._rows, node.args[:2])]):
            # Only attention reads them, and never at the padding.
            grids = [build.unpack(x, self.layout, 0.0) for x in parts if x]
            self.dense[node] = node.but(args=(*grids, *(self._leave(x, node) for x in node.args[2:])))
            return
        if node.op == "attention" and (attention := self._attention(node)):
            if attention.args[4] is not self.layout:
                self.dense[node] = attention
            else:
                self.packed[node] = Tokens(attention, (node.shape[1] * node.shape[2], node.shape[2]))
            return
        tokens = self.grid.apply(node.with_operands(self._newest), self._operands(node))
        if tokens:
            self.packed[node] = tokens
            inherit(tokens.rows, node.origin)
            if node.op in MATMULS or not is_cheap:
                return
        self.dense[node] = inherit(
            self._selection(node) or node.with_operands(lambda x: self._leave(x, node)), node.origin
        )
        if not tokens and (spots := self.grid.guess(node.shape)):
            self.packed[node] = self.grid.pack(self.dense[node], spots)

    def _newest(self, node: Node) -> Node:
        return self.dense.get(node, node)

    def _operands(self, node: Node) -> dict[Node, Tokens]:
        return {self._newest(x): self.packed[x] for x in node.operands if x in self.packed}

    def _rows(self, x: Node) -> Node | None:
        """The packed form of a [batch, length, width] tensor."""
        if x.shape[:-1] != self.grid.sizes or x not in self.packed:
            return None
        return self.packed[x].rows if self.packed[x].strides == (x.shape[1] * x.shape[2], x.shape[2]) else None

    def _attention(self, node: Node) -> Node | None:
        query, key, value = map(self._rows, node.args[:3])
        key, value = (key, value) if key and value else (None, None)
        if not query and not key:
            return None
        masked = self.masks(node).onto(node) if key else node
        rows = (query, key, value, None, query and self.layout, key and self.layout)
        args = tuple(new or (old and self._leave(old, node)) for new, old in zip(rows, masked.args))
        return masked.but(args=args, shape=(self.grid.count, node.shape[-1]) if query else node.shape)

    def _selection(self, node: Node) -> Node | None:
        """A node that reads one position of each row, such as a classifier's first token."""
        x = node.operands[0] if node.operands else node
        if node.op not in ("slice", "index") or x in self.dense:
            return None
        tokens, (batch, length) = self.packed[x], self.grid.sizes
        spots = self.grid.spots(x.shape, tokens.strides)
        if node.op == "slice" and spots and spots[1] == (node.attrs["dim"], 1) and x.shape[spots[1][0]] == length:
            position = cast(node.attrs["start"], torch.int64) if node.attrs["size"] == 1 else None
        elif node.op == "index" and spots == [(0, 1), (1, 1)] and x.shape[:2] == (batch, length):
            rows, columns = (*node.args[1], *node.args[1])[:2]
            is_one_a_row = len(node.args[1]) == 2 and is_op(rows, "arange") and rows.shape == (batch,)
            if (
                not is_one_a_row
                or columns not in self.dense
                or columns.shape != (batch,)
                or not self._is_cheap(columns)
            ):
                return None
            # As a lookup, which counts a negative position from the end and refuses one past it.
            looked_up = Node("index", (build.arange(length), (self.dense[columns],)), (batch,), torch.int64)
            position = reshape(looked_up, (batch, 1))
        else:
            return None
        if position is None:
            return None
        self.selections.append(build.expand(elementwise("eq", build.arange(length), position), (batch, length)))
        chosen = build.pack(
            build.unpack(tokens.rows, self.layout, 0.0), build.token_layout(self.selections[-1], None, batch)
        )
        return reshape(
            self.grid.from_grid(reshape(chosen, (batch, 1, chosen.shape[1])), x.shape, tokens.strides), node.shape
        )

    def _is_cheap(self, node: Node) -> bool:
        return not any(source.op in MATMULS for source in ancestry([node]))

    def _leave(self, x: Node, reader: Node) -> Node:
        """The dense form of `x`, for a reader that has no packed form."""
        if x in self.dense:
            return self.dense[x]
        if x not in self.packed:  # a node that reading a mask has made
            return x.with_operands(lambda operand: self._leave(operand, reader))
        fill = self._padding_value(self.packed[x].rows) if self.real else 0.0
        if fill is None:
            name = reader.attrs.get("name", reader.op)
            raise _Refusal(f"{name} in {reader.origin} reads padded positions without masking them")
        return self._arrange(build.unpack(self.packed[x].rows, self.layout, fill), x)

    def _arrange(self, grid: Node, like: Node) -> Node:
        return reshape(self.grid.from_grid(grid, like.shape, self.packed[like].strides), like.shape)

    def _output(self, x: Node) -> tuple[Node, Node | None]:
        if x in self.dense or not self.real:
            return self._leave(x, x), None
        rows = self.packed[x].rows
        if (fill := self._padding_value(rows)) is None:
            scores_positions = rows.shape[1] <= 2  # such as an answer's start and end
            fill = NEVER_CHOSEN if scores_positions and x.dtype.is_floating_point else 0.0
        grid = build.unpack(rows, self.layout, fill)
        real = reshape(self.real, (*self.grid.sizes, 1))
        grid = elementwise("where", real, grid, cast(fill, x.dtype)) if self.selections else grid
        return self._arrange(grid, x), self._arrange(build.expand(real, grid.shape), x)

    def _padding_value(self, rows: Any, depth: int = 6) -> float | None:
        """The one value that a packed tensor would have at all padded positions, if it has one."""
        if (value := number(rows)) is not None or not depth:
            return value
        if self._is_cheap(rows):
            return self._probe_padding(rows)
        if rows.op in VIEWS:
            return self._padding_value(rows.args[0], depth - 1)
        if rows.op not in ELEMENTWISE:
            return None
        values = [self._padding_value(arg, depth - 1) for arg in rows.args]
        if rows.op == "where" and values[0] is not None:
            return values[1 if values[0] else 2]
        if None in values:
            return 0.0 if rows.op == "mul" and 0 in values else None
        return definition(rows.op)(*map(torch.tensor, values), **rows.attrs).item()

    def _probe_padding(self, rows: Node) -> float | None:
        sources = ancestry([rows], lambda node: () if node is self.layout else node.operands)
        if not {node for node in sources if node.op == "input"} <= set(ancestry([self.layout])):
            return None
        values, sizes = probe(self.graph, self.context, [rows, self.layout])
        values[self.layout] = (evaluate([self.layout], values, sizes)[0] == PADDING).to(torch.int8)
        found = evaluate([rows], values, sizes | {self.grid.count: int(values[self.layout].sum())})[0].unique()
        return found.item() if len(found) == 1 else None
