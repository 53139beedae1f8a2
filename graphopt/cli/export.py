"""graphopt export"""

import argparse
from pathlib import Path

import graphopt
from graphopt.cli.main import BUILD_DEFAULTS
from graphopt.cli.optimize import BUILDING, build
from graphopt.cli.progress import stages
from graphopt.cli.task import samples_for
from graphopt.drafts import check_file
from graphopt.errors import OptionError
from graphopt.runtime.folder import MANIFEST


def main(options: argparse.Namespace) -> None:
    check_file(options.output / "model.onnx" if options.with_past else options.output)  # before the work, not after it
    with stages(*BUILDING, "exporting") as show:
        if Path(options.model, MANIFEST).exists():
            if changed := [name for name, usual in BUILD_DEFAULTS.items() if getattr(options, name) != usual]:
                raise OptionError(
                    f"{options.model} is built already; for --{changed[0].replace('_', '-')}, export its model"
                )
            fast = graphopt.load(options.model, options.threads)
            samples = samples_for(fast, options.data)
        else:
            fast, samples = build(_for_provider(options), show), None
        show("exporting")
        written = fast.export_onnx(
            options.output,
            options.provider,
            standard_ops=options.standard_ops,
            samples=samples,
            with_past=options.with_past,
        )
    print(written)


def _for_provider(options: argparse.Namespace) -> argparse.Namespace:
    """The CUDA form computes in float16, so rounding its weights would cost quality and buy no time."""
    is_half = options.provider == "cuda" and options.passes is None
    return argparse.Namespace(**{**vars(options), "passes": "none"}) if is_half else options
