"""A graph as JSON, with its constants by name."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphopt.ir.graph import Graph, Node
from graphopt.ir.sizes import is_symbolic, parse, symbol
from graphopt.ir.text import dtype_name


class Constants:
    """Names tensors. One that many nodes share has one name, and so is stored once."""

    def __init__(self) -> None:
        self._names: dict[torch.Tensor, str] = {}

    def name(self, tensor: torch.Tensor) -> str:
        return self._names.setdefault(tensor, f"w{len(self._names)}")

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for tensor, name in self._names.items()}


def to_json(graph: Graph, constants: Constants) -> dict[str, Any]:
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def encode(value: Any) -> Any:
        match value:
            case tuple():
                return [encode(part) for part in value]
            case Node():
                return {"node": numbers[value]}
            case torch.Tensor():
                return {"weight": constants.name(value)}
            case torch.dtype():
                return {"dtype": dtype_name(value)}
            case float() if not math.isfinite(value):
                return {"float": str(value)}
        return {"size": str(value)} if is_symbolic(value) else value

    def describe(node: Node) -> list[Any]:
        attrs = {name: encode(attr) for name, attr in node.attrs.items()}
        return [node.op, encode(node.args), encode(node.shape), encode(node.dtype), attrs, node.origin]

    return {
        "symbols": sorted({str(size) for node in graph.nodes for size in node.symbols}),
        "limits": {str(size): limit for size, limit in graph.limits.items()},
        "nodes": [describe(node) for node in graph.nodes],
        "inputs": encode(graph.inputs),
        "outputs": encode(graph.outputs),
    }


def from_json(data: dict[str, Any], weight: Callable[[str], np.ndarray]) -> Graph:
    nodes: list[Node] = []
    readers: dict[str, Callable[[Any], Any]] = {
        "node": nodes.__getitem__,
        "weight": functools.cache(lambda name: torch.from_numpy(weight(name))),
        "dtype": functools.partial(getattr, torch),
        "float": float,
        "size": functools.cache(lambda text: parse(text, data["symbols"])),
    }

    def decode(value: Any) -> Any:
        if isinstance(value, dict):
            ((kind, content),) = value.items()
            return readers[kind](content)
        return tuple(map(decode, value)) if isinstance(value, list) else value

    for op, args, shape, dtype, attrs, origin in data["nodes"]:
        attrs = {name: decode(attr) for name, attr in attrs.items()}
        nodes.append(Node(op, decode(args), decode(shape), decode(dtype), attrs, origin))
    limits = {symbol(name): limit for name, limit in data["limits"].items()}
    return Graph(decode(data["inputs"]), decode(data["outputs"]), limits)
