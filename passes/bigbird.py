"""BigBird: attention over a few blocks of keys, so that a long row takes linear time and memory.

attention(q, k, v) -> attention(q, k, v, preference(q, k), pattern=(first, last, window, extras for each head))
"""

import dataclasses
import fnmatch
import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphopt.errors import OptionError
from graphopt.ir import Graph, Node, evaluate
from graphopt.ir.blocks import EVERY, Pattern, sight, turns
from graphopt.ir.interpreter import bind
from graphopt.ir.sizes import is_symbolic, product
from graphopt.passes import bigbird_heads as heads
from graphopt.passes import bigbird_tokens as tokens
from graphopt.passes.attention import row_lengths
from graphopt.passes.base import Context, Pass
from graphopt.passes.bigbird_extras import at_random, by_content, grid_of, is_causal
from graphopt.passes.distillation import Distil
from graphopt.passes.harm import shortened

Extras = tuple[tuple[str, tuple[int | None, ...]], ...]  # for each layer, its heads' extra blocks; None is dense

_PRESETS: dict[str, dict[str, Any]] = {
    "itc": {"extra": 3, "choice": "random"},
    "etc": {"extra": 0},
    "longformer": {"extra": 0},
}
_CHOICES = ("random", "content")
_PUBLISHED = 3  # extra blocks
_FIRST_SHARE = 0.1  # of the linears' work goes to extra blocks at first; fewer would save little more time
_RUNGS = 7
_MEASURED = 8192  # tokens; gradients for more would take much memory
_DRAWN = 32  # blocks


@dataclass(frozen=True)
class BigBird(Pass):
    """Layers are named as the report names them, and * is a wildcard."""

    preset: str | None = None  # "itc", "etc" or "longformer"
    extra: int | None = None  # blocks for every head; None: chosen for each
    choice: str | None = None  # of the extra blocks, "random" or "content"; None: whichever loses less
    block: int = 64  # tokens
    window: int = 3  # blocks
    dense_up_to: int | None = None  # tokens; None: twice the keys of the published pattern
    seed: int = 0
    keep_dense: tuple[str, ...] = ()
    layers: Extras | None = None  # in the place of `extra`, as a recipe records it
    positions: int | None = None  # extends an encoder to this length
    seconds: float = 60  # of distillation, for added tokens and positions
    steps: int | None = None  # in the place of the time limit

    name = "bigbird"
    needs = (
        "it has no full self-attention that is free of a bias and skips its padding. "
        "A layer that has a window or a pattern already takes linear time"
    )

    def __post_init__(self) -> None:
        settle = functools.partial(object.__setattr__, self)
        for option, allowed in (("preset", tuple(_PRESETS)), ("choice", _CHOICES)):
            if getattr(self, option) not in (None, *allowed):
                raise OptionError(f"bigbird's {option} is one of {', '.join(allowed)}, not {getattr(self, option)!r}")
        defaults = _PRESETS.get(self.preset or ("longformer" if self.positions else ""), {})
        for option in (option for option in defaults if getattr(self, option) is None):
            settle(option, defaults[option])
        for option, least in {"extra": 0, "block": 1, "window": 1, "dense_up_to": 0, "seed": 0, "positions": 2}.items():
            if (value := getattr(self, option)) is not None or option in ("block", "window", "seed"):
                settle(option, _whole(option, value, least))
        if self.window % 2 == 0 or self.block > 1024:
            raise OptionError("bigbird's window is an odd number of blocks, and a block has 1,024 tokens at most")
        if self.preset == "etc" and self.positions:
            raise OptionError("bigbird cannot add global tokens and extend positions at once; choose another preset")
        settle("keep_dense", (self.keep_dense,) if isinstance(self.keep_dense, str) else tuple(self.keep_dense))
        if self.layers is not None:
            try:
                pairs = dict(self.layers).items()
                settle("layers", tuple((name, tuple(x and _whole("layers", x, 0) for x in xs)) for name, xs in pairs))
            except (TypeError, ValueError) as error:
                raise OptionError("bigbird's layers map each layer's name to a list of its heads' extras") from error
        Distil(self.seconds, self.steps)

    def settled(self, graph: Graph, context: Context) -> "BigBird":
        if not (layers := self._layers(graph, context)):
            return self
        crossover = self.dense_up_to
        if crossover is None:
            windows = [node.attrs["pattern"][0] for node in layers.values() if "pattern" in node.attrs]
            crossover = min(windows, default=2 * self._keys(_PUBLISHED if self.extra is None else self.extra))
        step, longest = dataclasses.replace(self, dense_up_to=crossover), self._longest(graph, context)
        counts = [count or 0 for _, counts in self.layers or () for count in counts]
        if longest <= (reach := max(crossover, self._keys(max([self.extra or 0, *counts])))):
            raise OptionError(
                f"bigbird changes only rows of more than {reach} tokens, and the longest that would judge it has "
                f"{longest}, so its loss cannot be measured. Give longer samples, or a smaller block"
            )
        if self.extra == 0 or self.positions:
            return dataclasses.replace(step, choice=self.choice or "content")
        options = [dataclasses.replace(step, choice=choice) for choice in ([self.choice] if self.choice else _CHOICES)]
        if self.extra is None and self.layers is None:
            options = [
                option._with_work(option._first_work(graph, context), False, graph, context) for option in options
            ]
        if len(options) == 1:
            return options[0]
        return min(options, key=lambda option: sum(option._harms(graph, context).values()))

    def apply(self, graph: Graph, context: Context) -> Graph:
        if self.choice is None or self.dense_up_to is None:
            return self.settled(graph, context).apply(graph, context) if self._layers(graph, context) else graph
        if not self._extras(graph, context):
            return graph
        if self.preset != "etc" and not self.positions:
            return self._sparse(graph, context)
        fullest = dataclasses.replace(self, keep_dense=())  # is trained once, and serves every retreat
        table = context.once(("bigbird table", graph, fullest), lambda: fullest._trained(graph, context))
        return self._with_table(table, graph, context)

    def retreats(self, graph: Graph, context: Context) -> list[Pass]:
        """Chosen extras grow. A pattern that was asked for stays as it is, and ever more layers go without it."""
        if not (names := list(self._extras(graph, context))):
            return []
        unchanged = dataclasses.replace(self, keep_dense=("*",))
        if self.extra is None:
            spent, dense = (self._work(graph, context, extras) for extras in (None, EVERY))
            amounts = (spent * (dense / spent) ** (rung / _RUNGS) for rung in range(1, _RUNGS))
            return [*dict.fromkeys(self._with_work(amount, True, graph, context) for amount in amounts), unchanged]
        if not self.positions:
            names.sort(key=self._harms(graph, context).__getitem__, reverse=True)
        counts = sorted({math.ceil(len(names) * rung / (_RUNGS + 1)) for rung in range(1, _RUNGS + 1)} - {len(names)})
        return [*(dataclasses.replace(self, keep_dense=(*self.keep_dense, *names[:n])) for n in counts), unchanged]

    def view(self, graph: Graph, context: Context) -> dict[str, Any] | None:
        if not (layers := self._layers(graph, context)):
            return None
        extras, curves = self._extras(graph, context), {} if self.positions else self._curves(graph, context, False)
        lengths = row_lengths(graph, context.judging or [context.example])
        described = []
        for name, node in layers.items():
            counts = extras.get(name, (EVERY,) * node.attrs["heads"])
            mass, blocks = (
                float(heads.at(x, counts).sum() / x[:, -1].sum()) if x is not None else None
                for x in curves.get(name, (None,) * 3)[1:]
            )
            described.append(
                {
                    "name": name,
                    "extras": [None if count == EVERY else count for count in counts],
                    "mass": mass,
                    "work": blocks,
                    "picture": self._picture(node, counts, graph, context) if name in extras else None,
                }
            )
        return {
            **{option: getattr(self, option) for option in ("preset", "choice", "block", "window", "dense_up_to")},
            "positions": self.positions,
            "rows": [sum(length > (self.dense_up_to or 0) for length in lengths), len(lengths)],
            "layers": described,
        }

    def _keys(self, extra: int) -> int:
        return (2 + self.window + extra) * self.block

    def _longest(self, graph: Graph, context: Context) -> int:
        return max(row_lengths(graph, context.judging or [context.example]), default=0)

    def _pattern(self, node: Node | None, extras: tuple[int, ...]) -> Pattern:
        last = int(not (node and is_causal(node)))
        return Pattern(self.block, extras, self.window // 2, 1, last, self.dense_up_to or 0)

    def _layers(self, graph: Graph, context: Context) -> dict[str, Node]:
        """The attentions that the pass can change, each under a name of its own."""
        found, counts = {}, Counter[str]()
        for node in graph.find("attention"):
            counts[node.origin] += 1
            query, key, _, bias, query_layout, key_layout = node.args[:6]
            is_own = query_layout is key_layout and query.shape[:-1] == key.shape[:-1]
            is_full = node.attrs.get("left") is None and node.attrs.get("right") in (None, 0)
            if is_own and is_full and ("pattern" in node.attrs) == bool(self.positions):
                if bias:
                    context.note(f"{node.origin}: attention stays dense, as it has a bias or computes its padding")
                else:
                    found[node.origin + (f"#{counts[node.origin]}" if counts[node.origin] > 1 else "")] = node
        return found

    def _extras(self, graph: Graph, context: Context) -> dict[str, tuple[int, ...]]:
        """Of the layers that are sparse."""
        layers, stated = self._layers(graph, context), dict(self.layers or ())
        for pattern in (*self.keep_dense, *stated):
            if layers and pattern not in layers and not fnmatch.filter(layers, pattern):
                raise OptionError(f"bigbird has no layer {pattern!r}; its first are {', '.join(list(layers)[:3])}")
        found = {}
        for name, node in layers.items():
            counts = stated.get(name, (self.extra,) * node.attrs["heads"])
            if len(counts) != node.attrs["heads"]:
                raise OptionError(f"{name} has {node.attrs['heads']} heads, and bigbird's layers list {len(counts)}")
            if set(counts) != {None} and not any(name == x or fnmatch.fnmatch(name, x) for x in self.keep_dense):
                found[name] = tuple(EVERY if count is None else min(count, EVERY) for count in counts)
        return found

    def _preference(self, node: Node, choice: str | None, graph: Graph) -> Node:
        if choice == "content":
            return by_content(node, self.block)
        return at_random(node, self.block, self.seed * 4096 + graph.find("attention").index(node))

    def _sparse(self, graph: Graph, context: Context) -> Graph:
        layers, changes = self._layers(graph, context), {}
        for name, extras in self._extras(graph, context).items():
            node, pattern = layers[name], self._pattern(layers[name], extras)
            pattern = pattern._replace(first=2) if self.preset == "etc" else pattern
            preference = [self._preference(node, self.choice, graph)] if any(extras) else []
            changes[node] = node.but(args=(*node.args[:6], *preference), attrs={**node.attrs, "pattern": (*pattern,)})
        return graph.replace(changes)

    def _with_table(self, table: Node, graph: Graph, context: Context) -> Graph:
        if self.positions:
            return self._sparse(tokens.with_corrections(graph, table), context)
        return self._sparse(tokens.with_global_tokens(graph, table, self.dense_up_to or 0), context)

    def _trained(self, graph: Graph, context: Context) -> Node:
        if self.positions:
            table = tokens.corrections(graph, graph.find("attention")[0].attrs["pattern"][0])
        else:
            table = tokens.global_tokens(graph, self.block, context)
        student, how = (
            functools.partial(self._with_table, graph=graph, context=context),
            Distil(self.seconds, self.steps),
        )
        return tokens.trained(table, student, graph, self.dense_up_to or 0, how, context)

    def _samples(self, graph: Graph, context: Context) -> list[Mapping[str, Tensor]]:
        """The longest of those to fit to, cut to a length whose gradients fit in memory."""

        def longest(sample: Mapping[str, Tensor]) -> int:
            return max(row_lengths(graph, [sample]), default=0)

        crossover, taken, count = self.dense_up_to or 0, [], 0
        long = [x for x in context.samples if longest(x) > crossover] or context.judging or [context.example]
        for sample in sorted(long, key=longest, reverse=True):
            shorter = shortened(graph, sample, max(_MEASURED, 2 * crossover))
            taken.append(shorter if longest(shorter) > crossover else sample)
            if (count := count + sum(row_lengths(graph, taken[-1:]))) >= _MEASURED:
                break
        return taken

    def _curves(self, graph: Graph, context: Context, with_harm: bool = True) -> dict[str, heads.Curves]:
        layers, pattern = self._layers(graph, context), self._pattern(None, ())

        def measure() -> dict[Node, list[heads.Curves]]:
            liked = {node: [self._preference(node, choice, graph) for choice in _CHOICES] for node in layers.values()}
            return heads.measure(graph, liked, pattern, self._samples(graph, context), with_harm)

        known: dict[bool, Any] = context.once(("bigbird curves", graph, pattern, self.seed), dict)
        if True not in known and with_harm not in known:  # gradients take most of the time
            known[with_harm] = measure()
        found = known[max(known)]
        return {name: found[node][self.choice == "content"] for name, node in layers.items() if node in found}

    def _harms(self, graph: Graph, context: Context) -> dict[str, float]:
        curves, extras = self._curves(graph, context), self._extras(graph, context)
        return {
            name: float(heads.at(curves[name].harm, x).sum()) if name in curves else 0 for name, x in extras.items()
        }

    def _free(self, graph: Graph, context: Context) -> dict[str, heads.Curves]:
        """Of the layers that have long rows and are not to be kept dense."""
        free = dataclasses.replace(self, layers=None, extra=0)._extras(graph, context)
        return {name: curves for name, curves in self._curves(graph, context).items() if name in free}

    def _work(self, graph: Graph, context: Context, extra: int | None) -> float:
        """The blocks visited with so many extras in every head or, given None, with the pass's own."""
        own = self._extras(graph, context) if extra is None else {}
        return sum(
            float(heads.at(x.blocks, own.get(name, [EVERY if extra is None else extra] * len(x.blocks))).sum())
            for name, x in self._free(graph, context).items()
        )

    def _first_work(self, graph: Graph, context: Context) -> float:
        """At least what the published pattern takes and, beyond that, at most half of what dense attention does."""
        weights = (x for node in graph.find("linear", "ffn") for x in node.operands if x.op == "constant")
        linears = sum(product(x.shape) for x in weights if not any(map(is_symbolic, x.shape)))
        layers = self._layers(graph, context)
        block = sum(2 * self.block * layers[name].shape[-1] for name in self._free(graph, context))
        wanted = self._work(graph, context, round(_FIRST_SHARE * linears / max(block, 1)))
        return max(self._work(graph, context, _PUBLISHED), min(wanted, self._work(graph, context, EVERY) / 2))

    def _with_work(self, blocks: float, may_be_dense: bool, graph: Graph, context: Context) -> "BigBird":
        if not (curves := self._free(graph, context)):
            return dataclasses.replace(self, layers=())
        longest = min(self._longest(graph, context), *(x.harm.shape[1] * self.block for x in curves.values()))
        most = (longest - self._keys(0) - 1) // self.block  # with more, the samples would never see the head sparse
        extras = heads.share_out(list(curves.values()), blocks, max(most, 0), may_be_dense)
        layers = tuple((name, tuple(None if x == EVERY else x for x in xs)) for name, xs in zip(curves, extras))
        return dataclasses.replace(self, layers=layers)

    def _picture(self, node: Node, extras: tuple[int, ...], graph: Graph, context: Context) -> list[list[float]]:
        """For each block of queries and of keys, the share of heads that join them.

        Blocks that are chosen by content would tell of a sample, so each is drawn with its chance of being chosen.
        """
        longest = min(self._longest(graph, context), max(_DRAWN * self.block, 2 * (self.dense_up_to or 0)))
        blocks, counts = -(-longest // self.block), torch.tensor(extras)[:, None, None]
        seen = sight(self._pattern(node, extras), torch.tensor(longest), blocks, is_causal(node))
        joined = seen.always + seen.optional * (counts / seen.optional.sum(-1, keepdim=True).clamp(min=1)).clamp(max=1)
        if self.choice == "random":
            sizes = bind(graph, context.example)[1]
            sizes |= {grid_of(node)[1]: longest} if grid_of(node)[1] in sizes else {}
            (liked,) = evaluate([self._preference(node, "random", graph)], {}, sizes)
            joined = turns(seen, liked[..., :blocks, :blocks]) <= counts if liked.shape[-1] >= blocks else joined
        return joined.double().mean((0, 1)).round(decimals=2).tolist()


def _whole(option: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < 2**31 or value % 1:
        raise OptionError(f"bigbird's {option} takes whole numbers from {least}, not {value!r}")
    return int(value)
