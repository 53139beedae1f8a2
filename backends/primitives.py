"""Spells out the ops that have no kernel of their own, and makes the tables that a token layout stands for."""

import functools

import torch

from graphopt.ir import Graph, Node, Size, build, relative
from graphopt.ir.build import cast, elementwise, reshape
from graphopt.ir.ops import PADDING, QUERY_ONLY, REAL
from graphopt.ir.sizes import product

NUMBERINGS = ("token_spans", "expert_starts")  # the step that writes one also writes the two tables of its rows
ROW_TABLES = ("token_places", "token_slots")


def to_primitives(graph: Graph, fuses_relative: bool) -> tuple[Graph, dict[Node, Node]]:
    """The new graph, and for its nodes that stand for one of the old, that one."""
    originals: dict[Node, Node] = {}
    relative_scores: dict[Node, Node] = {}  # by what spells them out
    offered = (node for node in graph.nodes if node.op != "input")

    @functools.cache
    def tables(layout: Node) -> list[Node]:
        real, wanted = layout.args
        roles = [cast(role, torch.int8) for role in (REAL, QUERY_ONLY, PADDING)]
        other = elementwise("where", wanted, *roles[1:]) if wanted else roles[2]
        count, (batch, _) = layout.attrs["count"], layout.shape
        source = elementwise("where", real, roles[0], other)
        spans = Node("token_spans", (source,), (batch, 3), torch.int32, {"count": count})
        return _with_row_tables(spans, count)

    @functools.cache
    def routes(choices: Node, experts: int) -> list[Node]:
        """Choices are a grid too, whose cells are numbered expert by expert."""
        return _with_row_tables(Node("expert_starts", (choices,), (experts + 1,), torch.int32), product(choices.shape))

    @functools.cache
    def everywhere(*grid: object) -> Node:
        return build.token_layout(build.full(grid, True, torch.bool), None, product(grid))

    def rule(node: Node) -> Node | None:
        match node.op:
            case "pack" | "unpack":
                return node.but(args=(node.args[0], tables(node.args[1])[1 if node.op == "pack" else 2]))
            case "attention":
                query, key, value, bias, *layouts = node.args[:6]
                found = [tables(layout or everywhere(*x.shape[:2])) for layout, x in zip(layouts, (query, key))]
                bias = bias.args[0] if bias and bias.op == "expand" else bias
                first = query, key, value, *found[0][:2], *found[1][:2]
                if fuses_relative and (scores := relative_scores.get(bias)) and relative.is_own_bias(node, scores):
                    return node.but(args=(*first, None, *scores.args[2:]))
                return node.but(args=(*first, bias, *node.args[6:]))
            case "relative_scores":
                relative_scores[opened := relative.opened(node, _as_sum)] = node
                return opened
            case "loads":
                return routes(node.args[0], node.attrs["experts"])[0]
            case "dispatch":
                x, choices = node.args
                grid = build.expand(reshape(x, (x.shape[0], 1, x.shape[1])), (*choices.shape, x.shape[1]))
                return node.but(op="pack", args=(grid, routes(choices, node.attrs["experts"])[1]), attrs={})
            case "combine":
                return _combined(node.args[0], node.args[2], routes(node.args[1], node.attrs["experts"])[2])
            case "top_k":
                return _top_k(node.args[0], node.attrs["k"])
            case "mean":
                return elementwise("div", node.but(op="sum"), cast(node.args[0].shape[node.attrs["dim"]], node.dtype))
            case "softmax":
                powers = elementwise("exp", elementwise("sub", node.args[0], build.reduce("amax", node.args[0], -1)))
                return elementwise("div", powers, build.reduce("sum", powers, -1))
            case "matmul":
                return _as_sum(*node.args)
            case "linear" if not _has_kernel(node):
                return _open_linear(node)
        return None

    def traced(node: Node) -> Node:
        new = rule(node) or node
        originals[new] = next(offered)
        return new

    return graph.rewrite(traced), originals


def _with_row_tables(numbering: Node, count: Size) -> list[Node]:
    return [numbering, *row_tables(numbering, count)]


def row_tables(numbering: Node, count: Size) -> list[Node]:
    shapes = (count, 2), numbering.args[0].shape
    return [Node(op, (numbering,), shape, torch.int32) for op, shape in zip(ROW_TABLES, shapes)]


def _combined(y: Node, gates: Node | None, slots: Node) -> Node:
    rows = Node("unpack", (y, slots), (*slots.shape, y.shape[1]), y.dtype, {"fill": None})  # none is missing
    terms = [reshape(build.narrow(rows, 1, n, 1), (slots.shape[0], y.shape[1])) for n in range(slots.shape[1])]
    if gates:
        terms = [elementwise("mul", term, build.narrow(gates, 1, n, 1)) for n, term in enumerate(terms)]
    return functools.reduce(functools.partial(elementwise, "add"), terms)


def _top_k(scores: Node, k: int) -> Node:
    """A score's rank is the count of those that beat it. That is quadratic, and still small beside one expert."""
    if k == 1:
        return build.reduce("argmax", scores, -1)
    *rows, count = scores.shape
    own, others = reshape(scores, (*rows, 1, count)), reshape(scores, (*rows, count, 1))
    is_earlier = build.constant(torch.ones(count, count, dtype=torch.bool).triu(1))
    beats = elementwise("where", is_earlier, elementwise("ge", others, own), elementwise("gt", others, own))
    ranks = build.reduce("sum", cast(beats, torch.int32), -2)
    has_rank = elementwise("eq", ranks, build.constant(torch.arange(k, dtype=torch.int32)[:, None]))
    return reshape(build.reduce("argmax", cast(has_rank, torch.int32), -1), (*rows, k))


def is_integer(linear: Node) -> bool:
    return linear.args[0].op == "dequantize" and linear.args[1].op == "dequantize_weight"


def outliers_of(linear: Node) -> Node | None:
    """The few channels whose product, a small linear in the place of the bias, an integer linear adds in float."""
    bias = linear.args[2]
    return bias.args[0] if is_integer(linear) and bias and bias.op == "linear" and bias.args[0].op == "index" else None


def _has_kernel(linear: Node) -> bool:
    weight, bias = linear.args[1:3]
    bias = bias.args[2] if outliers_of(linear) else bias
    return (
        linear.dtype == torch.float32
        and weight.op in ("constant", "dequantize_weight")
        and (not bias or bias.op == "constant")
    )


def _open_linear(node: Node) -> Node:
    x, weight, bias, _ = node.args
    rows = reshape(x, (product(x.shape[:-1]), x.shape[-1]))
    y = reshape(_as_sum(rows, build.swap(weight, 0, 1)), (*x.shape[:-1], weight.shape[0]))
    return with_epilogue(node, elementwise("add", y, bias) if bias else y)


def with_epilogue(node: Node, y: Node) -> Node:
    """A linear's activation, gate and residual as nodes of their own, on its product `y`."""
    residual = node.args[3]
    if activation := node.attrs.get("activation"):
        width = node.shape[-1]
        gate = elementwise(activation, build.narrow(y, -1, 0, width))
        y = elementwise("mul", gate, build.narrow(y, -1, width, width)) if node.attrs["gated"] else gate
    return elementwise("add", y, residual) if residual else y


def _as_sum(left: Node, right: Node) -> Node:
    """A product as a sum, arranged so that the inner loop reads memory in order."""
    shape = (*build.broadcast_shape([left.shape[:-2], right.shape[:-2]]), left.shape[-2], right.shape[-1])
    if right.op == "permute" or right.shape[-1] == 1:
        left, right, dim = reshape(left, (*left.shape[:-1], 1, left.shape[-1])), build.swap(right, -1, -2), -1
    else:
        left, dim = reshape(left, (*left.shape, 1)), -2
    terms = elementwise("mul", left, reshape(right, (*right.shape[:-2], 1, *right.shape[-2:])))
    return reshape(build.reduce("sum", terms, dim), shape)
