"""What each op means, in plain torch. An op that is not defined here is the ATen op of that name."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from graphopt.ir import blocks

DEFINITIONS: dict[str, Callable[..., Tensor]] = {}

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu_squared": lambda x: F.relu(x).square(),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
ELEMENTWISE = frozenset(
    {*ACTIVATIONS, *COMPARISONS, "cast", "where"}
    | {"add", "sub", "mul", "div", "floor_divide", "remainder", "pow", "minimum", "maximum"}
    | {"neg", "abs", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "erf", "sin", "cos"}
    | {"floor", "ceil", "round", "trunc"}
    | {"logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "bitwise_xor"}
)
REDUCTIONS = frozenset({"sum", "mean", "prod", "amax", "amin", "argmax", "argmin"})  # one `dim`, which is kept
VIEWS = frozenset({"reshape", "permute", "expand", "slice"})
MATMULS = frozenset({"matmul", "linear", "ffn", "experts", "attention"})
MASKED = 1e8  # larger than any real score or value

# A token layout gives each position of a [batch, length] grid a role. A query-only token is padding that the model
# reads on purpose (position 0 of a left-padded row): it is computed, but no token attends to it.
PADDING, REAL, QUERY_ONLY = 0, 1, 2
_RUN = 256  # queries


def definition(op: str) -> Callable[..., Tensor]:
    return DEFINITIONS.get(op) or getattr(torch.ops.aten, op)


def define(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    DEFINITIONS[function.__name__] = function
    return function


def _on_tensors(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args: function(*(torch.as_tensor(arg) for arg in args))


def _keeping(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim: function(x, dim, keepdim=True)


DEFINITIONS.update(
    ACTIVATIONS,
    **{op: _on_tensors(getattr(torch, op)) for op in (*COMPARISONS, "minimum", "maximum")},
    **{op: _keeping(getattr(torch, op)) for op in REDUCTIONS},
    **{op: getattr(torch, op) for op in ("add", "sub", "mul", "div", "pow", "where", "arange", "cat", "gather")},
    cast=lambda x, dtype: torch.as_tensor(x).to(dtype),
    cumsum=lambda x, dim: x.cumsum(dim, dtype=x.dtype),
    embedding=lambda table, ids: F.embedding(ids, table),
    index=lambda x, indices: x[tuple(slice(None) if index is None else index for index in indices)],
    slice=lambda x, dim, start, size, step: x.narrow(dim, start, (size - 1) * step + 1)[
        (slice(None),) * dim + (slice(None, None, step),)
    ],
)


@define
def windows(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    fill: float,
) -> Tensor:
    """[batch, *space, channels] -> [batch, *places, *kernel, channels]: what convolution and pooling read."""
    x = F.pad(x, [pad for pad in (0, *reversed(padding)) for _ in range(2)], value=fill)
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation), 1):
        x = x.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x.movedim(1 + len(kernel), -1)


@define
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    loads: Tensor | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
) -> Tensor:
    """If gated, the activated first half of the columns multiplies the second half. The bias may differ by row.

    With `loads`, the weights are a stack of that many, and each takes the next run of rows: see `routing`.
    """
    shared = bias if bias is not None and bias.ndim == 1 else None
    if loads is None:
        y = F.linear(x, weight, shared)
    else:
        runs = x.tensor_split(len(loads)) if x.is_meta else x.split(loads.tolist())
        biases = [None] * len(loads) if shared is None else shared.chunk(len(loads))
        y = torch.cat([*map(F.linear, runs, weight.chunk(len(loads)), biases)])
    y = y if bias is None or bias is shared else y + bias
    if activation and gated:
        gate, up = y.chunk(2, -1)
        y = ACTIVATIONS[activation](gate) * up
    elif activation:
        y = ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


@define
def ffn(
    x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None, activation: str, gated: bool
) -> Tensor:
    return F.linear(linear(x, up, up_bias, None, activation=activation, gated=gated), down, down_bias)


@define
def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
    """Layer norm over the last axis, or RMS norm if not centred."""
    y = (F.layer_norm if centred else F.rms_norm)(x, x.shape[-1:], weight, eps=eps)
    return y if bias is None else y + bias


@define
def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@define
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    query_layout: Tensor | None,
    key_layout: Tensor | None,
    preference: Tensor | None = None,
    *,
    heads: int,
    key_heads: int,
    scale: float,
    left: int | None = None,
    right: int | None = None,
    half: bool = False,
    integer: bool = False,
    pattern: Sequence[Any] | None = None,
) -> Tensor:
    """Tensors are [batch, length, heads * size], or [tokens, heads * size] where they have a layout.

    A query sees the real keys from `left` positions before it to `right` after it. `bias` broadcasts to
    [batch, heads, queries, keys]. A query that sees no key gives zero. `half` allows products in bfloat16, and
    `integer` in 8 bits.

    With a `blocks.Pattern`, queries and keys are the same tokens, the only band is the causal one, and a bias is
    [batch, 1, 1, keys], with no layouts. `preference` is [batch or 1, heads, blocks, blocks].
    """
    count = len(query)
    if pattern:
        roles = torch.full(query.shape[:2], REAL) if key_layout is None else key_layout
        order = roles.where(roles != PADDING, QUERY_ONLY + 1).argsort(dim=1, stable=True)  # padding goes to the right
        ends = (roles == REAL).cumsum(1).gather(1, order)[..., None] if right == 0 else None
        query_layout = key_layout = None if key_layout is None else key_layout.gather(1, order)
    if query_layout is not None:
        query = unpack(query, query_layout, 0.0)
    mask = query.new_zeros(1, 1) if bias is None else bias
    if key_layout is not None:
        key, value = unpack(key, key_layout, 0.0), unpack(value, key_layout, 0.0)
        mask = mask.where(key_layout[:, None, None] == REAL, -torch.inf)

    def split(x: Tensor, parts: int) -> Tensor:
        x = (x.bfloat16().to(x.dtype) if half else x).unflatten(-1, (parts, -1)).transpose(1, 2)
        step = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127 if integer else None
        return x if step is None else x + ((x / step).round() * step - x).detach()  # the gradient passes through

    parts = [split(query, heads), split(key, key_heads), split(value, key_heads)]
    if pattern:
        lengths = (roles == REAL).sum(1)
        result = blocks.attend(parts, mask.flatten(1), lengths, preference, blocks.Pattern(*pattern), scale, ends)
    else:
        result = _within_band(parts, mask, scale, left, right)
    result = result.transpose(1, 2).flatten(2)
    return result if query_layout is None else pack(result, query_layout, count)


def _within_band(parts: list[Tensor], mask: Tensor, scale: float, left: int | None, right: int | None) -> Tensor:
    """A band is taken a run of queries at a time, so that a long one needs no length x length mask."""
    (query, key, value), length = parts, parts[1].shape[2]
    if left is None and right is None:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    left, right = (length if reach is None else min(reach, length) for reach in (left, right))
    mask, results = mask.expand(*mask.shape[:-2], query.shape[2], length), []
    for start, queries in zip(itertools.count(0, _RUN), query.split(_RUN, 2)):
        stop = start + queries.shape[2]
        keys = slice(max(start - left, 0), min(stop + right, length))
        offset = torch.arange(keys.start, keys.stop) - torch.arange(start, stop)[:, None]
        own = mask[..., start:stop, keys].where((offset >= -left) & (offset <= right), -torch.inf)
        results.append(_within_band([queries, key[:, :, keys], value[:, :, keys]], own, scale, None, None))
    return torch.cat(results, 2)


@define
def token_layout(real: Tensor, wanted: Tensor | None) -> Tensor:
    """Each position's role. The node's `count` names the number of positions that are not padding."""
    return torch.where(real, REAL, PADDING if wanted is None else wanted * QUERY_ONLY).to(torch.int8)


def _places(layout: Tensor, count: int) -> Tensor:
    """The flat position of each packed token: row by row, and within a row the real ones first."""
    rank = 2 * torch.arange(len(layout))[:, None] + layout
    return rank.masked_fill(layout == PADDING, 2 * len(layout) + 1).flatten().argsort(stable=True)[:count]


@define
def pack(x: Tensor, layout: Tensor, count: int) -> Tensor:
    """[batch, length, width] -> [tokens, width]."""
    return x.flatten(0, 1)[_places(layout, count)]


@define
def unpack(x: Tensor, layout: Tensor, fill: float) -> Tensor:
    """[tokens, width] -> [batch, length, width], with `fill` at the padding."""
    grid = x.new_full((layout.numel(), x.shape[-1]), fill)
    return grid.index_copy(0, _places(layout, len(x)), x).unflatten(0, layout.shape)


@define
def minmax(x: Tensor) -> Tensor:
    """Each row's range, as [..., 2]."""
    return torch.stack([x.amin(-1), x.amax(-1)], -1)


def _low_and_step(bounds: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    low, high = bounds.split(1, -1)
    return low, (high - low) / (2**bits - 1)


@define
def quantize(x: Tensor, bounds: Tensor, bits: int) -> Tensor:
    """0 to 2 ** bits - 1, by where a value stands between the bounds."""
    low, step = _low_and_step(bounds, bits)
    return ((x - low) / step.clamp(min=1e-30)).round().clamp(0, 2**bits - 1).to(torch.uint8)


@define
def dequantize(codes: Tensor, bounds: Tensor, bits: int, sparse: bool = False) -> Tensor:
    """`sparse` tells a back end that most codes were zero on the samples."""
    low, step = _low_and_step(bounds, bits)
    return low + codes * step


@define
def dequantize_weight(codes: Tensor, scale: Tensor) -> Tensor:
    """A matrix of int8 in [-127, 127], with one scale a row."""
    return codes * scale[:, None]


def _function(source: str, parts: dict[str, Any]) -> Callable[..., Any]:
    scope: dict[str, Any] = {"torch": torch, "device": torch.device, "math": math, "inf": math.inf, "nan": math.nan}
    exec(source, scope)
    module = SimpleNamespace(**{name: _function(*part) for name, part in parts.items()})
    return functools.partial(scope["forward"], module)


@functools.lru_cache(256)
def _compiled(code: str) -> Callable[..., Tensor]:
    return _function(*json.loads(code))


@define
def foreign(operands: Sequence[Tensor], onnx: Tensor | None, name: str, code: str) -> Tensor:
    """Ops that the IR has no word for, as the Python that `torch.fx` writes. `onnx` is the same as an ONNX model."""
    return _compiled(code)(*(x.contiguous() for x in operands))
