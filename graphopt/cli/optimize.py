"""graphopt optimize"""

import argparse

import graphopt
from graphopt.api import STAGES
from graphopt.cli.progress import progress_bar, say
from graphopt.cli.sources import open_model
from graphopt.cli.task import prepare
from graphopt.passes import parse
from graphopt.runtime.folder import check_destination

_STAGES = ("opening the model", *STAGES, "saving")


def main(options: argparse.Namespace) -> None:
    check_destination(options.output)  # before the work, not after it
    names = [name for name in (options.passes or "").split(",") if name.strip().lower() not in ("", "none")]
    passes = None if options.passes is None else [parse(name) for name in names]
    with progress_bar() as bar:
        task = bar.add_task("", total=len(_STAGES))

        def show(stage: str) -> None:
            bar.update(task, description=stage, completed=_STAGES.index(stage))
            if bar.disable:
                say(stage)

        show("opening the model")
        source = open_model(options.model, options.trust_remote_code)
        samples, metric = prepare(source, options.data, options.max_length)
        fast = graphopt.optimize(
            source.model,
            samples,
            passes,
            options.max_drop,
            metric,
            options.target,
            max_length=options.max_length,
            threads=options.threads,
            progress=show,
        )
        show("saving")
        fast.files |= source.files
        fast.save(options.output)
    print(fast.report)
    print(f"{'saved to':<11}{options.output}")
