"""graphopt optimize"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import graphopt
from graphopt.api import STAGES
from graphopt.assets import to_bytes
from graphopt.cli.progress import say, stages
from graphopt.cli.sources import open_model
from graphopt.cli.task import prepare
from graphopt.errors import OptionError
from graphopt.passes import Pass, parse
from graphopt.runtime.folder import check_destination
from graphopt.tiling import positions_in

BUILDING = ("opening the model", *STAGES)


def main(options: argparse.Namespace) -> None:
    check_destination(options.output)  # before the work, not after it
    with stages(*BUILDING, "saving") as show:
        fast = build(options, show)
        show("saving")
        fast.save(options.output)
    print(fast.report)
    print(f"{'saved to':<11}{options.output}")


def build(options: argparse.Namespace, show: Callable[[str], None]) -> graphopt.Model:
    passes = _passes(options)
    show("opening the model")
    source = open_model(options.model, options.trust_remote_code)
    if (
        options.data is None
        and source.samples is None
        and (learner := next((x for x in passes or () if x.needs_own_samples), None))
    ):
        raise OptionError(f"{learner.name} learns from your inputs, so it needs --data with a few thousand rows")
    extended = positions_in(passes or (), options.max_length)
    samples, metric = prepare(source, options.data, options.max_length, options.metric, extended)
    fast = graphopt.optimize(
        source.model,
        samples,
        passes,
        options.max_drop,
        metric,
        options.target,
        options.backend,
        max_length=options.max_length,
        threads=options.threads,
        progress=show,
    )
    fast.files |= source.files
    if options.recipe and fast.files["recipe.json"] != to_bytes([step.to_json() for step in passes or ()]):
        say(f"the model's recipe differs from {options.recipe}: it left a choice open, or did not hold the budget")
    return fast


def _passes(options: argparse.Namespace) -> list[Pass] | None:
    if options.recipe:
        return _recipe(options.recipe / "recipe.json" if options.recipe.is_dir() else options.recipe)
    names = [name for name in (options.passes or "").split(",") if name.strip().lower() not in ("", "none")]
    return None if options.passes is None else [parse(name) for name in names]


def _recipe(path: Path) -> list[Pass]:
    try:
        if not isinstance(steps := json.loads(path.read_bytes()), list):
            raise ValueError("it is not a list of passes")
        return [parse(step) for step in steps]
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise OptionError(f"cannot use {path} as a recipe, such as a saved folder's recipe.json: {error}") from error
