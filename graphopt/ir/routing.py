"""Routed experts: the ops, how to make them, and how to find a router.

A token is run once for each of its k choices. Between `dispatch` and `combine` those rows are sorted by expert. The
experts' weights are stacked, so that a linear with `loads` multiplies each run of rows by its own part.
"""

import torch
from torch import Tensor

from graphopt.ir import build, ops
from graphopt.ir.graph import Graph, Node, ancestry
from graphopt.ir.sizes import product

MOST_EXPERTS = 512


@ops.define
def top_k(scores: Tensor, k: int, dim: int) -> Tensor:
    """Where the highest are, in order. Of equal ones the first comes first. `dim` is the last axis."""
    return scores.argsort(dim=dim, descending=True, stable=True)[..., :k]


@ops.define
def loads(choices: Tensor, experts: int) -> Tensor:
    return choices.new_zeros(experts).index_add(0, choices.flatten(), torch.ones_like(choices).flatten())


@ops.define
def dispatch(x: Tensor, choices: Tensor, experts: int) -> Tensor:
    """[tokens, width] and [tokens, k] -> [tokens * k, width]."""
    return x[choices.flatten().argsort(stable=True) // choices.shape[1]]


@ops.define
def combine(y: Tensor, choices: Tensor, gates: Tensor | None, experts: int) -> Tensor:
    """Each token's rows, weighed by its gates and summed."""
    rows = y[choices.flatten().argsort(stable=True).argsort()].unflatten(0, choices.shape)
    return (rows if gates is None else rows * gates[..., None]).sum(1)


@ops.define
def experts(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    choices: Tensor,
    gates: Tensor | None,
    count: int,
    activation: str,
    gated: bool,
) -> Tensor:
    """A whole layer, as `ffn` is. It keeps tokens apart, and so can be packed. `opened` spells it out."""
    rows, choices = x.reshape(-1, x.shape[-1]), choices.reshape(-1, choices.shape[-1])
    runs = loads(choices, count)
    hidden = ops.linear(dispatch(rows, choices, count), up, up_bias, None, runs, activation=activation, gated=gated)
    y = ops.linear(hidden, down, down_bias, None, runs)
    y = combine(y, choices, None if gates is None else gates.reshape(choices.shape), count)
    return y.reshape(*x.shape[:-1], y.shape[-1])


def choose(scores: Node, k: int) -> Node:
    return Node("top_k", (scores,), (*scores.shape[:-1], k), torch.int64, {"k": k, "dim": scores.rank - 1})


def chosen(values: Node, choices: Node) -> Node:
    """Each token's values for its own choices."""
    return Node("gather", (values, values.rank - 1, choices), choices.shape, values.dtype)


def opened(layer: Node) -> Node:
    """An `experts` node as dispatch, two linears and combine."""
    x, up, up_bias, down, down_bias, choices, gates = layer.args
    tokens, k, count = product(x.shape[:-1]), choices.shape[-1], {"experts": layer.attrs["count"]}
    x, choices = build.reshape(x, (tokens, x.shape[-1])), build.reshape(choices, (tokens, k))
    first, _, second = layer.origin.partition(" > ")
    first, second = (first, second) if second else (f"{first}.up", f"{first}.down")
    runs = Node("loads", (choices,), (layer.attrs["count"],), torch.int64, count)
    rows = Node("dispatch", (x, choices), (tokens * k, x.shape[1]), x.dtype, count)
    rows = build.linear(rows, up, up_bias, layer.attrs["activation"], layer.attrs["gated"], runs).but(origin=first)
    rows = build.linear(rows, down, down_bias, loads=runs).but(origin=second)
    gates = gates and build.reshape(gates, (tokens, k))
    return build.reshape(Node("combine", (rows, choices, gates), (tokens, rows.shape[1]), x.dtype, count), layer.shape)


def routers(graph: Graph) -> dict[Node, int]:
    """The linears whose scores choose experts, and how many experts each token gets."""
    found = {}
    for node in graph.find("experts", "dispatch"):
        choices = node.args[5 if node.op == "experts" else 1]
        for source in ancestry([choices], lambda x: () if x.op in ops.MATMULS else x.operands):
            if source.op == "linear" and source.shape[-1] == node.attrs.get("count", node.attrs.get("experts")):
                found[source] = choices.shape[-1]
    return found


def balance_loss(scores: Tensor, k: int) -> Tensor:
    """Switch's: 1 if tokens and probability are spread evenly, and the count of experts if one takes all."""
    scores, count = scores.reshape(-1, scores.shape[-1]), scores.shape[-1]
    shares = loads(top_k(scores, k, 1), count) / (len(scores) * k)
    return count * (shares * scores.softmax(1).mean(0)).sum()
