"""A candidate's error and cost, from layers that were each fitted once, alone. So hundreds can be tried in minutes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from graphopt.ir import Graph, routing
from graphopt.ir.build import loads_of
from graphopt.ir.interpreter import bind_all
from graphopt.ir.sizes import compute, product, symbol
from graphopt.ir.work import multiplications
from graphopt.passes import BigBird, Context, Experts, Fuse, Heads, Pass, Replace
from graphopt.passes.base import Genes, OutOfTime
from graphopt.passes.int8 import layers
from graphopt.passes.rough import RoughProducts
from graphopt.passes.routed.refit import WEIGHT_ROWS
from graphopt.quality import Judge, drop_of
from graphopt.runtime.interpreted import InterpretedRunner
from graphopt.samples import tokens_in

STRUCTURAL: tuple[Pass, ...] = Heads(), Replace(), BigBird(), Experts()  # in the order of a recipe
STAGE_TOKENS = (1500, 7500)  # that a sketch is judged on, if there are so many
_FLOAT, _ATTENTION, _ELEMENT = 4, 3.5, 60  # a product of those kinds, and a value of a norm, in int8 products
_ROUNDED = 1 / 6  # of attention's time grows as a product's does, in float32

Task = tuple[Mapping[str, Genes], int]  # each pass's genes, and the stage


class Sketcher:
    def __init__(self, graph: Graph, context: Context, judge: Judge) -> None:
        """Layers are fitted to those of `graph`, which `judge` need not take for the original."""
        self.graph, self.context, self.judge, self._rough = graph, context.starting_from(graph), judge, RoughProducts()
        self._check_time = context.check_time
        tokens = max(tokens_in(graph, judge.samples), STAGE_TOKENS[-1])
        self._judges = [judge.first(count / tokens) for count in STAGE_TOKENS]

    def __call__(self, task: Task) -> dict[str, Any]:
        """Its `error`, and its `work` by int8 layer and under "" for the rest; or why it `failed`."""
        genes, stage = task
        try:
            self._check_time()
            graph = self.graph
            for step in (step for step in STRUCTURAL if genes.get(step.name)):
                graph = step.sketch(genes[step.name], graph, self.context)
            with self._rough:
                error = drop_of(self._judges[stage].measures(InterpretedRunner(graph, {})), None)
            return {
                "error": min(error, 1e9),
                "work": self._work(Fuse().apply(graph, self.context), self.judge.samples[:3]),
            }
        except OutOfTime:
            return {"failed": ""}
        except Exception as error:
            return {"failed": f"{type(error).__name__}: {error}"[:200]}

    def _work(self, graph: Graph, samples: Sequence[Any]) -> dict[str, float]:
        names, routers, work = (
            {x: name for name, x in layers(graph).items()},
            routing.routers(graph),
            defaultdict[str, float](float),
        )
        for sample in samples:
            sizes = bind_all(graph, sample)[1]
            calls = sizes.get(symbol("batch"), 1) / self.context.batch
            for node, count in multiplications(graph, sizes).items():
                if node.op == "attention":
                    whole = count * _ATTENTION * _share_seen(node, sizes)
                    work[""] += whole * (1 - _ROUNDED)
                    work[names.get(node, "")] += whole * _ROUNDED
                elif node in names:
                    stacked = loads.shape[0] if (loads := loads_of(node)) else 1
                    count *= 1 + node.attrs.get("gated", False)
                    work[names[node]] += count + calls * WEIGHT_ROWS / 4 * product(node.args[1].shape) / stacked**0.5
                else:
                    work[""] += count * _FLOAT * (2 if node in routers else 1)
            for node in filter(names.__contains__, graph.find("embedding")):
                work[names[node]] += _ELEMENT * compute(product(node.shape), sizes)
            moved = graph.find("norm", "linear", "dispatch", "windows")
            work[""] += sum(_ELEMENT * compute(product(x.shape), sizes) / (1 if x.op == "norm" else 3) for x in moved)
        return dict(work)


def _share_seen(attention: Any, sizes: Mapping[Any, int]) -> float:
    """Of the keys of a padded row."""
    layout, attrs = attention.args[5], attention.attrs
    batch, length = (compute(size, sizes) for size in (layout or attention.args[1]).shape[:2])
    keys = compute(layout.attrs["count"], sizes) / batch if layout else length
    if pattern := attrs.get("pattern"):
        block, extras, window = pattern[:3]
        keys = sum(min(keys, block * (2 * window + 5 + extra)) for extra in extras) / len(extras)
    elif attrs.get("left") is not None:
        keys = min(keys, attrs["left"] + (attrs.get("right") or 0) + 1)
    return (keys + 16) / length
