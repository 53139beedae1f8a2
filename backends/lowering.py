"""Turns a graph into steps."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt.backends.chains import takes_long_chains
from graphopt.backends.fusion import base, columns_of, direct_reads, inlined, is_literal, stored_nodes
from graphopt.backends.pairing import pair_sums
from graphopt.backends.primitives import ROW_TABLES, is_integer, outliers_of, row_tables, to_primitives
from graphopt.backends.steps import (
    Attention,
    CachedAttention,
    Layout,
    Matmul,
    Matrix,
    Read,
    RelativeAttention,
    Routes,
    Rows,
    Step,
)
from graphopt.ir import Graph, Node, Size, build, evaluate
from graphopt.ir.ops import ELEMENTWISE, REDUCTIONS
from graphopt.ir.sizes import floordiv, is_static, product

_ELEMENT_WORK = 12  # what one elementwise op costs, next to a product in a matmul
_FETCH_ROWS = 8  # reading a weight from memory takes about as long as multiplying so many rows by it
Derived = dict[Hashable, Node]


@dataclass(frozen=True)
class Lowered:
    inputs: tuple[Node, ...]
    steps: list[Step]
    outputs: tuple[Node, ...]  # each has memory of its own, which a step writes
    dtypes: dict[Node, torch.dtype]  # in which each written node is stored
    counts: dict[Size, Size]  # the sizes that a layout finds as it runs, and the most that each can be


def lower(graph: Graph, derived: Derived | None = None) -> Lowered:
    return Lowering(graph, derived).lowered()


def _with_own_outputs(graph: Graph) -> Graph:
    outputs: list[Node] = []
    for node in graph.outputs:
        is_shared = base(node).op in ("input", "constant") or base(node) in map(base, outputs)
        outputs.append(Node("cast", (node,), node.shape, node.dtype, {"dtype": node.dtype}) if is_shared else node)
    return graph.with_outputs(outputs)


def _as_float(weight: Node) -> Tensor:
    return evaluate([weight], {}, {})[0]


def _columns(weight: Node, bias: Node | None, outlier_weights: Node | None = None) -> Tensor:
    rows = [bias.tensor if bias else torch.zeros(weight.shape[0])]
    if weight.op == "dequantize_weight":
        codes, scale = (part.tensor for part in weight.args)
        rows += [scale, scale * codes.sum(1, dtype=torch.int32)]
    return torch.stack([*rows, *(outlier_weights.tensor.T if outlier_weights else ())])


class Lowering:
    fuses_relative = True  # whether the target has a kernel for `RelativeAttention`

    def __init__(self, graph: Graph, derived: Derived | None = None) -> None:
        """Graphs that are given one `derived` share the constants that are worked out from their weights."""
        primitives, self.originals = to_primitives(graph, self.fuses_relative)
        self.graph = _with_own_outputs(primitives)
        self.stored = stored_nodes(self.graph)
        layouts = self.graph.find("token_spans")
        self.counts = {x.attrs["count"]: product(x.args[0].shape) for x in layouts if x.attrs["count"] != x.shape[0]}
        self.counts |= {x.shape[0]: x.shape[0] for x in self.graph.find("cached_attention")}
        self.groups = self._groups()
        self.dtypes = self._dtypes()
        self.derived = {} if derived is None else derived

    def lowered(self) -> Lowered:
        makers = {"linear": self._matmul, "attention": self._attention, "token_spans": self._layout}
        makers |= {"expert_starts": self._routes, "cached_attention": self._cached_attention}
        steps = [
            makers[node.op](node) if node.op in makers else self._rows(roots) for node, roots in self.groups.items()
        ]
        counts = {count: most for count, most in self.counts.items() if count != most}
        return Lowered(self.graph.inputs, steps, self.graph.outputs, self.dtypes, counts)

    def _groups(self) -> dict[Node, list[Node]]:
        """The nodes that each step writes. A quantize joins its range, its outliers, and the norm before it."""
        groups: dict[Node, list[Node]] = {}
        outliers = {node.args[0].args[0]: x for node in self.graph.find("linear") if (x := outliers_of(node))}
        apart = self.stored - set(outliers.values())
        for node in self.graph.nodes:
            if node not in apart or node.op in ("input", "constant", "minmax", *ROW_TABLES):
                continue
            if node.op != "quantize":
                groups[node] = [node]
                continue
            roots = [x for x in (outliers.get(node), node.args[1], node) if x and x.op != "constant"]
            nodes, leaves = inlined(roots, self.stored)
            sources = [(x.op, x.shape) for x in leaves if x.op != "constant"]
            is_after_norm = sources == [("norm", node.shape)] and all(x.op in ELEMENTWISE or x in roots for x in nodes)
            groups.setdefault(next(x for x in leaves if x.op == "norm") if is_after_norm else node, []).extend(roots)
        return groups

    def _dtypes(self) -> dict[Node, torch.dtype]:
        """A result is kept in bfloat16 if its readers round it at least as much anyway."""
        is_rounded: dict[Node, bool] = defaultdict(lambda: True, dict.fromkeys(map(base, self.graph.outputs), False))
        for node, roots in self.groups.items():
            reads = direct_reads(node) or inlined(roots, self.stored)[1]
            for position, x in enumerate(reads):
                is_rounded[x] &= node.op == "quantize" or (node.attrs.get("half", False) and position < 3)
        written = [root for roots in self.groups.values() for root in roots]
        halved = {node for node in written if node.op in ("linear", "attention", "rotary") and is_rounded[node]}
        halved |= {x for x in self.graph.find("linear") if build.loads_of(x) and is_integer(x)}  # read out of order
        return {node: torch.bfloat16 if node in halved else node.dtype for node in self.stored}

    def _matrix(self, node: Node, rows: Size = None) -> tuple[Matrix, Read]:
        whole, start, stride = columns_of(node)
        return Matrix(self.dtypes[whole], stride), Read(whole, start, by_row=rows is not None)

    def _matmul(self, node: Node) -> Step:
        x, weight, bias, residual = node.args[:4]
        starts = build.loads_of(node)
        experts = starts.shape[0] - 1 if starts else 0
        rows, gated, outliers = product(node.shape[:-1]), node.attrs.get("gated", False), outliers_of(node)
        codes, bounds = x.args if is_integer(node) else (x, None)
        values = weight.args[0] if bounds else self._derived(_as_float, weight)
        matrix, read = self._matrix(codes, rows)
        added, added_read = self._matrix(residual, rows) if residual else (None, None)
        kernel = Matmul(
            matrix,
            depth=x.shape[-1],
            width=node.shape[-1],
            dtype=self.dtypes[node],
            activation=node.attrs.get("activation"),
            gated=gated,
            residual=added,
            fixed_bounds=bool(bounds and bounds.op == "constant"),
            bits=x.attrs["bits"] if bounds else 8,
            outliers=outliers.shape[-1] if outliers else 0,
            experts=experts,
            sparse=bool(bounds) and x.attrs.get("sparse", False),
        )
        reads = [
            read,
            Read(values, layout="transposed" if kernel.sparse else f"{kernel.stacking}panels"),
            Read(self._derived(_columns, weight if bounds else values, *(bias.args[2:0:-1] if outliers else [bias]))),
            bounds and Read(base(bounds), by_row=True),
            *(Read(self._derived(make, values)) for make in (pair_sums, takes_long_chains) if kernel.bits == 7),
            outliers and Read(outliers, by_row=True),
            added_read,
            starts and Read(starts),
        ]
        work = product(weight.shape) // (experts or 1) // (4 if bounds else 1)
        work += floordiv(work * _FETCH_ROWS, rows) if rows in self.counts and self.counts[rows] == rows else 0
        return Step(kernel, [x for x in reads if x], [node], rows, work)

    def _derived(self, make: Callable[..., Tensor], *sources: Node | None) -> Node:
        """A constant worked out from others. Layers that share those share it."""
        key = make.__name__, *sources
        if key not in self.derived:
            self.derived[key] = build.constant(make(*sources))
        return self.derived[key]

    def _attention(self, node: Node) -> Step:
        (query, key, value, *tables, bias), extras = node.args[:8], node.args[8:]
        preference = extras if "pattern" in node.attrs else ()
        kind = RelativeAttention if extras and not preference else Attention
        matrices, reads = zip(*map(self._matrix, (query, key, value)))
        depths = query.shape[-1] // node.attrs["heads"], node.shape[-1] // node.attrs["heads"]
        kernel = kind(*matrices, self.dtypes[node], *depths, bias is not None, **node.attrs)  # type: ignore[call-arg]
        (batch, queries), (_, keys) = (spans.args[0].shape for spans in tables[::2])
        queries = 1 if tables[0].attrs["count"] == batch else queries
        shape = build.to_rank(bias.shape, 4) if bias else ()
        strides = [0 if size == 1 else product(shape[axis + 1 :]) for axis, size in enumerate(shape)]
        strides += [0 if x.shape[0] == 1 else product(x.shape[1:]) for x in preference]
        strides += [keys] if kind is RelativeAttention else []
        others = [Read(base(x)) for x in (*tables, bias, *extras) if x]
        work = (queries + 8) * (keys + 16) * 2 * node.shape[-1]
        return Step(kernel, [*reads, *others], [node], batch, work, [queries, *strides])

    def _cached_attention(self, node: Node) -> Step:
        query, keys, values, own, _, entries, _, bias = node.args
        matrix, read = self._matrix(query)
        depths, kinds = (keys.shape[2], values.shape[2]), (keys.op == "dequantize", bool(own), bool(bias))
        kernel = CachedAttention(matrix, depths, keys.shape[1], *kinds, **node.attrs)
        rows, width = entries.shape
        reads = [read, *map(Read, (direct_reads(node) or [])[1:])]
        return Step(kernel, reads, [node], rows, 4 * width * node.shape[1], [width])

    def _layout(self, spans: Node) -> Step:
        roles, count = spans.args[0], spans.attrs["count"]
        return Step(Layout(), [Read(base(roles))], self._tables(spans, count), 1, 0, [*roles.shape, count])

    def _routes(self, starts: Node) -> Step:
        choices = starts.args[0]
        kernel, writes = Routes(starts.shape[0] - 1, choices.shape[1]), self._tables(starts, product(choices.shape))
        return Step(kernel, [Read(base(choices))], writes, 1, 0, [choices.shape[0]])

    def _tables(self, numbering: Node, count: Size) -> list[Node]:
        """All three are written, whether or not they are read."""
        read = {table.op: table for table in self.graph.users[numbering] if table}
        writes = [numbering, *(read.get(table.op, table) for table in row_tables(numbering, count))]
        self.dtypes |= dict.fromkeys(writes, torch.int32)
        return writes

    def _rows(self, roots: list[Node]) -> Step:
        nodes, leaves = inlined(roots, self.stored)
        lead = self._lead(roots[-1])
        rows = product(roots[-1].shape[:lead])
        copies = {x: build.placeholder(f"x{n}", x.shape, self.dtypes[x]) for n, x in enumerate(leaves)}
        inputs = tuple(copies.values())
        for node in nodes:
            if is_literal(node):  # only a constant with no axes has its value in the kernel's name
                copy = build.reshape(build.constant(node.tensor.reshape(())), node.shape)
            else:
                copy = node.with_operands(copies.__getitem__)
            copies[node] = copy.but(origin="")
        kernel = Rows(Graph(inputs, tuple(copies[x] for x in roots)), lead, tuple(self.dtypes[x] for x in roots))
        scattered = {x for node in nodes for x in node.operands if not self._keeps_rows(node, x, rows)}
        for node in reversed(nodes):
            scattered.update(node.operands if node in scattered else ())
        reads = [Read(x, by_row=x not in scattered) for x in leaves]
        widest = roots[0].args[0] if roots[0].op in REDUCTIONS else roots[-1]
        work = _ELEMENT_WORK * len(nodes) * product(widest.shape[lead:])
        return Step(kernel, reads, roots, rows, work, kernel.symbols)

    def _lead(self, node: Node) -> int:
        """A packed tensor's rows are its tokens, so that its steps can join those of the linears around it."""
        if node.op == "windows":  # likewise, its rows are the convolution's
            return node.args[0].rank - 1
        is_packed = node.rank > 1 and node.shape[0] in self.counts and is_static(node.shape[1:])
        return 1 if is_packed else max(node.rank - 1, 0)

    def _keeps_rows(self, node: Node, x: Node, rows: Size) -> bool:
        if any(product(y.shape[: self._lead(y)]) != rows for y in (node, x)):
            return False
        if node.op in REDUCTIONS or node.op in ("slice", "cat", "cumsum"):
            return node.attrs["dim"] >= self._lead(node)
        if node.op == "index":
            return x is node.args[0] and len(node.operands) == 2 and not any(node.args[1][: self._lead(node)])
        return node.op in ELEMENTWISE or node.op in ("reshape", "rotary", "norm", "minmax", "quantize", "dequantize")
