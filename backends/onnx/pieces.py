"""Attention on packed tokens, for ONNX Runtime's CPU provider: a loop over pieces of rows.

A piece is a run of one row's queries, and reads only the keys that they can see. So padding and what lies outside a
window cost nothing, memory is linear in the length, and a row's arithmetic is the same in any batch.
"""

import functools

import onnx_ir as ir
import sympy
import torch

from graphopt.backends.onnx.attention import Columns, GridAttention, in_band, streams
from graphopt.backends.onnx.builder import Builder, Value, typed
from graphopt.backends.onnx.scope import Scope
from graphopt.backends.onnx.tokens import Tokens
from graphopt.ir import Node
from graphopt.ir.sizes import floordiv

_QUERIES, _QUERIES_IN_A_BAND = 512, 128
_SHORT = 48


def cpu_attention(s: Scope, node: Node, b: Builder) -> Value:
    """Short rows are quicker on the grid, padding and all, and so is a bias, which is laid out by position."""
    queries, keys = streams(s, node, b)
    if node.args[3]:
        return GridAttention(s, node, b).emit()
    if not GridAttention(s, node, b).is_flush:
        return _in_pieces(s, node, b)
    longest = b.size(sympy.Max(queries.length, keys.length))

    def padded(branch: Builder) -> Value:
        on_grid, in_pieces = (lambda b: GridAttention(s, node, b).emit()), functools.partial(_in_pieces, s, node)
        return branch.choose(b.LessOrEqual(longest, _SHORT), on_grid, in_pieces)

    is_full = b.And(b.LessOrEqual(longest, _QUERIES), keys.is_full)
    if not GridAttention(s, node, b).is_selection:
        is_full = b.And(is_full, queries.is_full)
    return b.choose(is_full, lambda b: GridAttention(s, node, b, is_full=True).emit(), padded)


def _in_pieces(s: Scope, node: Node, b: Builder) -> Value:
    (queries, keys), width = streams(s, node, b), node.shape[-1]
    is_banded = any(node.attrs.get(side) is not None for side in ("left", "right"))
    bounds = _pieces(b, queries, keys, _QUERIES_IN_A_BAND if is_banded else _QUERIES)
    parts = [Columns.of(s, x, torch.float32) for x in node.args[:3]]
    parts = [part._replace(matrix=b.Unsqueeze(part.matrix, [0])) for part in parts]
    positions = (queries.positions, keys.positions) if is_banded else None

    body = Builder(b)
    number, going = (typed(ir.Value(name=b.name()), dtype, []) for dtype in (torch.int64, torch.bool))
    done = _sequence(ir.Value(name=b.name()))
    piece = _piece(body, node, parts, [body.Gather(column, number) for column in bounds], positions)
    results = [typed(body.Identity(going), torch.bool, []), _sequence(body.SequenceInsert(done, piece))]
    graph = ir.Graph([number, going, done], results, nodes=body.nodes, name=f"attention{b.name()}")

    nothing = b.SequenceConstruct(torch.zeros(1, 0, width))  # a batch may be all padding
    count = b.Squeeze(b.Shape(bounds[0], end=1), [0])
    y = b.ConcatFromSequence(b.Loop(count, b.number(True, torch.bool), nothing, body=graph), axis=1)
    return b.reshape(y, node.shape)


def _sequence(value: Value) -> Value:
    value.type = ir.SequenceType(ir.TensorType(ir.DataType.FLOAT))
    return value


def _pieces(b: Builder, queries: Tokens, keys: Tokens, height: int) -> list[Value]:
    """Each piece's first and end query and its row's first and end key, as [pieces, 1]."""
    skipped = b.Mul(b.range(floordiv(queries.length + height - 1, height)), height)
    found = b.NonZero(b.Less(skipped, queries.counts))
    rows, skipped = b.Gather(found, 0), b.Unsqueeze(b.Gather(skipped, b.Gather(found, 1)), [1])
    first, first_key = b.Gather(queries.firsts, rows), b.Gather(keys.firsts, rows)
    end = b.Add(first, b.Min(b.Add(skipped, height), b.Gather(queries.counts, rows)))
    return [b.Add(first, skipped), end, first_key, b.Add(first_key, b.Gather(keys.real_counts, rows))]


def _piece(
    b: Builder, node: Node, parts: list[Columns], bounds: list[Value], positions: tuple[Value, Value] | None
) -> Value:
    first, end, first_key, end_key = bounds
    mask = []
    if positions:
        mine, theirs = b.Slice(positions[0], first, end), b.Slice(positions[1], first_key, end_key)

        def keys_before(position: Value) -> Value:
            return b.Add(bounds[2], b.ReduceSum(b.cast(b.Less(theirs, position), torch.int64)))

        if (left := node.attrs.get("left")) is not None:
            first_key = keys_before(b.Sub(b.ReduceMin(mine), left))
        if (right := node.attrs.get("right")) is not None:
            end_key = keys_before(b.Add(b.ReduceMax(mine), right + 1))
        mask = [in_band(b, node, b.Unsqueeze(mine, [1]), b.Slice(positions[1], first_key, end_key))]
    runs = (first, end), (first_key, end_key), (first_key, end_key)
    heads, key_heads, scale = (node.attrs[name] for name in ("heads", "key_heads", "scale"))

    def attend(b: Builder) -> Value:
        sliced = (b.Slice(x.matrix, [low, x.start], [high, x.end], [1, 2]) for x, (low, high) in zip(parts, runs))
        # With a width unknown, ONNX Runtime takes it for zero, and then warns at every call.
        sliced = (typed(value, torch.float32, [1, None, x.end - x.start]) for value, x in zip(sliced, parts))
        return b.Attention(*sliced, *mask, q_num_heads=heads, kv_num_heads=key_heads, scale=scale)

    def zeros(b: Builder) -> Value:  # the operator refuses to have no keys
        return b.Expand(b.number(0), [1, b.Sub(end, first), node.shape[-1]])

    return b.choose(b.Less(first_key, end_key), attend, zeros)
