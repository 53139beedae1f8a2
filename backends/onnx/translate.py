"""A graph as an ONNX model."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

import graphopt
from graphopt.backends.onnx import elementwise, experts, layers, movement
from graphopt.backends.onnx.attention import GridAttention
from graphopt.backends.onnx.blocks import block_attention
from graphopt.backends.onnx.builder import MICROSOFT, Builder, Value, initializer, typed
from graphopt.backends.onnx.convolutions import convolutional
from graphopt.backends.onnx.foreign import inline
from graphopt.backends.onnx.form import Form
from graphopt.backends.onnx.guards import guarded
from graphopt.backends.onnx.pieces import cpu_attention
from graphopt.backends.onnx.scope import Rule, Scope
from graphopt.backends.onnx.tokens import Tokens
from graphopt.errors import UnsupportedError
from graphopt.ir import Graph, Node, Size
from graphopt.ir.build import number
from graphopt.ir.sizes import is_symbolic

_ADDABLE = (torch.float32, torch.int64, torch.int32)
_READ_BY_THEIR_LINEAR = ("minmax", "quantize", "dequantize")


def _attention(s: Scope, node: Node) -> Value:
    def dense(b: Builder) -> Value:
        return cpu_attention(s, node, b) if s.form.is_for_onnxruntime_cpu else GridAttention(s, node, b).emit()

    return block_attention(s, node, dense) if "pattern" in node.attrs else dense(s.b)


RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **movement.RULES,
    **layers.RULES,
    **experts.RULES,
    "attention": _attention,
    "foreign": inline,
}


def translate(
    graph: Graph, names: Sequence[str], form: Form, conditions: Sequence[Size] = ()
) -> tuple[ir.Model, dict[str, torch.Tensor]]:
    """The model of an `opened` graph, and the tensor behind each of its large initializers."""
    s = Scope(form, convolutional(graph))
    for node in graph.inputs:
        s.values[node] = value = typed(ir.Value(name=node.attrs["name"]), node.dtype, node.shape)
        for axis, size in enumerate(node.shape):
            if is_symbolic(size) and size.is_Symbol:
                s.b.symbols.setdefault(size, s.b.Shape(value, start=axis, end=axis + 1))
    inputs = [s.values[node] for node in graph.inputs]
    if conditions and (first := next((x for x in graph.inputs if x.rank and x.dtype in _ADDABLE), None)):
        s.values[first] = typed(guarded(s.b, s.values[first], first.dtype, conditions), first.dtype, first.shape)
    for node in graph.nodes:
        _write(s, node)
    outputs = [typed(ir.Value(name=name), node.dtype, node.shape) for name, node in zip(names, graph.outputs)]
    for node, output in zip(graph.outputs, outputs):
        value = s.read(node)
        s.b.nodes.append(ir.node("Identity", [value], outputs=[output], name=f"Identity{s.b.name()}"))
    constants = s.b.initializers
    body = ir.Graph(inputs, outputs, nodes=s.b.nodes, initializers=list(constants.values()), name="graphopt")
    model = ir.Model(body, ir_version=11 if form.opset > 22 else 9, producer_name="graphopt")
    model.producer_version = graphopt.__version__
    RemoveUnusedNodesPass()(model)
    uses_extensions = any(node.domain == MICROSOFT for node in body.all_nodes())
    body.opset_imports.update({"": form.opset} | ({MICROSOFT: 1} if uses_extensions else {}))
    large = {
        x.name: key for key, x in constants.items() if isinstance(key, torch.Tensor) and x.name in body.initializers
    }
    return model, large


def _write(s: Scope, node: Node) -> None:
    if node.op == "token_layout":
        real, wanted = node.args
        masks = () if number(real) else (s.read(real), s.read(wanted))
        s.layouts[node] = tokens = Tokens(s.b, *node.shape, *masks)
        if is_symbolic(count := node.attrs["count"]) and count.is_Symbol:
            s.b.symbols.setdefault(count, tokens.count)
    elif node.op in RULES:
        first = len(s.b.nodes)
        s.values[node] = value = RULES[node.op](s, node)
        if value.type is None:
            typed(value, s.dtype(node), node.shape)
        for written in s.b.nodes[first:] if node.origin else ():
            written.name = f"{node.origin}/{written.name}"
    elif node.op not in ("input", *_READ_BY_THEIR_LINEAR):
        raise UnsupportedError(f"{node} has no ONNX form")


def settle_weights(model: ir.Model) -> None:
    """Does now what a runtime would do to the weights at every load, unless that would store one twice or larger."""
    graph = model.graph
    for node in list(graph):
        x: Value = node.inputs[0] if node.op_type in ("Cast", "Transpose") else None
        if not x or not x.is_initializer() or len(x.uses()) > 1:
            continue
        array = x.const_value.numpy()
        if node.op_type == "Transpose":
            array = np.ascontiguousarray(array.transpose(node.attributes.get_ints("perm")))
        elif node.attributes.get_int("to") == ir.DataType.FLOAT16:
            array = array.astype(np.float16)
        else:
            continue
        node.outputs[0].replace_all_uses_with(settled := initializer(x.name, array))
        graph.remove(node, safe=True)
        graph.initializers[x.name] = settled
