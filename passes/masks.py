"""Masks become structure, so that no length x length tensor is made and masked keys are skipped.

    attention(q, k, v, padding + band + rest) -> attention(q, k, v, rest, left=..., right=...)

A mask is split into its terms by algebra. A term that reads no input is evaluated to see whether it is a band.
Padding is taken out by token packing, which alone can show that no padded query is read.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphopt.ir import Graph, Interner, Node, Shape, Size, ancestry, evaluate
from graphopt.ir.build import cast, elementwise, expand, number, reshape, to_rank
from graphopt.ir.interpreter import apply, bind, resized
from graphopt.ir.ops import ELEMENTWISE, MATMULS
from graphopt.ir.sizes import compute, product, symbols_in
from graphopt.passes.base import Context, Pass

BLOCKED = -9e3  # a score this far down has no weight in float32; older models add -1e4


@dataclass(frozen=True)
class Masks(Pass):
    def apply(self, graph: Graph, context: Context) -> Graph:
        read = MaskReader(graph, context)

        def rule(node: Node) -> Node | None:
            if node.op != "attention" or not node.args[3] or _reads_input(node.args[3]):
                return None
            return read(node).onto(node)

        return graph.rewrite(rule)


class Mask(NamedTuple):
    real: Node | None = None  # [batch, keys]
    band: Mapping[str, int] = {}
    bias: Node | None = None
    masks_queries: bool = False  # then a padded query averages over all positions, padded ones too

    def onto(self, attention: Node) -> Node:
        """The attention with this band and bias. Padding is for the caller."""
        args = (*attention.args[:3], self.bias, *attention.args[4:])
        return attention.but(args=args, attrs={**attention.attrs, **_tightest([self.band, attention.attrs])})


class _Term(NamedTuple):
    node: Node
    allows: bool | None = None  # for a condition, the truth value that lets a key through
    penalty: float = 0.0

    def additive(self) -> Node:
        if self.allows is None:
            return self.node
        values = cast(0.0, torch.float32), cast(self.penalty, torch.float32)
        return elementwise("where", cast(self.node, torch.bool), *(values if self.allows else values[::-1]))


def blocks(value: Any) -> bool:
    return (number(value) or 0) <= BLOCKED


def regroup(x: Node, before: Shape, after: Shape) -> Node:
    """`x` broadcasts to `before`; the result broadcasts to `after`, which groups the leading axes differently."""
    x = reshape(x, to_rank(x.shape, len(before)))
    if before == after or product(x.shape[:-2]) == 1:
        return x if before == after else reshape(x, to_rank(x.shape[-2:], len(after)))
    x = reshape(expand(x, before[:-2] + x.shape[-2:]), after[:-2] + x.shape[-2:])
    return x.args[0] if x.op == "expand" else x


def probe(graph: Graph, context: Context, nodes: list[Node]) -> tuple[dict[Node, Tensor], dict[Size, int]]:
    """The example's inputs with zeros, ones and the numbers that `nodes` compare with strewn in at random."""
    sizes = bind(graph, context.example)[1]
    sizes |= {size: min(limit, 64) for size, limit in graph.limits.items() if str(size) == "batch"}
    values, sizes = bind(graph, resized(graph, context.example, sizes))
    sources = ancestry(nodes)
    compared = [number(arg) for node in sources if node.op in ("eq", "ne") for arg in node.args]
    choices = torch.tensor([0, 1, *(value for value in compared if value is not None)])
    random = torch.Generator().manual_seed(0)
    for node in graph.inputs:
        strewn = choices[torch.randint(len(choices), values[node].shape, generator=random)].to(node.dtype)
        values[node] = strewn.where(torch.rand(strewn.shape, generator=random) < 0.8, values[node])
    return values, sizes


class MaskReader:
    """Finds the structure of each attention's mask. Masks that are made alike get the same nodes."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context, self._share = graph, context, Interner()
        self._masks: dict[Any, Mask] = {}

    def __call__(self, attention: Node) -> Mask:
        _, _, _, bias, query_layout, key_layout = attention.args
        (batch, queries), (_, keys) = (
            x.shape[:2] for x in (query_layout or attention, key_layout or attention.args[1])
        )
        if bias and (bias, batch, queries, keys) not in self._masks:
            self._masks[bias, batch, queries, keys] = self._read(bias, batch, queries, keys)
        return self._masks[bias, batch, queries, keys] if bias else Mask()

    def _read(self, bias: Node, batch: Size, queries: Size, keys: Size) -> Mask:
        reals, bands, rest, terms = [], [], [], list(_terms(bias))
        masks_queries = False
        for term in terms:
            remains = True
            if not _reads_input(term.node):
                band, remains = self._band(term.additive(), queries, keys)
                bands.append(band)
            elif to_rank(term.node.shape, 4) == (batch, 1, 1, keys):
                real, remains = self._padding(term)
                reals += [reshape(real, (batch, keys))] if real else []
            elif queries == keys and to_rank(term.node.shape, 4) == (batch, 1, keys, 1):
                remains = not any(self._is_twin(term, other) for other in terms)
                masks_queries |= not remains
            rest += [term.additive()] if remains else []

        def combined(op: str, parts: list[Node]) -> Node | None:
            return reduce(lambda x, y: elementwise(op, x, y), parts) if parts else None

        real = combined("logical_and", reals)
        return Mask(real and self._share(real), _tightest(bands), combined("add", rest), masks_queries)

    def _is_twin(self, query_term: _Term, key_term: _Term) -> bool:
        """Whether it masks just the queries that are padding as keys, which packing shows to be unread."""
        batch, _, length, _ = to_rank(query_term.node.shape, 4)
        if key_term.allows is None or key_term.allows != query_term.allows or not self._padding(key_term)[0]:
            return False
        return self._share(reshape(query_term.node, (batch, 1, 1, length))) is self._share(key_term.node)

    def _padding(self, term: _Term) -> tuple[Node | None, bool]:
        """The keys that a term lets through, and whether it also weighs them."""
        sources = ancestry([term.node])
        if any(node.op in MATMULS or node.op == "embedding" for node in sources):
            return None, True
        if term.allows is not None:
            truth = cast(term.node, torch.bool)
            return truth if term.allows else elementwise("logical_not", truth), False
        (values,) = evaluate([term.node], *probe(self._graph, self._context, [term.node]))
        is_switch = not values[values > BLOCKED].any() and not any(
            x.op == "input" and x.dtype.is_floating_point for x in sources
        )
        return elementwise("gt", term.node, BLOCKED), not is_switch

    def _band(self, term: Node, queries: Size, keys: Size) -> tuple[dict[str, int], bool]:
        """The band that a term keeps to, and whether it says more than that."""
        symbols = symbols_in([queries, keys, *(size for node in ancestry([term]) for size in node.symbols)])
        lengths = symbols_in([queries, keys])
        band, weighs = None, False
        for most in (2**31, 701, 70, 5):  # a window shows only at the longest; a pattern may change with length
            sizes = {size: min(self._graph.limits[size], most if size in lengths else 2) for size in symbols}
            if min(compute(queries, sizes), compute(keys, sizes)) < 1:  # too short for a convolution before it
                continue
            if (rows := _sample_rows(term, compute(queries, sizes), compute(keys, sizes), sizes)) is None:
                return {}, True
            values, offsets = rows
            allowed = values > BLOCKED
            if band is None and allowed.any():
                seen = offsets[allowed.reshape(-1, *offsets.shape).any(0)]
                reaches = {"left": (-seen.min(), -offsets.min()), "right": (seen.max(), offsets.max())}
                band = {side: int(reach) for side, (reach, whole) in reaches.items() if reach < whole}
            if band is None or (band and queries != keys) or min(band.values(), default=0) < 0:
                return {}, True
            inside = (-offsets <= band.get("left", 2**31)) & (offsets <= band.get("right", 2**31))
            if not (allowed == inside).all():
                return {}, True
            weighs = weighs or bool((allowed & (values != 0)).any())
        return band or {}, weighs


def _tightest(bands: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    reaches = {side: [band[side] for band in bands if side in band] for side in ("left", "right")}
    return {side: min(found) for side, found in reaches.items() if found}


def _reads_input(node: Node) -> bool:
    return any(source.op == "input" for source in ancestry([node]))


def _terms(node: Node, allows: bool | None = None, penalty: float = 0.0) -> Iterator[_Term]:
    """The terms of a sum or, if `allows` is given, the conditions that must all have that truth value."""
    x = node.operands[0] if node.operands else node
    is_sum = allows is None
    if node.op == "expand" or (node.op == "cast" and not is_sum and node.operands and x.dtype != torch.float32):
        yield from _terms(x, allows, penalty)
    elif node.op == "reshape" and x.rank >= 2 and x.shape[-2:] == node.shape[-2:]:
        yield from (term._replace(node=regroup(term.node, x.shape, node.shape)) for term in _terms(x, allows, penalty))
    elif (
        len(node.operands) == 2
        and node.op in {None: ["add"], True: ["logical_and", "mul"], False: ["logical_or"]}[allows]
    ):
        for part in node.operands:
            yield from _terms(part, allows, penalty)
    elif is_sum and node.op == "where" and (blocks(node.args[1]) or blocks(node.args[2])):
        kept, lost = node.args[1:] if blocks(node.args[2]) else node.args[:0:-1]
        yield from _terms(x, kept is node.args[1], number(lost) or 0.0)
        yield from _terms(kept)
    elif not is_sum and (node.op == "logical_not" or (node.op in ("eq", "ne") and number(node.args[1]) == 0)):
        yield from _terms(x, allows == (node.op == "ne"), penalty)
    elif not is_sum or number(node) != 0:
        yield _Term(node, allows, penalty)


def _sample_rows(term: Node, queries: int, keys: int, sizes: Mapping[Size, int]) -> tuple[Tensor, Tensor] | None:
    """Some query rows of a term (all, if it is small), with each key's offset from its query."""
    rows = torch.arange(queries)
    if queries * keys > 2**20:
        inner = torch.randint(queries, (24,), generator=torch.Generator().manual_seed(0))
        rows = torch.cat([rows[:4], rows[-4:], inner])

    def at_rows(node: Node) -> Tensor:
        if node.op == "expand" or node.op in ELEMENTWISE:
            values = {x: at_rows(x) for x in node.operands}
            return values[node.args[0]] if node.op == "expand" else apply(node, values, sizes)
        if node.op == "reshape" and node.rank >= 2 and node.args[0].shape[-2:] == node.shape[-2:]:
            value = at_rows(node.args[0])
            lead = [compute(size, sizes) for size in node.shape[:-2]]
            return value.expand(*(compute(size, sizes) for size in node.args[0].shape[:-2]), -1, -1).reshape(
                *lead, *value.shape[-2:]
            )
        if any(compute(product(x.shape), sizes) > 2**24 for x in ancestry([node]) if x.op not in ("constant", "slice")):
            raise MemoryError
        (value,) = evaluate([node], {}, sizes)
        return value[..., rows, :] if node.rank >= 2 and value.shape[-2] > 1 else value

    try:
        values = at_rows(term)
    except MemoryError:
        return None
    offsets = torch.arange(keys) - rows[:, None]
    return values.expand(torch.broadcast_shapes(values.shape, offsets.shape)), offsets
