"""Traces a model, and finds out which calls the graph answers as the model does."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphopt.errors import CaptureError
from graphopt.ir import Graph, Node, Size, ancestry, run, verify
from graphopt.ir.interpreter import bind, resize, resized
from graphopt.ir.ops import VIEWS
from graphopt.ir.sizes import is_symbolic, symbols_in
from graphopt.ir.text import dtype_name
from graphopt.runtime.signature import Input, Signature
from graphopt.tracing.bigbird import with_patterns
from graphopt.tracing.export import export
from graphopt.tracing.importer import to_graph
from graphopt.tracing.limits import find_conditions, find_ranges
from graphopt.tracing.original import TRAINING_ONLY, Inputs, Original
from graphopt.tracing.vetting import without_faulty_onnx

TOKENIZER_EXTRAS = ("attention_mask", "token_type_ids", "special_tokens_mask", "offset_mapping", "length")
_SLACK = 1e-3


@dataclass(frozen=True)
class Captured:
    graph: Graph
    signature: Signature


def capture(original: Original, samples: Sequence[Inputs], max_length: int | None) -> Captured:
    exported = export(original, samples)
    graph = with_patterns(to_graph(exported), original.model)
    ranges = find_ranges(graph, exported, max_length)
    graph = dataclasses.replace(graph, limits={size: most for size, (_, most) in ranges.items()})
    sizes = bind(graph, exported.example)[1]
    verify(graph, sizes)
    slack = _SLACK

    def matches(changes: Mapping[Size, int]) -> bool:
        inputs = resized(graph, exported.example, sizes | dict(changes))
        try:
            return agree(run(graph, inputs), original(inputs), slack)
        except Exception:  # the model or the graph cannot take these sizes
            return False

    small = {size: min(sizes[size], max(least, 9)) for size, (least, _) in ranges.items()}
    small = small if matches(small) else {}
    if not small and not matches({}):
        slack *= 10  # some models magnify rounding
    if not small and not matches({}):
        raise CaptureError("the captured graph does not give the model's results; is its forward pass random?")
    for size, (least, most) in ranges.items():
        if least == 1 and not matches(small | {size: 1}):
            ranges[size] = 2, most
    conditions = find_conditions(exported, ranges, lambda size, value: matches(small | {size: value}))
    example = resized(graph, exported.example, sizes | small)
    longer = {
        size: min(2 * value + 1, value + 99, ranges[size][1])
        for size, value in (sizes | small).items()
        if size in ranges
    }
    if graph.find("foreign"):
        tried = [small, *([longer] if matches(longer) else [])]
        graph = without_faulty_onnx(graph, [resized(graph, exported.example, sizes | x) for x in tried], agree)
    read = set(ancestry(graph.outputs))
    unread = [node for node in graph.inputs if node not in read and _sized_by_others(node, read & set(graph.inputs))]
    graph = dataclasses.replace(graph, inputs=tuple(node for node in graph.inputs if node not in unread))
    signature = Signature(
        parameters=original.parameters,
        inputs=[_describe(node, graph, original, example) for node in graph.inputs],
        limits={str(size): list(bounds) for size, bounds in ranges.items()},
        structure=exported.structure,
        conditions=conditions,
        fixed=_fixed(original, exported.structure),
        ignored=[*(node.attrs["name"] for node in unread), *TRAINING_ONLY, *_ignored(original, example)],
    )
    return Captured(graph, signature)


def agree(found: Sequence[Tensor], wanted: Sequence[Tensor], slack: float = _SLACK) -> bool:
    def close(x: Tensor, y: Tensor) -> bool:
        scale = float(y.float().nan_to_num(0, 0, 0).abs().median()) if y.numel() else 0.0
        return x.shape == y.shape and torch.allclose(x.float(), y.float(), slack, slack * scale + 1e-5, equal_nan=True)

    return len(found) == len(wanted) and all(map(close, found, wanted))


def _sized_by_others(node: Node, others: Iterable[Node]) -> bool:
    return set(symbols_in(node.shape)) <= {size for other in others for size in other.shape}


def _describe(node: Node, graph: Graph, original: Original, example: Inputs) -> Input:
    def source(ids: Node) -> Node:
        return source(ids.args[0]) if ids.op in VIEWS - {"slice"} or ids.op == "cast" else ids

    tables = [lookup.args[0].shape[0] for lookup in graph.find("embedding") if source(lookup.args[1]) is node]
    shape = [str(size) if is_symbolic(size) else size for size in node.shape]
    below = min(tables) if tables and not symbols_in(tables) else None
    is_optional = node is not graph.inputs[0] and _sized_by_others(node, graph.inputs[:1])
    default = _default(node.attrs["name"], original, example) if is_optional else None
    return Input(node.attrs["name"], dtype_name(node.dtype), shape, below, default)


def _default(name: str, original: Original, example: Inputs) -> int | None:
    """The value that stands in for an input that is left out: ones for most masks, zeros for token types."""
    if original.defaults.get(name, 0) is not None or example[name].is_floating_point():
        return None
    first, ids = next(iter(example.items()))
    if not ids.is_floating_point():  # a model may make its own mask from padding ids, so the probe holds likely ones
        padding = getattr(getattr(original.model, "config", None), "pad_token_id", None) or 0
        ids = ids.flatten().clone()
        ids[1::2] = resize(torch.tensor([padding, 0, 1, 2, 3]), 0, len(ids[1::2]))
    others = {**example, first: ids.reshape(example[first].shape)}
    del others[name]
    try:
        without = original(others)
        fills = {fill: original({**others, name: torch.full_like(example[name], fill)}) for fill in (1, 0)}
    except Exception:  # the model needs it
        return None
    return next((fill for fill, results in fills.items() if agree(results, without)), None)


def _fixed(original: Original, structure: Any) -> dict[str, Any]:
    defaults = {name: value for name, value in original.defaults.items() if isinstance(value, bool | int | float | str)}
    if "return_dict" in original.defaults or hasattr(original.model, "config"):
        defaults |= {"output_attentions": False, "output_hidden_states": False, "use_cache": False}
        defaults["return_dict"] = isinstance(structure, dict) and structure["kind"] == "mapping"
    return defaults | original.fixed


def _ignored(original: Original, example: Inputs) -> list[str]:
    """What a tokenizer may add and the model never reads: it gives its usual answer when handed nonsense there."""
    usual = original(example)

    def is_ignored(name: str) -> bool:
        try:
            return agree(original(example, **{name: object()}), usual)
        except Exception:
            return False

    return [name for name in TOKENIZER_EXTRAS if name not in example and is_ignored(name)]
