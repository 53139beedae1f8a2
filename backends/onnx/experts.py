"""Routed layers. Rows are sorted by expert and split, so that each expert multiplies only its own."""

from collections.abc import Callable, Sequence

import torch

from graphopt.backends.onnx.builder import Value
from graphopt.backends.onnx.scope import Rule, Scope
from graphopt.ir import Node
from graphopt.ir.build import loads_of


def by_expert(
    s: Scope, linear: Node, write: Callable[..., Value], rows: Sequence[Value], stacks: Sequence[Value]
) -> Value:
    """`write(*rows, *stacks)`, for each expert's part of them if the linear has experts.

    Stacks are constants, which a runtime splits once as it loads the file. One may be None.
    """
    if not (loads := loads_of(linear)):
        return write(*rows, *stacks)
    count = loads.shape[0]
    parts = [s.b.split(x, 0, s.read(loads), count) for x in rows]
    parts += [[None] * count if x is None else s.b.split(x, 0, [linear.shape[-1]] * count) for x in stacks]
    return s.b.Concat(*map(write, *parts), axis=0)


def _ascending(s: Scope, x: Value) -> Value:
    """The order that sorts a vector. Of equal values the first comes first."""
    return s.b.outputs(2, "TopK", x, s.b.Shape(x), largest=0)[1]


def _order(s: Scope, choices: Node) -> Value:
    return _ascending(s, s.b.Reshape(s.read(choices), [-1]))


def _loads(s: Scope, node: Node) -> Value:
    is_chosen = s.b.Equal(s.b.Reshape(s.read(node.args[0]), [-1, 1]), torch.arange(node.shape[0]))
    return s.b.ReduceSum(s.b.cast(is_chosen, torch.int64), [0], keepdims=0)


def _dispatch(s: Scope, node: Node) -> Value:
    order, k = _order(s, node.args[1]), node.args[1].shape[1]
    return s.b.Gather(s.first(node), order if k == 1 else s.b.Div(order, k))


def _combine(s: Scope, node: Node) -> Value:
    b, (_, choices, gates), k = s.b, node.args, node.args[1].shape[1]
    slots, gates = _ascending(s, _order(s, choices)), s.read(gates, s.dtype(node))
    if k == 1:
        rows = b.Gather(s.first(node), slots)
        return b.Mul(rows, gates) if gates else rows
    rows = b.Gather(s.first(node), b.Reshape(slots, [-1, k]))
    return b.ReduceSum(b.Mul(rows, b.Unsqueeze(gates, [2])) if gates else rows, [1], keepdims=0)


def _top_k(s: Scope, node: Node) -> Value:
    scores, k = s.read(node.args[0]), node.attrs["k"]
    return s.b.ArgMax(scores, axis=-1) if k == 1 else s.b.outputs(2, "TopK", scores, [k])[1]


RULES: dict[str, Rule] = {"top_k": _top_k, "loads": _loads, "dispatch": _dispatch, "combine": _combine}
