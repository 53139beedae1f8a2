"""A bias that looks scores up by distance becomes one node, which can skip padding and most of the table.

    gather(q A', f(i - j)) + gather(k B', g(i - j))' -> relative_scores(q, k, A[f], B[g])

That an index depends on the distance alone is shown by algebra: it is elementwise in the difference of two counters.
"""

from dataclasses import dataclass
from typing import NamedTuple

from graphopt.ir import Graph, Interner, Node, Shape, Size, build
from graphopt.ir.build import elementwise, is_op, number, reshape, swap, to_rank
from graphopt.ir.ops import ELEMENTWISE
from graphopt.passes.base import Context, Pass
from graphopt.passes.simplify import simplified


@dataclass(frozen=True)
class RelativeScores(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        def rule(node: Node) -> Node | None:
            if node.op != "attention" or not node.args[3] or not (bias := _in_bias(node.args[3], node)):
                return None
            return node.but(args=(*node.args[:3], bias, *node.args[4:]))

        return graph.rewrite(rule)


class _Side(NamedTuple):
    """Each token's scores against a table of distances."""

    tokens: Node
    table: Node
    is_transposed: bool = False


def _in_bias(node: object, attention: Node) -> Node | None:
    """The bias with such scores put in. They may lie under masks."""
    if not isinstance(node, Node) or node.op not in ("add", "where", "reshape"):
        return None
    if node.op == "add" and (scores := _scores(node, attention)):
        return reshape(scores, node.shape)
    found = {x: new for x in node.operands if (new := _in_bias(x, attention))}
    return node.with_operands(lambda x: found.get(x, x)) if found else None


def _scores(total: Node, attention: Node) -> Node | None:
    (query, key), heads, share = attention.args[:2], attention.attrs["heads"], Interner()
    batch, length, _ = query.shape
    sides = {side.is_transposed: side for x in total.operands if (side := _side(x, batch, heads, length))}
    if len(sides) != 2 or any(share(sides[bool(n)].tokens) is not share(x) for n, x in enumerate((query, key))):
        return None
    args = query, key, sides[False].table, sides[True].table
    return Node("relative_scores", args, (batch, heads, length, length), total.dtype, {"heads": heads})


def _side(node: Node, batch: Size, heads: int, length: Size) -> _Side | None:
    if node.shape not in ((batch, heads, length, length), (batch * heads, length, length)):
        return None
    if node.op == "gather":
        return _looked_up(node, batch, heads, length)
    is_scaled = node.op in ("mul", "div") and number(node.args[1]) is not None
    is_swap = node.op == "permute" and node.args[1] == (*range(node.rank - 2), node.rank - 1, node.rank - 2)
    if not (is_scaled or is_swap or node.op == "reshape") or not (side := _side(node.args[0], batch, heads, length)):
        return None
    table = elementwise(node.op, side.table, number(node.args[1])) if is_scaled else side.table
    return _Side(side.tokens, table, side.is_transposed != is_swap)


def _looked_up(gather: Node, batch: Size, heads: int, length: Size) -> _Side | None:
    product, dim, index = gather.args
    if product.op != "matmul" or dim != gather.rank - 1 or product.args[0].shape[:-1] != gather.shape[:-1]:
        return None
    x, table = product.args[0], swap(product.args[1], -1, -2)
    count, size = table.shape[-2:]
    while table.op == "reshape":
        table = table.args[0]
    if is_op(table, "expand") and table.shape[0] == batch and table.args[0].shape[1:] == table.shape[1:]:
        table = table.args[0]  # it is repeated for each row
    if table.op != "constant" or table.tensor.numel() != heads * count * size:
        return None
    if not (ids := _by_distance(index, length)):
        return None
    rows = build.constant(table.tensor.reshape(heads, count, size).transpose(0, 1).flatten(1))
    tokens = reshape(swap(reshape(x, (batch, heads, length, size)), 1, 2), (batch, length, heads * size))
    return _Side(tokens, build.embedding(rows, build.expand(ids, (2 * length,))))


def _by_distance(index: Node, length: Size) -> Node | None:
    """An index over [..., i, j] as one over L + j - i. None if it depends on more than that."""
    if number(index) is not None:
        return build.cast(number(index), index.dtype)
    if index.op in ("expand", "reshape"):
        return _by_distance(index.args[0], length) if index.args[0].shape[-2:] == (length, length) else None
    if index.op == "sub" and all(is_op(x.args[0] if is_op(x, "reshape") else x, "arange") for x in index.args):
        signs: dict[Shape, int] = {((length, 1), (1, length)): -1, ((1, length), (length, 1)): 1}
        if not (sign := signs.get(tuple(to_rank(x.shape, index.rank)[-2:] for x in index.args))):
            return None
        places = elementwise("maximum", build.arange(2 * length), 1)  # no pair is L apart
        return simplified(elementwise("mul", elementwise("sub", places, length), sign))
    if index.op not in ELEMENTWISE or not index.operands:
        return None
    parts = {x: part for x in index.operands if (part := _by_distance(x, length))}
    if parts.keys() != set(index.operands):
        return None
    return index.with_operands(parts.__getitem__).but(shape=build.broadcast_shape([x.shape for x in parts.values()]))
