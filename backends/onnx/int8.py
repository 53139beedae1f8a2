"""Integer linears. ONNX's own dynamic quantising takes one range for a whole batch, so it is not used.

With each token's own step and zero point, and s the scale of each column:

    x W' + b = step * (codes @ W') * s + (b - step * zero * sum(W) * s)

The second term and the outlier channels are one small float product. Single sentences spend much of their time on
starting nodes, so there are as few as can be.
"""

import torch
from torch import Tensor

from graphopt.backends.onnx.builder import MICROSOFT, Builder, Value
from graphopt.backends.onnx.experts import by_expert
from graphopt.backends.onnx.scope import Scope
from graphopt.backends.primitives import outliers_of
from graphopt.ir import Node
from graphopt.ir.build import is_op, loads_of
from graphopt.ir.ops import ACTIVATIONS
from graphopt.ir.sizes import product

_LARGEST_PAIR = 2**15 - 1  # without VNNI, x86 adds two products in 16 bits, and saturates


def int8_linear(s: Scope, node: Node) -> Value:
    write = _symmetric if s.form.provider == "tensorrt" else _fixed if has_fixed_range(node) else _per_token
    y = write(s, node)
    return y if node.rank == 2 else s.b.reshape(y, node.shape)


def unrounded_input(linear: Node) -> Node:
    return linear.args[0].args[0].args[0]


def has_fixed_range(linear: Node) -> bool:
    return linear.args[0].args[1].op == "constant"


def _steps(linear: Node) -> int:
    """As many as no processor saturates on. Rounding a zero point can make the highest code one more."""
    return min(255, _LARGEST_PAIR // max(2 * int(linear.args[1].args[0].tensor.abs().max()), 1) - 1)


def affine(node: Node) -> tuple[Node, Tensor, Tensor] | None:
    """A node as `x * factor + offset`."""
    x, rows = node, list[Tensor]()
    for op in ("add", "mul"):
        if not is_op(x, op) or not is_op(row := x.args[1], "constant") or row.shape != x.shape[-1:]:
            return None
        x, rows = x.args[0], [row.tensor, *rows]
    return (x, rows[0], rows[1]) if isinstance(x, Node) and x.shape == node.shape else None


def smoothing_of(linear: Node) -> tuple[Node, Tensor, Tensor] | None:
    return affine(unrounded_input(linear))


def _rows(s: Scope, x: Node) -> Value:
    return s.read(x) if x.rank == 2 else s.b.Reshape(s.read(x), [-1, x.shape[-1]])


def _weights(s: Scope, node: Node) -> list[Value]:
    """Codes and scales."""
    return [*map(s.read, node.args[1].args)]


def _product(
    s: Scope, node: Node, codes: Value, step: float, zero: Value, weights: Value, scale: Value, bias: Value = None
) -> Value:
    b, columns = s.b, s.b.Transpose(weights, perm=[1, 0])
    if not s.form.standard_ops:
        return b.MatMulIntegerToFloat(codes, columns, b.number(step), scale, zero, None, bias, domain=MICROSOFT)
    # Other runtimes make an integer product of this pattern, where MatMulInteger would have them multiply in 32 bits.
    zeros = torch.zeros(node.shape[-1], dtype=torch.int8)
    y = b.MatMul(b.DequantizeLinear(codes, b.number(step), zero), b.DequantizeLinear(columns, scale, zeros, axis=1))
    return b.Sum(y, bias) if bias else y  # with an Add, ONNX Runtime would make a float Gemm of it


def _small_product(s: Scope, x: Value, factors: Value) -> Value:
    """ONNX Runtime would join a plain MatMul with the Add after it, into a Gemm that copies on one thread."""
    columns = s.b.Transpose(factors, perm=[1, 0])
    return s.b.MatMul(x, columns) if s.form.standard_ops else s.b.FusedMatMul(x, columns, domain=MICROSOFT)


def _fixed(s: Scope, node: Node) -> Value:
    b, bias, steps, (low, high) = s.b, node.args[2], _steps(node), node.args[0].args[1].tensor.tolist()
    step = max(max(high, 0) - min(low, 0), 1e-30) / steps
    zero = b.number(round(-min(low, 0) / step), torch.uint8)
    x = _rows(s, unrounded_input(node))
    codes = b.QuantizeLinear(x if steps == 255 else b.Clip(x, None, b.number(max(high, 0))), b.number(step), zero)
    if not (outliers := outliers_of(node)):
        return by_expert(
            s, node, lambda x, *own: _product(s, node, x, step, zero, *own), [codes], [*_weights(s, node), s.read(bias)]
        )

    def write(codes: Value, floats: Value, factors: Value, *own: Value) -> Value:
        return b.Add(_product(s, node, codes, step, zero, *own), _small_product(s, floats, factors))

    stacks = [s.read(bias.args[1]), *_weights(s, node), s.read(bias.args[2])]
    return by_expert(s, node, write, [codes, _rows(s, outliers)], stacks)


def _per_token(s: Scope, node: Node) -> Value:
    b, x, (weights, scale) = s.b, _rows(s, unrounded_input(node)), (part.tensor for part in node.args[1].args)
    constant = torch.zeros_like(scale)
    if (smoothing := smoothing_of(node)) and smoothing[0].op in ACTIVATIONS:  # centring those gains next to nothing
        x, constant = b.Mul(_rows(s, smoothing[0]), smoothing[1]), scale * (weights.float() @ smoothing[2])
    codes, step, depth = (_from_low if s.form.standard_ops else _from_zero)(b, x, node)
    floats, factors, bias = [depth], [-(scale * weights.sum(1))[None]], node.args[2]
    if outliers := outliers_of(node):
        floats, factors, bias = [*floats, _rows(s, outliers)], [*factors, bias.args[1].tensor.T], bias.args[2]
    ones, constant = b.Expand(b.number(1), [product(node.shape[:-1]), 1]), constant + (bias.tensor if bias else 0)

    def write(codes: Value, step: Value, floats: Value, factors: Value, *own: Value) -> Value:
        y = _product(s, node, codes, 1, b.number(0, torch.uint8), *own)
        return b.Add(b.Mul(y, step), _small_product(s, floats, factors))

    rows, columns = [codes, step, b.Concat(*floats, ones, axis=1)], torch.cat([*factors, constant[None]]).T.contiguous()
    return by_expert(s, node, write, rows, [columns, *_weights(s, node)])


def _from_zero(b: Builder, x: Value, node: Node) -> tuple[Value, Value, Value]:
    """Codes, each row's step, and how far below zero its code 0 lies. A zero point for each row saves two passes."""
    low, high = b.ReduceMin(x, [1], keepdims=0), b.ReduceMax(x, [1], keepdims=0)
    if not outliers_of(node):  # or their places in each row are zeros
        low, high = b.Min(low, b.number(0)), b.Max(high, b.number(0))
    step = b.Mul(b.Sub(high, low), b.number(1 / _steps(node)))
    zero = b.QuantizeLinear(b.Neg(low), step, axis=0)
    depth = b.DequantizeLinear(zero, step, axis=0)
    return b.QuantizeLinear(x, step, zero, axis=0), b.Unsqueeze(step, [1]), b.Unsqueeze(depth, [1])


def _from_low(b: Builder, x: Value, node: Node) -> tuple[Value, Value, Value]:
    """The same with a constant scale, which is all that other runtimes take."""
    low, high = b.ReduceMin(x, [1]), b.ReduceMax(x, [1])
    step = b.Max(b.Mul(b.Sub(high, low), b.number(1 / _steps(node))), b.number(1e-30))
    return b.QuantizeLinear(b.Div(b.Sub(x, low), step), b.number(1), b.number(0, torch.uint8)), step, b.Neg(low)


def _symmetric(s: Scope, node: Node) -> Value:
    """TensorRT takes fixed scales and zero points of zero, around a float product that it makes an integer one."""
    b, (weights, scale), bias = s.b, (part.tensor for part in node.args[1].args), node.args[2]
    reach = float(node.args[0].args[1].tensor.abs().max())
    step, zero = b.number(max(reach, 1e-30) / 127), b.number(0, torch.int8)
    zeros = torch.zeros(node.shape[-1], dtype=torch.int8)

    def write(x: Value, weights: Value, scale: Value) -> Value:
        x = b.DequantizeLinear(b.QuantizeLinear(x, step, zero), step, zero)
        return b.Gemm(x, b.DequantizeLinear(weights, scale, zeros, axis=0), transB=1)

    y = by_expert(s, node, write, [_rows(s, unrounded_input(node))], [weights, scale.clamp(min=1e-30)])
    if bias and bias.rank == 1 and loads_of(node):
        return by_expert(s, node, b.Add, [y], [s.read(bias)])
    return b.Add(y, s.read(bias) if bias.rank == 1 else _rows(s, bias)) if bias else y
