"""BigBird: attention over a few blocks of keys, so that a long row takes linear time and memory.

attention(q, k, v) -> attention(q, k, v, preference(q, k), pattern=(first, last, window, extras for each head))
"""

import dataclasses
import fnmatch
import functools
import math
from dataclasses import dataclass
from typing import Any

from graphopt.errors import OptionError
from graphopt.ir import Graph, Node
from graphopt.ir.blocks import EVERY, Pattern
from graphopt.passes import bigbird_tokens as tokens
from graphopt.passes.attention import judged_lengths
from graphopt.passes.base import Context, Genes, Pass
from graphopt.passes.bigbird_extras import CHOICES, full_attentions, made_sparse
from graphopt.passes.bigbird_survey import PUBLISHED, Extras, Survey
from graphopt.passes.distillation import Distil

_PRESETS: dict[str, dict[str, Any]] = {
    "itc": {"extra": PUBLISHED, "choice": "random"},
    "etc": {"extra": 0},
    "longformer": {"extra": 0},
}
_SEARCHED = (24, 12, 6, 3, 0)  # extras
_RUNGS = 7  # of the way back to dense attention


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
    layers: tuple[tuple[str, tuple[int | None, ...]], ...] | None = None  # each head's extras; None is dense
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
        for option, allowed in (("preset", tuple(_PRESETS)), ("choice", CHOICES)):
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

    def settled(self, graph: Graph, context: Context) -> BigBird:
        if not (layers := self._layers(graph, context)):
            return self
        tiles = [node.attrs["pattern"][0] for node in layers.values() if "pattern" in node.attrs]
        usual = min(tiles, default=2 * self._keys(PUBLISHED if self.extra is None else self.extra))
        step = dataclasses.replace(self, dense_up_to=usual if self.dense_up_to is None else self.dense_up_to)
        counts = [count or 0 for _, counts in self.layers or () for count in counts]
        reach = max(step._pattern.dense_up_to, self._keys(max([self.extra or 0, *counts])))
        if (longest := max(judged_lengths(graph, context))) <= reach:
            raise OptionError(
                f"bigbird changes only rows of more than {reach} tokens, and the longest that would judge it has "
                f"{longest}, so its loss cannot be measured. Give longer samples, or a smaller block"
            )
        choices = [self.choice] if self.choice else ["content"] if self.extra == 0 or self.positions else CHOICES
        options = [dataclasses.replace(step, choice=choice) for choice in choices]
        if self.extra is None and self.layers is None:
            options = [option._with(option._survey(graph, context).first_extras()) for option in options]
        if len(options) == 1:
            return options[0]
        return min(options, key=lambda x: sum(x._survey(graph, context).harms(x._extras(graph, context)).values()))

    def apply(self, graph: Graph, context: Context) -> Graph:
        if None in (self.choice, self.dense_up_to) or (self.extra is None and self.layers is None):
            return self.settled(graph, context).apply(graph, context) if self._layers(graph, context) else graph
        if not self._extras(graph, context):
            return graph
        if self.preset != "etc" and not self.positions:
            return self._sparse(graph, context)
        fullest = dataclasses.replace(self, keep_dense=())  # is trained once, and serves every retreat
        table = context.once(("bigbird table", graph, fullest), lambda: fullest._trained(graph, context))
        return self._with_table(graph, context, table)

    def retreats(self, graph: Graph, context: Context) -> list[Pass]:
        """Chosen extras grow. A pattern that was asked for stays as it is, and ever more layers go without it."""
        if not (extras := self._extras(graph, context)):
            return []
        survey, unchanged = self._survey(graph, context), dataclasses.replace(self, keep_dense=("*",))
        if self.extra is None:
            return [*dict.fromkeys(map(self._with, survey.more_extras(extras, _RUNGS))), unchanged]
        names = [*extras] if self.positions else sorted(extras, key=survey.harms(extras).__getitem__, reverse=True)
        counts = sorted({math.ceil(len(names) * rung / (_RUNGS + 1)) for rung in range(1, _RUNGS + 1)} - {len(names)})
        return [*(dataclasses.replace(self, keep_dense=(*self.keep_dense, *names[:n])) for n in counts), unchanged]

    def view(self, graph: Graph, context: Context) -> dict[str, Any] | None:
        if not self._layers(graph, context):
            return None
        shown, lengths = (
            ("preset", "choice", "block", "window", "dense_up_to", "positions"),
            judged_lengths(graph, context),
        )
        return {
            **{option: getattr(self, option) for option in shown},
            "rows": [sum(length > self._pattern.dense_up_to for length in lengths), len(lengths)],
            "layers": self._survey(graph, context).describe(self._extras(graph, context)),
        }

    def genes(self, graph: Graph, context: Context) -> dict[str, tuple[Any, ...]]:
        """A layer's blocks in all, for each block of queries."""
        longest = max(judged_lengths(graph, context), default=0)
        counts = [2 + self.window + extra for extra in _SEARCHED if self._keys(extra) < longest / 2]
        is_long = longest > 2 * self._keys(PUBLISHED)
        return dict.fromkeys(full_attentions(graph, context, False), (EVERY, *counts)) if is_long else {}

    def with_genes(self, genes: Genes, graph: Graph, context: Context) -> Pass:
        extras = {
            name: genes[name] - 2 - self.window if name in genes else None for name in self._layers(graph, context)
        }
        layers = tuple(
            (name, (extras[name],) * node.attrs["heads"]) for name, node in self._layers(graph, context).items()
        )
        return dataclasses.replace(self, layers=layers, choice="content", dense_up_to=2 * self._keys(PUBLISHED))

    def own_genes(self, graph: Graph, context: Context) -> Genes:
        return {name: 2 + self.window + sum(x) / len(x) for name, x in self._extras(graph, context).items()}

    @property
    def _pattern(self) -> Pattern:
        """What all layers share."""
        return Pattern(self.block, (), self.window // 2, dense_up_to=self.dense_up_to or 0)

    def _keys(self, extra: int) -> int:
        return (2 + self.window + extra) * self.block

    def _layers(self, graph: Graph, context: Context) -> dict[str, Node]:
        return full_attentions(graph, context, in_tiles=bool(self.positions))

    def _is_kept(self, name: str) -> bool:
        return any(name == pattern or fnmatch.fnmatch(name, pattern) for pattern in self.keep_dense)

    def _extras(self, graph: Graph, context: Context) -> Extras:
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
            if set(counts) != {None} and not self._is_kept(name):
                found[name] = tuple(EVERY if count is None else min(count, EVERY) for count in counts)
        return found

    def _with(self, extras: Extras) -> BigBird:
        layers = tuple((name, tuple(None if x == EVERY else x for x in counts)) for name, counts in extras.items())
        return dataclasses.replace(self, layers=layers)

    def _survey(self, graph: Graph, context: Context) -> Survey:
        layers = self._layers(graph, context)
        free = [name for name in layers if not self._is_kept(name)]
        return Survey(graph, context, layers, free, self._pattern, self.choice or "content", self.seed)

    def _sparse(self, graph: Graph, context: Context) -> Graph:
        layers, pattern = self._layers(graph, context), self._pattern._replace(first=1 + (self.preset == "etc"))
        return graph.replace(
            {
                layers[name]: made_sparse(layers[name], pattern._replace(extras=extras), self.choice, self.seed, graph)
                for name, extras in self._extras(graph, context).items()
            }
        )

    def _with_table(self, graph: Graph, context: Context, table: Node) -> Graph:
        if self.positions:
            return self._sparse(tokens.with_corrections(graph, table), context)
        return self._sparse(tokens.with_global_tokens(graph, table, self._pattern.dense_up_to), context)

    def _trained(self, graph: Graph, context: Context) -> Node:
        table = tokens.corrections(graph) if self.positions else tokens.global_tokens(graph, self.block, context)
        student, how = functools.partial(self._with_table, graph, context), Distil(self.seconds, self.steps)
        return tokens.trained(table, student, graph, self._pattern.dense_up_to, how, context)


def _whole(option: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < 2**31 or value % 1:
        raise OptionError(f"bigbird's {option} takes whole numbers from {least}, not {value!r}")
    return int(value)
