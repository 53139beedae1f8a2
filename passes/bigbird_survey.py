"""What the samples show of a graph's attention, and how an amount of work is best shared among its heads.

Every head takes extra blocks for as long as one removes more harm than a price that all have in common.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphopt.ir import Graph, Node, evaluate
from graphopt.ir.blocks import EVERY, Pattern, sight, turns
from graphopt.ir.interpreter import bind
from graphopt.passes.attention import judged_lengths, row_lengths
from graphopt.passes.base import Context
from graphopt.passes.bigbird_extras import CHOICES, grid_of, is_causal, own_pattern, preference
from graphopt.passes.bigbird_heads import Curves, measure
from graphopt.passes.harm import shortened

Extras = dict[str, tuple[int, ...]]  # by layer, for each head

PUBLISHED = 3  # extra blocks
_COUNTS = (0, 1, 2, 3, 4, 6, 8, 11, 14, 18, 24, 32, 42, 56, 72, 96)  # that a head may have
_FIRST_SHARE = 0.1  # of the linears' work goes to extra blocks at first; fewer would save little more time
_MEASURED = 8192  # tokens
_DRAWN = 32  # blocks


@dataclass(frozen=True)
class Survey:
    graph: Graph
    context: Context
    layers: Mapping[str, Node]
    free: Sequence[str]  # the layers that may be sparse
    pattern: Pattern
    choice: str
    seed: int

    def harms(self, extras: Extras) -> dict[str, float]:
        curves = self._curves()
        return {name: float(curves[name].at(counts).harm) if name in curves else 0 for name, counts in extras.items()}

    def first_extras(self) -> Extras:
        """As much work as the published pattern or more, up to half that of dense attention. No head is dense."""
        operands = (x for node in self.graph.find("linear", "ffn") for x in node.operands)
        linears = sum(x.tensor.numel() for x in operands if x.op == "constant")
        one_more = sum(2 * self.pattern.block * self.layers[name].shape[-1] for name in self.free)
        wanted = min(self._work({}, round(_FIRST_SHARE * linears / max(one_more, 1))), self._work({}, EVERY) / 2)
        return self._shared_out(max(wanted, self._work({}, PUBLISHED)), may_be_dense=False)

    def more_extras(self, extras: Extras, rungs: int) -> Iterator[Extras]:
        """With work that grows by a steady factor, and stops one rung short of dense attention's."""
        spent, dense = self._work(extras, EVERY), self._work({}, EVERY)
        amounts = (spent * (dense / spent) ** (rung / rungs) for rung in range(1, rungs) if spent)
        return (self._shared_out(amount, may_be_dense=True) for amount in amounts)

    def describe(self, extras: Extras) -> list[dict[str, Any]]:
        """See `graphopt.views.bigbird`."""
        is_tiled = any("pattern" in node.attrs for node in self.layers.values())
        curves, described = {} if is_tiled else self._curves(with_harm=False), []
        for name, node in self.layers.items():
            dense = (EVERY,) * node.attrs["heads"]
            counts, mass, work = extras.get(name, dense), None, None
            if name in curves:
                mass, work = (float(x / y) for x, y in zip(curves[name].at(counts)[1:], curves[name].at(dense)[1:]))
            picture = self._picture(node, counts) if name in extras else None
            listed = [None if count == EVERY else count for count in counts]
            described.append({"name": name, "extras": listed, "mass": mass, "work": work, "picture": picture})
        return described

    def _preference(self, node: Node, choice: str) -> Node:
        return preference(node, self.pattern.block, choice, self.seed, self.graph)

    def _samples(self) -> Iterator[Mapping[str, Tensor]]:
        """The longest of those to fit to. Those that judge serve only if no other is long."""

        def longest(sample: Mapping[str, Tensor]) -> int:
            return max(row_lengths(self.graph, [sample]))

        context, crossover, tokens = self.context, self.pattern.dense_up_to, 0
        long = [x for x in context.samples if longest(x) > crossover] or context.judging or [context.example]
        for sample in sorted(long, key=longest, reverse=True):
            shorter = shortened(self.graph, sample, max(_MEASURED, 2 * crossover))
            yield (taken := shorter if longest(shorter) > crossover else sample)
            if (tokens := tokens + sum(row_lengths(self.graph, [taken]))) >= _MEASURED:
                return

    def _curves(self, with_harm: bool = True) -> dict[str, Curves]:
        """Of the layers that the samples give long rows. Harm needs gradients, which take most of the time."""
        known: dict[bool, Any] = self.context.once(("bigbird curves", self.graph, self.pattern, self.seed), dict)
        if True not in known and with_harm not in known:
            liked = {node: [self._preference(node, choice) for choice in CHOICES] for node in self.layers.values()}
            known[with_harm] = measure(self.graph, liked, self.pattern, [*self._samples()], with_harm)
        found = known[max(known)]
        return {name: found[node][CHOICES.index(self.choice)] for name, node in self.layers.items() if node in found}

    def _free_curves(self) -> dict[str, Curves]:
        return {name: curves for name, curves in self._curves().items() if name in self.free}

    def _work(self, extras: Extras, elsewhere: int) -> float:
        """The blocks visited."""
        curves = self._free_curves().items()
        return sum(float(x.at(extras.get(name, [elsewhere] * len(x.harm))).blocks) for name, x in curves)

    def _shared_out(self, work: float, may_be_dense: bool) -> Extras:
        if not (curves := self._free_curves()):
            return {}
        judged = -(-max(judged_lengths(self.graph, self.context)) // self.pattern.block)
        optional = min(judged, *(x.harm.shape[1] for x in curves.values())) - (3 + 2 * self.pattern.window)
        # With more extras than that, the samples would never show the head to be sparse.
        counts = torch.tensor([count for count in _COUNTS if count < max(optional, 1)] + [EVERY] * may_be_dense)
        harm, _, cost = map(torch.cat, zip(*(x.at_each(counts) for x in curves.values())))
        cheap, dear = -300.0, 100.0
        for _ in range(40):
            price = (cheap + dear) / 2
            spent = cost.gather(1, (harm + 2**price * cost).argmin(1, keepdim=True)).sum()
            cheap, dear = (price, dear) if spent > work else (cheap, price)
        chosen = iter(counts[(harm + 2**dear * cost).argmin(1)].tolist())
        return {name: tuple(itertools.islice(chosen, len(x.harm))) for name, x in curves.items()}

    def _picture(self, node: Node, extras: tuple[int, ...]) -> list[list[float]]:
        """Blocks chosen by content would tell of a sample, so each is drawn with its chance of being chosen."""
        block, counts, size = self.pattern.block, torch.tensor(extras)[:, None, None], grid_of(node)[1]
        length = min(max(judged_lengths(self.graph, self.context)), max(_DRAWN * block, 2 * self.pattern.dense_up_to))
        blocks, sizes = -(-length // block), bind(self.graph, self.context.example)[1]
        seen = sight(own_pattern(node, self.pattern), torch.tensor(length), blocks, is_causal(node))
        joined = seen.always + seen.optional * (counts / seen.optional.sum(-1, keepdim=True).clamp(min=1)).clamp(max=1)
        if self.choice == "random":
            (liked,) = evaluate([self._preference(node, "random")], {}, sizes | {size: length})
            joined = turns(seen, liked[..., :blocks, :blocks]) <= counts if liked.shape[-1] >= blocks else joined
        return joined.double().mean((0, 1)).round(decimals=2).tolist()
