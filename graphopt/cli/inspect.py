"""graphopt inspect"""

import argparse
from pathlib import Path

import graphopt
from graphopt.runtime.folder import MANIFEST


def main(options: argparse.Namespace) -> None:
    if Path(options.model, MANIFEST).exists():
        model = graphopt.load(options.model)
        print(model.signature, model.report, *([model.graph] if options.graph else []), sep="\n")
        return
    from graphopt.api import inspect
    from graphopt.cli.sources import open_model
    from graphopt.cli.task import prepare

    source = open_model(options.model, options.trust_remote_code)
    print(inspect(source.model, prepare(source, options.data, None)[0], graph=options.graph))
