"""Runs a graph in torch. This is the meaning that every back end is held to, and it has gradients."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from graphopt.ir.graph import Graph, Node, ancestry, map_leaves
from graphopt.ir.ops import PADDING, definition
from graphopt.ir.sizes import Size, compute, is_symbolic

Observer = Callable[[Node, Tensor], Tensor | None]


def apply(node: Node, values: Mapping[Node, Tensor], sizes: Mapping[Size, int]) -> Tensor:
    def resolve(arg: Any) -> Any:
        return values[arg] if isinstance(arg, Node) else compute(arg, sizes) if is_symbolic(arg) else arg

    if node.op == "constant":
        return node.tensor
    declares = node.op == "token_layout"  # its attribute names a size that only its result can give
    attrs = {} if declares else {name: map_leaves(resolve, attr) for name, attr in node.attrs.items()}
    return definition(node.op)(*map_leaves(resolve, node.args), **attrs)


def evaluate(
    outputs: Iterable[Node], known: Mapping[Node, Tensor], sizes: Mapping[Size, int], observe: Observer | None = None
) -> list[Tensor]:
    """The outputs' values, given some nodes' values. `observe` sees each new value and may return another."""
    outputs, values, sizes = list(outputs), dict(known), dict(sizes)
    order = [
        node for node in ancestry(outputs, lambda node: () if node in known else node.operands) if node not in known
    ]
    last_reader = {operand: node for node in order for operand in node.operands}
    for node in order:
        value = apply(node, values, sizes)
        if node.op == "token_layout":
            sizes.setdefault(node.attrs["count"], int((value != PADDING).sum()))
        seen = observe(node, value) if observe else None
        values[node] = value if seen is None else seen
        for operand in set(node.operands):
            if last_reader[operand] is node and operand not in outputs:
                del values[operand]
    return [values[output] for output in outputs]


def bind(graph: Graph, inputs: Mapping[str, Tensor]) -> tuple[dict[Node, Tensor], dict[Size, int]]:
    """The values of the graph's inputs and of their symbols."""
    values = {node: inputs[node.attrs["name"]] for node in graph.inputs}
    sizes = {size: found for node, x in values.items() for size, found in zip(node.shape, x.shape) if is_symbolic(size)}
    return values, sizes


def bind_all(graph: Graph, inputs: Mapping[str, Tensor]) -> tuple[dict[Node, Tensor], dict[Size, int]]:
    """With the counts of tokens too."""
    values, sizes = bind(graph, inputs)
    layouts = graph.find("token_layout")
    counts = (int((roles != PADDING).sum()) for roles in evaluate(layouts, values, sizes))
    return values, {layout.attrs["count"]: count for layout, count in zip(layouts, counts)} | sizes


def resize(x: Tensor, axis: int, size: int) -> Tensor:
    """Cuts an axis short, or repeats it."""
    return x.index_select(axis, torch.arange(size) % x.shape[axis])


def resized(graph: Graph, inputs: Mapping[str, Tensor], sizes: Mapping[Size, int]) -> dict[str, Tensor]:
    """The inputs, cut or repeated to other sizes."""
    result = dict(inputs)
    for node in graph.inputs:
        for axis, size in enumerate(node.shape):
            result[node.attrs["name"]] = resize(result[node.attrs["name"]], axis, compute(size, sizes))
    return result


def run(graph: Graph, inputs: Mapping[str, Tensor], observe: Observer | None = None) -> list[Tensor]:
    return evaluate(graph.outputs, *bind(graph, inputs), observe)
