"""Graphs that take past keys and values and give the present ones, with the names and shapes that Optimum uses.

A past is [batch, key heads, length, size], so attention is spelt out on those axes and no past is transposed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from graphopt.ir import Graph, Node, Size, ancestry, build
from graphopt.ir.build import elementwise, placeholder, reshape, swap
from graphopt.ir.sizes import is_symbolic, product, symbol
from graphopt.passes.decoding.positions import Refusal, with_sizes
from graphopt.passes.decoding.stream import Stream

_BATCH, _NEW, _PAST = map(symbol, ("batch_size", "sequence_length", "past_sequence_length"))
_SOURCE = symbol("encoder_sequence_length")
_BLOCKED = -1e30


class Named(NamedTuple):
    graph: Graph
    outputs: list[str]


def graphs_with_past(stream: Stream) -> dict[str, Named]:
    """By the name of each one's file."""
    if not stream.cross:
        return {"model": _Decoder(stream, _PAST).named()}
    hidden = _encoder_result(stream)
    result = build.unpack(hidden, stream.source_layout, 0.0)
    inputs = tuple(x for x in stream.graph.inputs if x.attrs["name"] not in stream.roles.by_token)
    return {
        "encoder_model": Named(Graph(inputs, (result,), stream.graph.limits), ["last_hidden_state"]),
        "decoder_model": _Decoder(stream, 0, hidden).named(),
        "decoder_with_past_model": _Decoder(stream, _PAST).named(),
    }


def _projections(stream: Stream, hidden: Node) -> list[Node]:
    """What lies between an encoder's result and the keys and values that are made of it."""
    return ancestry((x for node in stream.cross for x in node.args[1:3]), lambda x: () if x is hidden else x.operands)


def _encoder_result(stream: Stream) -> Node:
    for node in reversed(ancestry(stream.cross[0].args[1:2])):
        is_norm = node.op == "norm" and node.rank == 2 and node.shape[0] == stream.source_layout.attrs["count"]
        if is_norm and not any(x.op in ("input", "token_layout") for x in _projections(stream, node)):
            return node
    raise Refusal("its encoder does not end in one norm")


class _Decoder:
    def __init__(self, stream: Stream, past: Size, hidden: Node | None = None) -> None:
        """With an encoder's `hidden` states, the graph takes those, and makes their keys and values."""
        self.stream, self.past, self.width, self.inputs = stream, past, past + _NEW, list[Node]()
        self.presents: dict[str, Node] = {}
        self.given = {
            name: self._input("input_ids" if name == stream.roles.ids else name, (_BATCH, _NEW), torch.int64)
            for name in stream.roles.carried
        }
        self.columns = elementwise("add", build.arange(_NEW), past) if past else build.arange(_NEW)
        self.positions, self.real, self.source_real = build.expand(self.columns, (_BATCH, _NEW)), None, None
        if stream.cross:
            self.source_length = _SOURCE if is_symbolic(length := stream.source_layout.shape[1]) else length
            if not build.number(stream.source_layout.args[0]):
                self.source_real = self._mask("encoder_attention_mask", self.source_length)
        else:
            self.real = self._mask("attention_mask", self.width)
            self.positions = self._input("position_ids", (_BATCH, _NEW), torch.int64)
        self.projected = self._projected(hidden) if hidden else {}

    def _input(self, name: str, shape: tuple[Size, ...], dtype: torch.dtype = torch.float32) -> Node:
        self.inputs.append(placeholder(name, shape, dtype))
        return self.inputs[-1]

    def _mask(self, name: str, length: Size) -> Node:
        return elementwise("ne", self._input(name, (_BATCH, length), torch.int64), 0)

    def _projected(self, hidden: Node) -> dict[Node, Node]:
        states = self._input("encoder_hidden_states", (_BATCH, self.source_length, hidden.shape[1]))
        new, count = {hidden: reshape(states, (product(states.shape[:2]), hidden.shape[1]))}, hidden.shape[0]
        old = self.stream.source_layout.shape
        sizes = {count: new[hidden].shape[0]} if count.is_Symbol else dict(zip(filter(is_symbolic, old), states.shape))
        for node in (node for node in _projections(self.stream, hidden) if node is not hidden):
            new[node] = with_sizes(node, sizes).with_operands(new.__getitem__)
        return new

    def named(self) -> Named:
        rows = (_BATCH * _NEW,)
        given = {name: reshape(x, rows) for name, x in self.given.items()}
        scores = self.stream.rebuilt(reshape(self.positions, rows), given, self._attend, self.width)
        outputs = {"logits": reshape(scores, (_BATCH, _NEW, scores.shape[1])), **self.presents}
        return Named(Graph(tuple(self.inputs), tuple(outputs.values())), list(outputs))

    def _keys_and_values(self, node: Node, new: tuple[Node | None, Node | None]) -> Iterator[Node]:
        layers, heads = self.stream.own if new[0] else self.stream.cross, node.attrs["key_heads"]
        side = "" if not self.stream.cross else "decoder." if new[0] else "encoder."
        for kind, old, rows in zip(("key", "value"), node.args[1:3], new):
            name, size = f"{layers.index(node)}.{side}{kind}", old.shape[1] // heads
            past, length = (self.past, _NEW) if rows else (self.past and self.source_length, self.source_length)
            parts = [self._input(f"past_key_values.{name}", (_BATCH, heads, past, size))] if past else []
            if rows := rows or self.projected.get(old):
                parts.append(swap(reshape(rows, (_BATCH, length, heads, size)), 1, 2))
            yield (whole := build.cat(parts, 2))
            if rows:
                self.presents[f"present.{name}"] = whole

    def _attend(self, node: Node, query: Node, key: Node | None, value: Node | None, bias: Node | None) -> Node:
        heads, key_heads, (keys, values) = (
            node.attrs["heads"],
            node.attrs["key_heads"],
            self._keys_and_values(node, (key, value)),
        )
        folded, count = (
            (_BATCH, key_heads, heads // key_heads * _NEW),
            keys.shape[2],
        )  # a group's heads share one product
        query = reshape(elementwise("mul", query, node.attrs["scale"]), (_BATCH, _NEW, heads, keys.shape[3]))
        query = reshape(swap(query, 1, 2), (*folded, keys.shape[3]))
        scores = reshape(build.matmul(query, swap(keys, 2, 3)), (_BATCH, heads, _NEW, count))
        if bias:
            scores = elementwise("add", scores, self._by_column(bias))
        if seen := self._seen(node) if key else self.source_real and reshape(self.source_real, (_BATCH, 1, 1, count)):
            scores = elementwise(
                "add", scores, elementwise("where", seen, *(build.cast(x, torch.float32) for x in (0.0, _BLOCKED)))
            )
        result = build.matmul(reshape(build.along_last("softmax", scores, -1), (*folded, count)), values)
        return reshape(
            swap(reshape(result, (_BATCH, heads, _NEW, values.shape[3])), 1, 2), (_BATCH * _NEW, node.shape[1])
        )

    def _seen(self, node: Node) -> Node:
        offset = elementwise("sub", build.arange(self.width), reshape(self.columns, (_NEW, 1)))
        seen = elementwise("le", offset, 0)
        if (left := node.attrs.get("left")) is not None:
            seen = elementwise("logical_and", seen, elementwise("ge", offset, -left))
        return elementwise("logical_and", seen, reshape(self.real, (_BATCH, 1, 1, self.width))) if self.real else seen

    def _by_column(self, bias: Node) -> Node:
        """From [1, heads, tokens, positions] to [batch, heads, new, columns], some of which may be padding."""
        heads = bias.shape[1]
        bias = build.expand(bias, (1, heads, _BATCH * _NEW, self.width))
        bias = swap(reshape(bias, (heads, _BATCH, _NEW, self.width)), 0, 1)
        if not self.real:
            return bias
        counts = build.along_last("cumsum", build.cast(self.real, torch.int64), 1)
        places = reshape(elementwise("maximum", elementwise("sub", counts, 1), 0), (_BATCH, 1, 1, self.width))
        return Node("gather", (bias, 3, build.expand(places, bias.shape)), bias.shape, bias.dtype)
