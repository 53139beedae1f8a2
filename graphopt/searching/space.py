"""The genes of one model, which its passes list, and the way from a genome to an estimate and to a recipe."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from graphopt.budget import Recipe
from graphopt.building import Building
from graphopt.errors import InputError, OptionError
from graphopt.passes import Fuse, Int8, Pass
from graphopt.passes.base import Genes
from graphopt.searching.evolution import Estimate, Genome, Site
from graphopt.searching.sketches import STRUCTURAL, Task

_TIMES = {7: 0.8, 8: 1, 32: 4}  # of a product with so many bits
_SKETCHED = [step.name for step in STRUCTURAL], ["experts"]  # all together, and the experts alone
_HARMS = {7: 4, 8: 1, 32: 0}


class Space:
    def __init__(self, building: Building, int8: Int8 | None, base: Recipe = ()) -> None:
        """`int8` has the options that hold for every layer; None if there is none. Genes change what `base` leaves."""
        self._building, self._int8, self.base, context = building, int8, base, building.context
        self.graph, self.sites = building.graph_after(base), dict[Site, tuple[Any, ...]]()
        for step in STRUCTURAL if context.samples else ():
            with contextlib.suppress(InputError, OptionError):  # the samples are too few or too short for it
                self._add(step, step.genes(self.graph, context))
        if int8:
            self._add(int8, int8.genes(building.graph_after((*base, Fuse())), context))
        self.harms: Mapping[str, float] = {}  # what each layer adds to the error at 8 bits
        self.fidelity = 0.5  # the share of sketched experts' error that is left when they are fitted in earnest
        self.failures: list[str] = []
        self._sketched: dict[str, dict[str, Any]] = {}

    def _add(self, step: Pass, genes: Mapping[str, tuple[Any, ...]]) -> None:
        self.sites |= {(step.name, layer): choices for layer, choices in genes.items() if len(choices) > 1}

    def genes(self, genome: Genome) -> dict[str, dict[str, Any]]:
        """For each pass, its choice in each layer that it changes."""
        found: dict[str, dict[str, Any]] = {}
        for ((name, layer), choices), number in zip(self.sites.items(), genome):
            found.setdefault(name, {}).update({layer: choices[number]} if number else {})
        replaced = found.get("replace", {}).keys()  # the other genes of such a layer do nothing
        return {
            name: {x: y for x, y in own.items() if name == "replace" or x not in replaced}
            for name, own in found.items()
        }

    def genome(self, recipe: Recipe) -> Genome:
        """The nearest to a recipe of `optimize`'s."""
        wanted: dict[Site, Any] = {}
        for step in recipe:
            graph = self._building.graph_after((*self.base, *[Fuse()] * step.after_fusion))
            wanted |= {(step.name, layer): x for layer, x in step.own_genes(graph, self._building.context).items()}

        def nearest(choices: Sequence[Any], value: Any) -> int:
            return min(range(len(choices)), key=lambda n: abs(choices[n] / value - value / choices[n])) if value else 0

        return tuple(nearest(choices, wanted.get(site)) for site, choices in self.sites.items())

    def rounding_error(self, bits: Genes) -> float:
        return sum(harm * _HARMS[bits.get(layer, 32)] for layer, harm in self.harms.items())

    def estimates(
        self, genomes: Sequence[Genome], stage: int, sketch_all: Callable[[list[Task]], Iterable[Any]]
    ) -> list[Estimate | None]:
        """Number formats are not sketched: their errors and their times add up layer by layer."""
        genes = [*map(self.genes, genomes)]
        tasks = [[({name: x[name] for name in names if x.get(name)}, stage) for names in _SKETCHED] for x in genes]
        new = {key: task for pair in tasks for task in pair if (key := json.dumps(task)) not in self._sketched}
        self._sketched |= zip(new, (x or {"failed": "it killed the process"} for x in sketch_all(list(new.values()))))
        self.failures += filter(None, (self._sketched[key].get("failed") for key in new))
        sketches = ([self._sketched[json.dumps(task)] for task in pair] for pair in tasks)
        return [self._estimate(whole, experts, x.get("int8", {})) for (whole, experts), x in zip(sketches, genes)]

    def _estimate(self, whole: Mapping[str, Any], experts: Mapping[str, Any], bits: Genes) -> Estimate | None:
        if "failed" in whole or "failed" in experts:
            return None
        times = {layer: _TIMES[bits.get(layer, 32 if ("int8", layer) in self.sites else 8)] for layer in whole["work"]}
        cost = sum(work * times[layer] for layer, work in whole["work"].items())
        error = max(whole["error"] - (1 - self.fidelity) * min(experts["error"], whole["error"]), 0)
        return Estimate(max(cost, 1), error + self.rounding_error(bits))

    def structure(self, genome: Genome) -> dict[str, Any]:
        return {name: own for name, own in self.genes(genome).items() if name != "int8" and own}

    def recipe(self, genome: Genome, training: Pass | None = None) -> Recipe:
        """This fits the layers in earnest, as each pass is settled on the graph that those before it leave."""
        genes, context, recipe = self.genes(genome), self._building.context, self.base
        *others, experts = STRUCTURAL  # too few tokens reach each expert to train it
        for step in (*others, training, experts, Fuse(), self._int8):
            if step and step in (*STRUCTURAL, self._int8):
                graph = self._building.graph_after(recipe)
                step = (
                    step.with_genes(own, graph, context).settled(graph, context)
                    if (own := genes.get(step.name))
                    else None
                )
            recipe = (*recipe, step) if step else recipe
        return recipe
