"""Decides which nodes are stored. Every other node is computed inside the kernel that reads it."""

from graphopt.backends.primitives import NUMBERINGS, ROW_TABLES, is_integer, outliers_of
from graphopt.ir import Graph, Node, ancestry
from graphopt.ir.ops import ELEMENTWISE, REDUCTIONS, VIEWS
from graphopt.ir.sizes import is_static, product, quotient

_TABLES = (*NUMBERINGS, *ROW_TABLES)
_ALWAYS_STORED = {"input", "linear", "attention", "norm", "quantize", "minmax", "cumsum", *REDUCTIONS, *_TABLES}
_ALWAYS_STORED |= {"cached_attention"}
_FREE = {*VIEWS, "pack", "unpack", "arange", "windows", "dequantize_weight"}  # cost no more than a load


def is_literal(node: Node) -> bool:
    return node.op == "constant" and product(node.shape) == 1


def base(node: Node) -> Node:
    """The node whose memory a reshape shares."""
    return base(node.args[0]) if node.op == "reshape" else node


def columns_of(node: Node) -> tuple[Node, int, int]:
    """A node as a run of columns of another: that node, the first column, and the columns in one of its rows."""
    inner = base(node)
    if inner.op == "slice" and inner.attrs["dim"] == inner.rank - 1 and inner.attrs["step"] == 1:
        whole = inner.args[0]
        if inner.shape[-1] == node.shape[-1] and is_static([whole.shape[-1], inner.attrs["start"]]):
            return base(whole), inner.attrs["start"], whole.shape[-1]
    return inner, 0, node.shape[-1]


def direct_reads(node: Node) -> list[Node] | None:
    """What a hand-written kernel reads from memory. None for a node that is computed row by row."""
    if node.op == "linear":
        x, _, _, residual, *starts = node.args
        rows = [base(part) for part in (*x.args, outliers_of(node)) if part] if is_integer(node) else [columns_of(x)[0]]
        return rows + ([columns_of(residual)[0]] if residual else starts)
    if node.op == "attention":
        return [columns_of(x)[0] for x in node.args[:3]] + [base(x) for x in node.args[3:] if x]
    if node.op == "cached_attention":
        parts = (part for x in node.operands[1:] for part in (x.args if x.op == "dequantize" else [x]))
        return [columns_of(node.args[0])[0], *map(base, parts)]
    return [base(node.args[0])] if node.op in _TABLES else None


def stored_nodes(graph: Graph) -> set[Node]:
    stored, repeated = set(map(base, graph.outputs)), set()
    needed = set(stored)
    for node in reversed(graph.nodes):
        if node not in needed:
            continue
        if node.op in _ALWAYS_STORED or (node in repeated and node.op not in _FREE and not is_literal(node)):
            stored.add(node)
        if node.op == "constant" and not is_literal(node):
            stored.add(node)
        if (reads := direct_reads(node)) is not None:
            stored.update(reads)
            needed.update(reads)
            continue
        needed.update(node.operands)
        for x in node.operands:
            readers = [user for user in graph.users[x] if not (user and user.op == "minmax")]
            if len(readers) > 1 or _repeats(node, x) or (node in repeated and node not in stored):
                repeated.add(x)
            if node.op == "unpack" or (node.op == "reshape" and _merges_last_axis(x, node)):
                stored.add(base(x))
    return stored


def _repeats(node: Node, x: Node) -> bool:
    """Whether computing `x` inside `node` would compute some of it twice."""
    if node.op in ELEMENTWISE or node.op in ("expand", "rotary"):
        return product(x.shape) != product(node.shape) or node.op == "rotary"
    return node.op in ("embedding", "index", "gather", "windows", "pack", "dequantize")


def _merges_last_axis(x: Node, reshaped: Node) -> bool:
    """Then the inner loop would divide its counter, and could not run on vectors."""
    last = [next((size for size in reversed(node.shape) if size != 1), 1) for node in (x, reshaped)]
    return quotient(*last) is None


def inlined(roots: list[Node], stored: set[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes that a kernel with these results computes, and the stored ones that it reads."""
    nodes = ancestry(roots, lambda node: () if node in stored and node not in roots else node.operands)
    leaves = [node for node in nodes if node in stored and node not in roots]
    return [node for node in nodes if node not in leaves], leaves
