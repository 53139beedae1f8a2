"""Turns an exported program into a graph."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from graphopt.errors import UnsupportedError
from graphopt.ir import build
from graphopt.ir.graph import Graph, Node, inherit, leaves
from graphopt.ir.sizes import symbols_in
from graphopt.tracing.aten import RULES, Result, narrowed
from graphopt.tracing.export import Exported


def to_graph(exported: Exported) -> Graph:
    program, signature = exported.program, exported.program.graph_signature
    if changed := [*signature.buffers_to_mutate.values()]:
        raise UnsupportedError(f"the model writes to {changed[0]} as it runs, and a compiled model keeps no state")
    state = {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in signature.input_specs}
    names = dict(zip(signature.user_inputs, exported.example))
    weights: dict[Hashable, Node] = {}
    values: dict[fx.Node, Any] = {}

    def describe(fake: Any) -> Any:
        if isinstance(fake, torch.Tensor):
            return Result(tuple(map(exported.size, fake.shape)), narrowed(fake.dtype))
        return [describe(part) for part in fake] if isinstance(fake, tuple | list) else None

    def weight(tensor: torch.Tensor) -> Node:
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype  # tied weights stay one constant
        if key not in weights:
            weights[key] = build.constant(tensor.detach().to(narrowed(tensor.dtype), copy=True))
        return weights[key]

    for node in program.graph.nodes:
        fake = node.meta.get("val")
        if node.op == "placeholder" and node.name in names:
            values[node] = build.placeholder(names[node.name], *describe(fake))
        elif node.op == "placeholder":
            values[node] = weight(state[targets[node.name]]) if node.users else None
        elif isinstance(fake, torch.SymInt | torch.SymBool | torch.SymFloat | int | float):
            values[node] = exported.size(fake)
        elif node.op == "call_function" and node.users:
            values[node] = _convert(node, values, describe(fake), set(exported.names.values()))
    inputs = tuple(value for node, value in values.items() if node.name in names)
    results = {node.name: node for node in program.graph.output_node().all_input_nodes}
    return Graph(inputs, tuple(values[results[str(name)]] for name in signature.user_outputs))


def _convert(node: fx.Node, values: dict[fx.Node, Any], result: Any, known: set[Any]) -> Any:
    args: Any = fx.node.map_arg(node.args, values.get)
    kwargs = fx.node.map_arg(node.kwargs, values.get)
    origin = _origin(node)
    if node.target is operator.getitem:
        if args[1] >= len(args[0]):
            raise UnsupportedError(f"graphopt gives only the first result of {node.args[0]} ({origin})")
        return args[0][args[1]]
    schema = getattr(node.target, "_schema", None)
    rule = RULES.get(schema.name.removeprefix("aten::")) if schema else None
    if schema is None or rule is None:
        raise UnsupportedError(f"graphopt has no kernel for {node.target} ({origin}); compute it outside the model")
    if isinstance(result, Result) and not known.issuperset(symbols_in(result.shape)):
        raise UnsupportedError(f"the shape of {node.target} ({origin}) depends on the data; use a mask instead")
    positional = [formal for formal in schema.arguments if not formal.kwarg_only]
    args = (*args, *(kwargs.get(formal.name, formal.default_value) for formal in positional[len(args) :]))
    options = {
        formal.name: kwargs[formal.name] for formal in schema.arguments if formal.kwarg_only and formal.name in kwargs
    }
    try:
        converted = rule(result, *args, **options)
    except NotImplementedError as error:
        raise UnsupportedError(f"graphopt has no kernel for {node.target} {error} ({origin})") from error
    for part in leaves(converted):
        inherit(part, origin)
    return converted


def _origin(node: fx.Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return (paths[-1] if paths else "").removeprefix("model").removeprefix(".") or "(top)"
