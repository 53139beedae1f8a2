"""An encoder on rows longer than it was trained for: its positions repeat, and it attends within one tile at a time.

That is the original, run on each tile apart. It stands for the original when `bigbird` joins the tiles.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt.assets import to_bytes
from graphopt.errors import OptionError
from graphopt.ir import Graph, Node, build, run
from graphopt.ir.blocks import Pattern
from graphopt.ir.build import elementwise
from graphopt.ir.sizes import is_static, symbol
from graphopt.passes import BigBird, Pass
from graphopt.passes.bigbird_tokens import entry
from graphopt.runtime.interpreted import InterpretedRunner
from graphopt.runtime.model import Model
from graphopt.runtime.signature import Signature
from graphopt.tracing.capture import Captured, capture
from graphopt.tracing.limits import counts_positions, lookups_of
from graphopt.tracing.original import Inputs, Original
from graphopt.training import Trainable

_LENGTH = symbol("length")
_TRACED = 24  # tokens, which any model takes


def positions_in(passes: Sequence[Pass], max_length: int | None) -> int | None:
    asked = [step.positions for step in passes if isinstance(step, BigBird) and step.positions]
    return min(asked[0], max_length or asked[0]) if asked else None


def capture_tiled(original: Original, samples: Sequence[Inputs], positions: int) -> tuple[Captured, int]:
    """And the length of a tile."""
    if isinstance(original.model, Trainable):
        raise OptionError("this model's positions were set when it was made trainable; extend them there")
    short = [{name: x[:, :_TRACED] if x.ndim > 1 else x for name, x in sample.items()} for sample in samples]
    captured = capture(original, short, None)
    graph, signature = captured.graph, captured.signature
    if _LENGTH not in graph.limits or (tile := graph.limits[_LENGTH]) >= positions:
        raise OptionError(
            f"the model has no table of fewer than {positions} positions to extend; leave positions unset"
        )
    if signature.conditions or any(node.op == "foreign" or "pattern" in node.attrs for node in graph.nodes):
        raise OptionError("positions cannot be extended, as the model has steps that hold only at its own lengths")

    def wrapped(ids: Node | None, rows: int) -> Node | None:
        """Some models keep the table's first rows for padding."""
        if not ids or not is_static([rows]) or rows < tile or not counts_positions(ids, _LENGTH):
            return ids
        again = elementwise("add", elementwise("remainder", elementwise("sub", ids, rows), tile), rows - tile)
        return elementwise("where", elementwise("lt", ids, rows), ids, again)

    def rule(node: Node) -> Node | None:
        if node.op == "slice" and _LENGTH in node.symbols and is_static([node.args[0].shape[dim := node.attrs["dim"]]]):
            ids = elementwise(
                "mul", elementwise("remainder", build.arange(node.attrs["size"]), tile), node.attrs["step"]
            )
            ids = elementwise("add", ids, build.cast(node.attrs["start"], torch.int64))
            return Node("index", (node.args[0], (*[None] * dim, ids)), node.shape, node.dtype)
        tiled = {ids: wrapped(ids, rows) for ids, rows in lookups_of(node)}
        return node.with_operands(lambda x: tiled.get(x) or x)

    limits = {**signature.limits, "length": [signature.limits["length"][0], positions]}
    graph = dataclasses.replace(graph.rewrite(rule), limits={**graph.limits, _LENGTH: positions})
    return Captured(graph, dataclasses.replace(signature, limits=limits)), tile


def within_tiles(graph: Graph, tile: int) -> Graph:
    """A query that is selected, as a classifier's first token is, reads the whole row."""
    entry(graph)

    def rule(node: Node) -> Node | None:
        if node.op != "attention" or node.args[4] is not node.args[5] or {"left", "right"} & set(node.attrs):
            return None
        pattern = Pattern(tile, (0,) * node.attrs["heads"], window=0, first=0, last=0, dense_up_to=tile)
        return node.but(attrs={**node.attrs, "pattern": (*pattern,)})

    return graph.rewrite(rule)


class TiledOriginal(Original):
    def __init__(self, original: Original, graph: Graph, signature: Signature) -> None:
        vars(self).update(vars(original))
        self._graph = graph
        self._tiled = Model({"signature.json": to_bytes(signature.to_json())}, InterpretedRunner(graph, {}))

    def __call__(self, inputs: Mapping[str, Tensor], **extra: Any) -> list[Tensor]:
        return run(self._graph, inputs)

    @property
    def scored(self) -> Any:
        return self._tiled
