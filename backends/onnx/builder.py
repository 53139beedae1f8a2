"""Writes ONNX nodes: `b.Add(x, y)`. Equal nodes are written once, and a list of sizes stands for an int64 vector."""

import functools
import itertools
import operator
from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from graphopt.ir import Shape, Size
from graphopt.ir.sizes import is_static, is_symbolic, plain

type Value = Any  # an `onnx_ir.Value`
MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators


class Builder:
    """One graph. That of a branch or a loop's body reads its parent's values, and leaves its constants there."""

    def __init__(self, parent: Builder | None = None) -> None:
        self.nodes: list[ir.Node] = []
        self.root: Builder = parent.root if parent else self
        self.initializers: dict[Hashable, Value] = {}
        self.symbols: dict[Size, Value] = {}  # each as a vector of one number
        self._numbers = itertools.count()
        self._written: ChainMap[Hashable, list[Value]] = parent._written.new_child() if parent else ChainMap()

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return functools.partial(self.op, op)

    def name(self) -> str:
        return f"_{next(self.root._numbers)}"

    def op(self, op: str, *args: Any, **attrs: Any) -> Value:
        return self.outputs(1, op, *args, **attrs)[0]

    def outputs(self, count: int, op: str, *args: Any, domain: str = "", **attrs: Any) -> list[Value]:
        inputs = [self._operand(arg) for arg in args]
        key = op, domain, *inputs, *((name, id(x) if isinstance(x, ir.Graph) else repr(x)) for name, x in attrs.items())
        if key not in self._written:
            self._written[key] = results = [ir.Value(name=self.name()) for _ in range(count)]
            self.nodes.append(ir.node(op, inputs, attrs, domain=domain, outputs=results, name=f"{op}{results[0].name}"))
        return self._written[key]

    def _operand(self, arg: Any) -> Value:
        if isinstance(arg, torch.Tensor):
            return self.constant(arg)
        if isinstance(arg, int):
            return self.number(arg, torch.int64)
        return self.vector(arg) if isinstance(arg, tuple | list) else arg

    def constant(self, tensor: torch.Tensor) -> Value:
        key = (tensor.shape, tensor.dtype, tensor.numpy().tobytes()) if tensor.numel() <= 16 else tensor
        if key not in self.root.initializers:
            self.root.initializers[key] = initializer(self.name(), tensor.numpy())
        return self.root.initializers[key]

    def number(self, value: Any, dtype: torch.dtype = torch.float32) -> Value:
        """A scalar, from a number or a size."""
        if not is_symbolic(value := plain(value)):
            return self.constant(torch.tensor(value).to(dtype))
        scalar = self.Squeeze(self.size(value), [0])
        return scalar if dtype == torch.int64 else self.cast(scalar, dtype)

    def size(self, size: Size) -> Value:
        if not is_symbolic(size := plain(size)):
            return self.vector([size])
        if size.is_Symbol:
            return self.root.symbols[size]
        if size.is_Pow:
            return functools.reduce(self.Mul, [self.size(size.base)] * operator.index(size.exp))
        parts = [self.size(part) for part in size.args]
        if type(size).__name__ == "floordiv":
            return self.Div(self.Sub(parts[0], self.Mod(*parts)), parts[1])  # Div alone rounds towards zero
        return functools.reduce(getattr(self, type(size).__name__), parts)  # sympy and ONNX name them alike

    def vector(self, parts: Sequence[Any]) -> Value:
        """Of sizes, and of values that are vectors already."""
        if all(isinstance(part, int | sympy.Integer) for part in parts):
            return self.constant(torch.tensor([int(part) for part in parts], dtype=torch.int64))
        values = [part if isinstance(part, ir.Value) else self.size(part) for part in parts]
        return values[0] if len(values) == 1 else self.Concat(*values, axis=0)

    def choose(self, condition: Value, *branches: Callable[[Builder], Value]) -> Value:
        """An `If` whose two branches each write one float32 tensor."""
        graphs = []
        for write in branches:
            result = typed(write(inner := Builder(self)), torch.float32)
            graphs.append(ir.Graph([], [result], nodes=inner.nodes, name=f"branch{self.name()}"))
        return self.If(condition, then_branch=graphs[0], else_branch=graphs[1])

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return self.Cast(x, to=int(from_torch_dtype(dtype)))

    def reshape(self, x: Value, shape: Shape) -> Value:
        """A single size that varies is left for the runtime to work out."""
        if sum(map(is_symbolic, shape)) == 1 and 0 not in shape:
            return self.Reshape(x, [-1 if is_symbolic(size) else size for size in shape])
        may_be_empty = not is_static(shape) or 0 in shape
        return self.Reshape(x, shape, **({"allowzero": 1} if may_be_empty else {}))

    def split(self, x: Value, axis: int, sizes: Any, count: int | None = None) -> list[Value]:
        """`sizes` is a list, or a vector of `count`."""
        return self.outputs(count or len(sizes), "Split", x, sizes, axis=axis)

    def top_k(self, x: Value, count: Any) -> Value:
        """The places of the largest along the last axis; ties go to the earlier."""
        results = [ir.Value(name=self.name()) for _ in range(2)]
        self.nodes.append(ir.node("TopK", [x, self.vector([count])], outputs=results, name=f"TopK{self.name()}"))
        return results[1]

    def narrow(self, x: Value, axis: int, start: Any, end: Any) -> Value:
        return self.Slice(x, [start], [end], [axis])

    def range(self, count: Any) -> Value:
        return self.Range(
            0, self.Squeeze(count, [0]) if isinstance(count, ir.Value) else self.number(count, torch.int64), 1
        )


def initializer(name: str, array: np.ndarray) -> Value:
    tensor = ir.Tensor(array, name=name)
    return ir.Value(name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=tensor.shape)


def typed(value: Value, dtype: torch.dtype, shape: Sequence[Size] | None = None) -> Value:
    value.type = ir.TensorType(from_torch_dtype(dtype))
    if shape is not None:
        value.shape = ir.Shape([str(size) if is_symbolic(size) else size for size in shape])
    return value
