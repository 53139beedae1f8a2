"""The order of the passes, and their names."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import fields
from typing import Any

from graphopt.errors import GraphError, OptionError
from graphopt.ir import Graph, verify
from graphopt.ir.interpreter import bind
from graphopt.passes.absorb import Absorb
from graphopt.passes.attention import Attention
from graphopt.passes.base import Context, Pass
from graphopt.passes.bigbird import BigBird
from graphopt.passes.distillation import Distil
from graphopt.passes.experts import Experts
from graphopt.passes.feed_forward import FeedForward
from graphopt.passes.heads import Heads
from graphopt.passes.idioms import Idioms
from graphopt.passes.int8 import Int8
from graphopt.passes.masks import Masks
from graphopt.passes.merge import MergeProjections
from graphopt.passes.packing import Packing
from graphopt.passes.permutes import SinkPermutes
from graphopt.passes.prune import Prune
from graphopt.passes.relative import RelativeScores
from graphopt.passes.replace import Replace
from graphopt.passes.rotary import Rotary
from graphopt.passes.selection import RowSelection
from graphopt.passes.simplify import Simplify

_RECOGNISE = Simplify(), Idioms(), Absorb(), Rotary(), Attention(), Simplify(), RelativeScores(), Masks()
_SKIP_WORK = Packing(), Simplify(), RowSelection(), SinkPermutes(), Simplify()
_EXACT = (*_RECOGNISE, *_SKIP_WORK, Absorb(), FeedForward(), MergeProjections(), Simplify())
LOSSY: dict[str, type[Pass]] = {
    "heads": Heads,
    "replace": Replace,
    "experts": Experts,
    "prune": Prune,
    "bigbird": BigBird,
    "distil": Distil,
    "int8": Int8,
}


def apply_all(passes: Iterable[Pass], graph: Graph, context: Context) -> Graph:
    verified: set[Hashable] = context.once("verified", set)
    for step in passes:
        graph = step.apply(graph, context)
        try:
            verify(graph, bind(graph, context.example)[1], verified)
        except GraphError as error:
            raise GraphError(f"after the {step.name} pass, {error}") from error
    return graph


def apply_exact(graph: Graph, context: Context) -> Graph:
    """An exact pass only saves time, so a graph that defeats one is still compiled, and the report says so."""
    for step in _EXACT:
        real_positions = dict(context.real_positions)
        try:
            graph = apply_all([step], graph, context)
        except Exception as error:
            context.real_positions = real_positions
            context.note(f"the {step.name} pass was skipped, as it failed on this model: {str(error)[:200]}")
    return graph


def parse(spelling: Pass | str | dict[str, Any]) -> Pass:
    """A pass from an entry of a recipe, or from a name with options, such as `int8:ranges=fixed:smoothing=0.5`."""
    if isinstance(spelling, Pass):
        return spelling
    if isinstance(spelling, dict):
        options = dict(spelling)
        name = options.pop("pass", "")
    else:
        name, *settings = str(spelling).strip().split(":")
        options = {key: _value(text) for key, _, text in (setting.partition("=") for setting in settings)}
    if (name := name.lower()) not in LOSSY:
        raise OptionError(f"there is no pass named {name!r}; the passes to choose from are {', '.join(LOSSY)}")
    known = [field.name for field in fields(LOSSY[name])]
    if unknown := [key for key in options if key not in known]:
        raise OptionError(f"{name} has no option {unknown[0]!r}; it has {', '.join(known)}")
    return LOSSY[name](**options)


def _value(text: str) -> float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return float(text) if re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", text) else text
