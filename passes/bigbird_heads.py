"""What each head loses with each number of extra blocks, and how a given amount of work is best shared among heads.

A head's harm is the error of its result, weighed as in `harm`. Adding up each block's part of the result in the order
in which the head would take them gives that for every number at once.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphopt.ir import Graph, Node, evaluate
from graphopt.ir.blocks import EVERY, Pattern, in_blocks, sight, turns
from graphopt.ir.interpreter import bind
from graphopt.ir.ops import REAL, definition
from graphopt.passes.bigbird_extras import is_causal
from graphopt.passes.harm import output_gradients

COUNTS = (0, 1, 2, 3, 4, 6, 8, 11, 14, 18, 24, 32, 42, 56, 72, 96)  # of extra blocks, for a head to choose from
_QUERIES = 768  # of a row, that stand for all


class Curves(NamedTuple):
    """Each is [heads, counts of extra blocks], summed over tokens. The last count makes a head dense."""

    harm: Tensor
    mass: Tensor  # the attention that is kept
    blocks: Tensor  # that are visited


def measure(
    graph: Graph,
    preferences: Mapping[Node, Sequence[Node]],
    pattern: Pattern,
    samples: Sequence[Mapping[str, Tensor]],
    with_harm: bool,
) -> dict[Node, list[Curves]]:
    """For each attention, the curves under each of its preferences. Rows that stay dense are left out."""
    found: dict[tuple[Node, int], list[Curves]] = defaultdict(list)
    read, random = {x for node in preferences for x in node.operands}, torch.Generator().manual_seed(0)
    read |= {x for layout in graph.find("token_layout") for x in layout.operands}
    for sample in samples:
        values, sizes = bind(graph, sample)

        def record(node: Node, value: Tensor, values: dict[Node, Tensor] = values) -> None:
            if node in read:
                values[node] = value

        (gradients,) = output_gradients(graph, list(preferences), sample, record, random, int(with_harm))
        for node, gradient in zip(preferences, gradients):
            liked = evaluate(preferences[node], values, sizes)
            for row, parts in enumerate(_rows(node, values, gradient)):
                own = pattern._replace(last=0) if is_causal(node) else pattern
                if len(parts[0]) > pattern.dense_up_to:
                    for number, curves in enumerate(_curves(node, parts, [x[row % len(x)] for x in liked], own)):
                        found[node, number].append(curves)
    return {
        node: [_total(found[node, number]) for number in range(len(kinds))]
        for node, kinds in preferences.items()
        if found[node, 0]
    }


def _rows(node: Node, values: Mapping[Node, Tensor], gradient: Tensor) -> list[list[Tensor]]:
    """Each row's real queries, keys, values and gradients."""
    parts, layout = [*(values[x] for x in node.args[:3]), gradient], values.get(node.args[5])
    if layout is None:
        return [list(row) for row in zip(*parts)]
    grids = [definition("unpack")(x, layout, 0.0) for x in parts]
    return [[x[real] for x in row] for real, *row in zip(layout == REAL, *grids)]


def _curves(node: Node, parts: list[Tensor], preferences: list[Tensor], pattern: Pattern) -> list[Curves]:
    heads, length = node.attrs["heads"], len(parts[0])
    blocks, some = -(-length // pattern.block), torch.linspace(0, length - 1, min(length, _QUERIES)).long()
    query, gradient = (x[some].unflatten(1, (heads, -1)).unbind(1) for x in parts[::3])
    key, value = (x.unflatten(1, (node.attrs["key_heads"], -1)).unbind(1) for x in parts[1:3])
    hidden = (torch.arange(length) > some[:, None]) & is_causal(node)
    by_block = []
    for head in range(heads):
        own = head * len(key) // heads
        weights = (query[head] @ key[own].T * node.attrs["scale"]).masked_fill(hidden, -torch.inf).softmax(-1)
        effects = gradient[head] @ value[own].T
        by_block.append([in_blocks(x[..., None], pattern.block).sum((2, 3)) for x in (weights, weights * effects)])
    masses, effects = map(torch.stack, zip(*by_block))
    seen, found = sight(pattern, torch.tensor(length), blocks, is_causal(node)), []
    for preference in preferences:
        waits = turns(seen, preference[:, :blocks, :blocks])[0, :, some // pattern.block].clamp(max=blocks)
        mass, effect, visited = (
            x.new_zeros(*x.shape[:2], blocks + 1).scatter_add(2, waits, x).cumsum(2)[..., :-1]
            for x in (masses, effects, torch.ones_like(masses))
        )
        harm = (effect / mass.clamp(min=1e-30) - effect[..., -1:]).square().nan_to_num(1e30)
        found.append(Curves(*(x.sum(1).double() * (length / len(some)) for x in (harm, mass, visited))))
    return found


def _total(rows: list[Curves]) -> Curves:
    """A shorter row is dense from its own last count on."""
    counts = torch.arange(max(row.harm.shape[1] for row in rows))
    return Curves(
        *(torch.stack([x[:, counts.clamp(max=x.shape[1] - 1)] for x in parts]).sum(0) for parts in zip(*rows))
    )


def at(curve: Tensor, extras: Sequence[int]) -> Tensor:
    """Each head's value."""
    return curve[torch.arange(len(curve)), torch.tensor(extras).clamp(max=curve.shape[1] - 1)]


def share_out(curves: Sequence[Curves], blocks: float, most: int, may_be_dense: bool) -> list[tuple[int, ...]]:
    """Extras for each layer's heads, with about this many blocks visited in all. None but a dense head has over `most`.

    Every head takes more for as long as a block takes away more harm than one common price.
    """
    counts = torch.tensor([count for count in COUNTS if count <= most] + [EVERY] * may_be_dense)
    harm, cost = (
        torch.cat([x[:, counts.clamp(max=x.shape[1] - 1)] for x in parts])
        for parts in zip(*((x.harm, x.blocks) for x in curves))
    )
    cheap, dear = -300.0, 100.0
    for _ in range(40):
        price = (cheap + dear) / 2
        chosen = (harm + 2**price * cost).argmin(1, keepdim=True)
        cheap, dear = (price, dear) if cost.gather(1, chosen).sum() > blocks else (cheap, price)
    extras = iter(counts[(harm + 2**dear * cost).argmin(1)].tolist())
    return [tuple(itertools.islice(extras, len(x.harm))) for x in curves]
