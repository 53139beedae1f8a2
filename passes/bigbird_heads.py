"""What each head loses with each number of extra blocks.

A head's harm is the error of its result, weighed as in `harm`. Adding up each block's part of the result in the order
in which the head would take them gives that for every number at once.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphopt.ir import Graph, Node, evaluate
from graphopt.ir.blocks import Pattern, in_blocks, sight, turns
from graphopt.ir.interpreter import bind
from graphopt.ir.ops import REAL, definition
from graphopt.passes.bigbird_extras import is_causal, own_pattern
from graphopt.passes.harm import output_gradients

_QUERIES = 768  # of a row, that stand for all


class Curves(NamedTuple):
    """Each is [heads, counts of extra blocks], summed over tokens. The last count makes a head dense."""

    harm: Tensor
    mass: Tensor  # the attention that is kept
    blocks: Tensor  # that are visited

    def at(self, extras: Sequence[int]) -> Curves:
        """For each head at its own count, summed over heads."""
        counts = torch.tensor(extras).clamp(max=self.harm.shape[1] - 1)[:, None]
        return Curves(*(x.gather(1, counts).sum() for x in self))

    def at_each(self, counts: Tensor) -> Curves:
        return Curves(*(x[:, counts.clamp(max=x.shape[1] - 1)] for x in self))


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

        with torch.autograd.graph.saved_tensors_hooks(_halved, _restored):
            (gradients,) = output_gradients(graph, list(preferences), sample, record, random, int(with_harm))
        for node, gradient in zip(preferences, gradients):
            liked, own = evaluate(preferences[node], values, sizes), own_pattern(node, pattern)
            for row, parts in enumerate(_rows(node, values, gradient)):
                if len(parts[0]) > pattern.dense_up_to:
                    for number, curves in enumerate(_curves(node, parts, [x[row % len(x)] for x in liked], own)):
                        found[node, number].append(curves)
    return {
        node: [_total(found[node, number]) for number in range(len(kinds))]
        for node, kinds in preferences.items()
        if found[node, 0]
    }


def _halved(x: Tensor) -> tuple[Tensor, torch.dtype]:
    """What the backward pass needs of a long row takes gigabytes, and an estimate can do with bfloat16."""
    is_large = x.requires_grad and x.dtype == torch.float32 and x.numel() > 2**20
    return x.detach().bfloat16() if is_large else x.detach(), x.dtype


def _restored(saved: tuple[Tensor, torch.dtype]) -> Tensor:
    return saved[0].to(saved[1])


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
    return Curves(*(torch.stack(parts).sum(0) for parts in zip(*(row.at_each(counts) for row in rows))))
