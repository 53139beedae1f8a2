"""Attention that is written out becomes one node, and keys that are repeated for grouped queries are held once.

softmax(q k' * scale + bias) v -> attention(q, k, v, bias)
attention(q, repeat(k), repeat(v)) -> attention(q, k, v, key_heads=fewer)
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from torch import Tensor

from graphopt.ir import Graph, Node, Shape, build, evaluate
from graphopt.ir.build import elementwise, expand, is_op, number, reshape, swap
from graphopt.ir.interpreter import bind
from graphopt.ir.ops import REAL
from graphopt.ir.sizes import compute, is_static, plain, product
from graphopt.passes.base import Context, Pass
from graphopt.passes.masks import blocks, regroup


@dataclass(frozen=True)
class Attention(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        graph = graph.rewrite(_from_softmax).rewrite(_group_queries)
        for node in graph.find("softmax"):
            if any(is_op(user, "matmul") for user in graph.users[node]):
                context.note(f"{node.origin}: not run as attention, as its scores are not a scaled product plus a bias")
        return graph


def row_lengths(graph: Graph, samples: Iterable[Mapping[str, Tensor]]) -> list[int]:
    """For each row of the samples, the most keys that any attention has in it."""
    nodes, found = graph.find("attention"), list[int]()
    for sample in samples:
        values, sizes = bind(graph, sample)
        layouts = evaluate({node.args[5] for node in nodes} - {None}, values, sizes)
        grids = {node.args[1].shape[:2] for node in nodes if not node.args[5]}
        streams = [(layout == REAL).sum(1).tolist() for layout in layouts]
        streams += [[compute(length, sizes)] * compute(batch, sizes) for batch, length in grids]
        found += map(max, itertools.zip_longest(*streams, fillvalue=0))
    return found


def judged_lengths(graph: Graph, context: Context) -> list[int]:
    return row_lengths(graph, context.judging or [context.example])


def suits_integers(node: Node) -> bool:
    """The 8-bit kernel takes many queries at once, and no bias but a key's own."""
    bias, query_layout = node.args[3:5]
    is_selection = query_layout and query_layout.attrs["count"] == query_layout.shape[0]
    return not is_selection and (not bias or build.to_rank(bias.shape, 4)[1:3] == (1, 1))


class _Scores(NamedTuple):
    product: Node
    scale: float
    bias: Node | None


def _from_softmax(node: Node) -> Node | None:
    if node.op != "matmul":
        return None
    weights, value = node.args
    softmax = weights.args[0] if weights.op == "reshape" else weights
    if softmax.op != "softmax" or softmax.shape[-2:] != weights.shape[-2:] or not (scores := _scores(softmax.args[0])):
        return None
    query, key = scores.product.args
    rows = product(softmax.shape[:-2])
    if not is_static([query.shape[-1], value.shape[-1]]) or product(node.shape[:-2]) != rows:
        return None
    heads, batch = map(plain, sympy.sympify(rows).as_coeff_Mul())

    def with_heads(x: Node, like: Shape) -> Node:
        return reshape(expand(x, like[:-2] + x.shape[-2:]), (batch, heads, *x.shape[-2:]))

    query, key = with_heads(query, scores.product.shape), with_heads(swap(key, -1, -2), scores.product.shape)
    bias = scores.bias and regroup(scores.bias, softmax.shape, (batch, heads, *softmax.shape[-2:]))
    return reshape(build.attention(query, key, with_heads(value, node.shape), bias, scores.scale), node.shape)


def _scores(node: object) -> _Scores | None:
    """Reads a node as `product * scale + bias`."""
    if not isinstance(node, Node):
        return None
    if node.op == "matmul":
        (query, first), (key, second) = map(_unscaled, node.args)
        return _Scores(node.but(args=(query, key)), first * second, None)
    if node.op == "reshape" and node.args[0].shape[-2:] == node.shape[-2:] and (inner := _scores(node.args[0])):
        return inner._replace(bias=inner.bias and regroup(inner.bias, node.args[0].shape, node.shape))
    if node.op not in ("mul", "div", "add", "where", "maximum"):
        return None
    for side in (0,) if node.op == "div" else (0, 1):
        x, other = node.args[-2:][side], node.args[-2:][1 - side]
        if not isinstance(x, Node) or x.shape != node.shape or not _can_follow(node.op, other):
            continue
        if inner := _scores(x):
            return _extended(inner, node, side, other)
    return None


def _unscaled(x: Node) -> tuple[Node, float]:
    if x.op not in ("mul", "div") or not _can_follow(x.op, x.args[1]) or x.args[0].shape != x.shape:
        return x, 1.0
    return x.args[0], (number(x.args[1]) or 1) ** (1 if x.op == "mul" else -1)


def _can_follow(op: str, other: object) -> bool:
    value = number(other)
    if op in ("mul", "div"):
        return value is not None and value > 0
    return op == "add" or (blocks(other) and (op == "where" or (value or 0) < -1e30))


def _extended(scores: _Scores, node: Node, side: int, other: Node) -> _Scores:
    value = number(other) or 0.0
    if node.op in ("mul", "div"):
        factor = value if node.op == "mul" else 1 / value
        return _Scores(scores.product, scores.scale * factor, scores.bias and elementwise("mul", scores.bias, factor))
    if node.op == "add":
        term = build.cast(other, node.dtype)
        return scores._replace(bias=elementwise("add", scores.bias, term) if scores.bias else term)
    bias = scores.bias or build.cast(0.0, node.dtype)
    floor = build.cast(min(value, -1e30), node.dtype)  # so large that adding it replaces the score, as `where` does
    return scores._replace(bias=elementwise(node.op, *node.args[:-2], *((floor, bias) if side else (bias, floor))))


def _group_queries(node: Node) -> Node | None:
    if node.op != "attention":
        return None
    query, key, value, *rest = node.args
    key, value = (_before_repeat(x, node.attrs["key_heads"]) for x in (key, value))
    if not key or not value or key.shape[1] != value.shape[1]:
        return None
    flat = [reshape(swap(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3])) for x in (key, value)]
    return node.but(args=(query, *flat, *rest), attrs={**node.attrs, "key_heads": key.shape[1]})


def _before_repeat(flat: Node, heads: int) -> Node | None:
    batch, length, width = flat.shape
    size = width // heads
    x = swap(reshape(flat, (batch, length, heads, size)), 1, 2)
    if not is_op(repeated := x.args[0] if x.op == "reshape" else x, "expand"):
        return None
    narrow = build.to_rank(repeated.args[0].shape, repeated.rank)
    is_repeat = narrow in (
        (batch, repeated.shape[1], 1, length, size),
        (batch, 1, length, size),
        (batch, 1, 1, length, size),
    )
    return reshape(repeated.args[0], (batch, narrow[1], length, size)) if is_repeat else None
