"""Makes nodes, working out their shapes and types. Views of views collapse as they are made."""

from collections.abc import Sequence
from typing import Any

import torch

from graphopt.ir.graph import Node, ancestry
from graphopt.ir.ops import COMPARISONS
from graphopt.ir.sizes import Shape, Size, is_symbolic, plain, product, quotient


def constant(value: torch.Tensor) -> Node:
    return Node("constant", (), tuple(value.shape), value.dtype, {"value": value.contiguous()})


def placeholder(name: str, shape: Shape, dtype: torch.dtype) -> Node:
    return Node("input", (), shape, dtype, {"name": name})


def is_op(value: Any, *ops: str) -> bool:
    return isinstance(value, Node) and value.op in ops


def is_fixed(node: Node) -> bool:
    """Whether a node is the same at every call."""
    return not any(source.op == "input" or source.symbols for source in ancestry([node]))


def number(value: Any) -> float | None:
    """The one number that an argument holds everywhere, if that is known."""
    while is_op(value, "expand", "reshape"):
        value = value.args[0]
    if is_op(value, "constant") and value.tensor.numel() == 1:
        return value.tensor.item()
    return value if isinstance(value, int | float) else None


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes), default=0)
    columns = zip(*(to_rank(shape, rank) for shape in shapes))
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def to_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def resized(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def elementwise(op: str, *args: Any, dtype: torch.dtype | None = None) -> Node:
    tensors = [arg for arg in args if isinstance(arg, Node)]
    if dtype is None:
        dtype = torch.bool if op in COMPARISONS or op.startswith("logical") else tensors[-1].dtype
    return Node(op, args, broadcast_shape([tensor.shape for tensor in tensors]), dtype)


def cast(x: Any, dtype: torch.dtype) -> Node:
    """`x` is a node, a number or a size."""
    if isinstance(x, Node):
        return x if x.dtype == dtype else Node("cast", (x,), x.shape, dtype, {"dtype": dtype})
    return Node("cast", (x,), (), dtype, {"dtype": dtype}) if is_symbolic(x) else constant(torch.tensor(x).to(dtype))


def full(shape: Shape, value: Any, dtype: torch.dtype) -> Node:
    return expand(cast(value, dtype), shape)


def arange(size: Size) -> Node:
    return Node("arange", (size,), (size,), torch.int64)


def _solid(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def only_adds_or_drops_ones(before: Shape, after: Shape) -> bool:
    return [before[axis] for axis in _solid(before)] == [after[axis] for axis in _solid(after)]


def reshape(x: Node, shape: Shape) -> Node:
    shape = tuple(map(plain, shape))
    if x.op == "reshape":
        return reshape(x.args[0], shape)
    if x.shape == shape:
        return x
    if x.op == "expand" and only_adds_or_drops_ones(x.shape, shape):
        sizes = to_rank(x.args[0].shape, x.rank)
        narrow = dict(zip(_solid(shape), (sizes[axis] for axis in _solid(x.shape))))
        return expand(reshape(x.args[0], tuple(narrow.get(axis, 1) for axis in range(len(shape)))), shape)
    return Node("reshape", (x, shape), shape, x.dtype)


def expand(x: Node, shape: Shape) -> Node:
    shape = tuple(map(plain, shape))
    if x.op == "expand":
        return expand(x.args[0], shape)
    if to_rank(x.shape, len(shape)) == shape:
        return reshape(x, shape)
    return Node("expand", (x, shape), shape, x.dtype)


def permute(x: Node, order: Sequence[int]) -> Node:
    order = tuple(axis % x.rank for axis in order)
    shape = tuple(x.shape[axis] for axis in order)
    if [axis for axis in order if x.shape[axis] != 1] == _solid(x.shape):
        return reshape(x, shape)
    if x.op == "permute":
        return permute(x.args[0], [x.args[1][axis] for axis in order])
    if x.op == "expand":
        return expand(permute(reshape(x.args[0], to_rank(x.args[0].shape, x.rank)), order), shape)
    if x.op == "reshape" and is_op(inner := x.args[0], "permute") and only_adds_or_drops_ones(inner.shape, x.shape):
        source = dict(zip(_solid(x.shape), _solid(inner.shape)))
        ones = [axis for axis, size in enumerate(inner.shape) if size == 1]
        return reshape(permute(inner, ones + [source[axis] for axis in order if axis in source]), shape)
    return Node("permute", (x, order), shape, x.dtype)


def swap(x: Node, first: int, second: int) -> Node:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return permute(x, order)


def narrow(x: Node, dim: int, start: Size, size: Size, step: int = 1) -> Node:
    """`size` entries of an axis, from `start`."""
    dim, start, size = dim % x.rank, plain(start), plain(size)
    shape = resized(x.shape, dim, size)
    if shape == x.shape:
        return x
    inner = x.operands[0] if x.operands else x
    if x.op == "slice" and x.attrs["dim"] == dim:
        return narrow(inner, dim, x.attrs["start"] + start * x.attrs["step"], size, step * x.attrs["step"])
    if x.op == "expand" and to_rank(inner.shape, x.rank)[dim] == 1:
        return expand(inner, shape)
    if x.op == "reshape" and step == 1 and inner.rank and product(x.shape[dim:]) == inner.shape[-1]:
        chunk = quotient(inner.shape[-1], x.shape[dim])  # a run of columns, such as the keys of a fused projection
        if chunk is not None:
            return reshape(narrow(inner, -1, start * chunk, size * chunk), shape)
    return Node("slice", (x,), shape, x.dtype, {"dim": dim, "start": start, "size": size, "step": step})


def cat(parts: Sequence[Node], dim: int) -> Node:
    dim %= max(part.rank for part in parts)
    parts = [part for part in parts if 0 not in part.shape]
    if len(parts) == 1:
        return parts[0]
    shape = resized(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
    return Node("cat", (tuple(parts),), shape, parts[0].dtype, {"dim": dim})


def reduce(op: str, x: Node, dim: int) -> Node:
    dim %= x.rank
    return Node(op, (x,), resized(x.shape, dim, 1), torch.int64 if op.startswith("arg") else x.dtype, {"dim": dim})


def along_last(op: str, x: Node, dim: int) -> Node:
    """A softmax or a running sum. The IR has them on the last axis only."""
    x = swap(x, dim, -1)
    return swap(Node(op, (x,), x.shape, x.dtype, {"dim": x.rank - 1}), dim, -1)


def linear(
    x: Node,
    weight: Node,
    bias: Node | None,
    activation: str | None = None,
    gated: bool = False,
    loads: Node | None = None,
) -> Node:
    width = weight.shape[0] // (1 + gated) // (loads.shape[0] if loads else 1)
    attrs = {"activation": activation, "gated": gated} if activation else {}
    return Node("linear", (x, weight, bias, None, *([loads] if loads else [])), (*x.shape[:-1], width), x.dtype, attrs)


def loads_of(linear: Node) -> Node | None:
    """The rows that each expert takes, if the linear's weights are a stack of experts."""
    return linear.args[4] if len(linear.args) > 4 else None


def matmul(left: Node, right: Node) -> Node:
    """Both have two axes or more. A product with a fixed matrix is a linear."""
    if right.rank == 2 and is_fixed(right):
        return linear(left, swap(right, 0, 1), None)
    shape = (*broadcast_shape([left.shape[:-2], right.shape[:-2]]), left.shape[-2], right.shape[-1])
    return Node("matmul", (left, right), shape, left.dtype)


def norm(x: Node, weight: Node | None, bias: Node | None, eps: float, centred: bool) -> Node:
    return Node("norm", (x, weight, bias), x.shape, x.dtype, {"eps": eps, "centred": centred})


def embedding(table: Node, ids: Node) -> Node:
    return Node("embedding", (table, ids), (*ids.shape, table.shape[1]), table.dtype)


def attention(query: Node, key: Node, value: Node, bias: Node | None, scale: float, **band: int) -> Node:
    """Attention on [batch, heads, length, size], which is how models write it."""
    batch, heads, length, _ = query.shape
    key_heads, size = key.shape[1], value.shape[3]
    flat = [reshape(swap(x, 1, 2), (batch, x.shape[2], x.shape[1] * x.shape[3])) for x in (query, key, value)]
    attrs = {"heads": heads, "key_heads": key_heads, "scale": scale, **band}
    result = Node("attention", (*flat, bias, None, None), (batch, length, heads * size), query.dtype, attrs)
    return swap(reshape(result, (batch, length, heads, size)), 1, 2)


def token_layout(real: Node, wanted: Node | None, count: Size) -> Node:
    return Node("token_layout", (real, wanted), real.shape, torch.int8, {"count": count})


def pack(x: Node, layout: Node) -> Node:
    count = layout.attrs["count"]
    return Node("pack", (x, layout), (count, x.shape[2]), x.dtype, {"count": count})


def unpack(x: Node, layout: Node, fill: float) -> Node:
    return Node("unpack", (x, layout), (*layout.shape, x.shape[1]), x.dtype, {"fill": fill})
