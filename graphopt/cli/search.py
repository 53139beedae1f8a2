"""graphopt search"""

import argparse
import shutil

import graphopt
from graphopt.cli.optimize import BUILDING
from graphopt.cli.progress import say, stages
from graphopt.cli.sources import open_model
from graphopt.cli.task import prepare
from graphopt.errors import OptionError
from graphopt.runtime.folder import check_destination


def main(options: argparse.Namespace) -> None:
    output = check_destination(options.output)  # before the work, not after it
    checkpoint = options.checkpoint or output.with_name(f"{output.name}.search")
    if checkpoint.resolve().is_relative_to(output):
        raise OptionError("the checkpoint cannot be inside the folder that is written")
    with stages(*BUILDING, "saving") as show:
        show("opening the model")
        source = open_model(options.model, options.trust_remote_code)
        if options.data is None and source.samples is None:
            raise OptionError("a search learns from your inputs, so it needs --data with a few thousand rows")
        samples, metric = prepare(source, options.data, options.max_length, options.metric)
        say(f"if this is stopped, the same command goes on from {checkpoint}")
        shared = {name: getattr(options, name) for name in ("seed", "ray", "backend", "max_length", "threads")}
        budget = options.max_drop, metric, options.time_limit, options.target
        fast = graphopt.search(source.model, samples, *budget, checkpoint=checkpoint, progress=show, **shared)
        fast.files |= source.files
        show("saving")
        fast.save(output)
    if not options.checkpoint:
        shutil.rmtree(checkpoint)
    print(fast.report)
    print(f"{'saved to':<11}{options.output}")
