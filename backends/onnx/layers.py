"""Norms, rotary positions, and products in floating point."""

import torch

from graphopt.backends.onnx import elementwise
from graphopt.backends.onnx.builder import Value
from graphopt.backends.onnx.convolutions import convolution, grouped_convolution, pooling
from graphopt.backends.onnx.experts import by_expert
from graphopt.backends.onnx.int8 import affine, int8_linear
from graphopt.backends.onnx.scope import Rule, Scope
from graphopt.backends.primitives import is_integer
from graphopt.ir import Node


def _norm(s: Scope, node: Node) -> Value:
    b, dtype, eps = s.b, s.dtype(node), node.attrs["eps"]
    x, weight, bias = (s.read(part, dtype) for part in node.args)
    weight = weight or b.Expand(b.number(1, dtype), node.shape[-1:])
    if node.attrs["centred"]:
        return b.LayerNormalization(x, weight, *([bias] if bias else []), epsilon=eps)
    if s.form.opset >= 23 and s.form.provider == "cpu":
        y = b.RMSNormalization(x, weight, epsilon=eps)
    else:  # as runtimes expect to find it, and with the squares in float32
        x = s.read(node.args[0])
        y = b.Div(x, b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, b.number(2)), [-1]), b.number(eps))))
        y = b.Mul(y if dtype == torch.float32 else b.cast(y, dtype), weight)
    return b.Add(y, bias) if bias else y


def _add(s: Scope, node: Node) -> Value:
    """Smoothing after a layer norm is another layer norm, which is one node and not two."""
    x, factor, offset = affine(node) or (node, torch.ones(()), torch.zeros(()))
    is_layer_norm = x.op == "norm" and x.attrs["centred"] and all(part.op == "constant" for part in x.operands[1:])
    if not is_layer_norm or node in s.form.halves:
        return elementwise.RULES["add"](s, node)
    weight, bias = (part.tensor if part else default for part, default in zip(x.args[1:], (1, 0)))
    return s.b.LayerNormalization(s.read(x.args[0]), weight * factor, bias * factor + offset, epsilon=x.attrs["eps"])


def _rotary(s: Scope, node: Node) -> Value:
    b, dtype, half = s.b, s.dtype(node), node.shape[-1] // 2
    x, cos, sin = (s.read(part, dtype) for part in node.args)
    swapped = b.Concat(b.narrow(x, -1, half, 2 * half), b.narrow(x, -1, 0, half), axis=-1)
    signs = torch.tensor([-1, 1], dtype=dtype).repeat_interleave(half)
    return b.Add(b.Mul(x, cos), b.Mul(swapped, b.Mul(sin, s.b.constant(signs))))


def _linear(s: Scope, node: Node) -> Value:
    if is_integer(node):
        return int8_linear(s, node)
    b, (x, weight, bias) = s.b, (s.read(part, s.dtype(node)) for part in node.args[:3])
    if node in s.convolutions and (y := convolution(s, node)):
        return y
    has_row_of_biases = not bias or node.args[2].rank == 1
    if node.rank == 2 and has_row_of_biases and node.dtype.is_floating_point:
        return by_expert(s, node, lambda *parts: b.Gemm(*filter(None, parts), transB=1), [x], [weight, bias])
    y = b.MatMul(x, b.Transpose(weight, perm=[1, 0]))
    return b.Add(y, bias) if bias else y


def _dequantize_weight(s: Scope, node: Node) -> Value:
    """Not `DequantizeLinear`, which ONNX Runtime would repeat at every call; this it works out once."""
    codes, scale = map(s.read, node.args)
    return s.b.Mul(s.b.cast(codes, torch.float32), s.b.Unsqueeze(scale, [1]))


RULES: dict[str, Rule] = {
    "norm": _norm,
    "add": _add,
    "sum": lambda s, node: grouped_convolution(s, node) or elementwise.RULES["sum"](s, node),
    **dict.fromkeys(("amax", "mean"), lambda s, node: pooling(s, node) or elementwise.RULES[node.op](s, node)),
    "rotary": _rotary,
    "linear": _linear,
    "matmul": lambda s, node: s.b.MatMul(*(s.read(x, s.dtype(node)) for x in node.args)),
    "dequantize_weight": _dequantize_weight,
}
