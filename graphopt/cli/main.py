"""Parses the command line. Each command's module is imported only when it runs, so that help is instant."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import graphopt

_MODEL = "a Hugging Face name or folder, a torch.export .pt2 file, or file.py:factory"
_DATA = "text (a row a line), JSON Lines or CSV (text, text_pair, label, target), a folder of images, or .npz tensors"
BUILD_DEFAULTS = {
    "passes": None,
    "recipe": None,
    "max_drop": 0.01,
    "metric": None,
    "target": "cpu",
    "backend": "auto",
    "max_length": None,
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status = import_module(f"graphopt.cli.{options.command}").main(options)
        sys.stdout.flush()
    except graphopt.GraphoptError as error:
        print(f"graphopt: error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print(f"graphopt: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status or 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="graphopt", description=graphopt.__doc__)
    parser.add_argument("--version", action="version", version=f"graphopt {graphopt.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    optimize = commands.add_parser("optimize", help="compile a model into a folder")
    optimize.add_argument("model", metavar="MODEL", help=_MODEL)
    optimize.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")

    search = commands.add_parser("search", help="find the fastest model within the budget, and save it")
    search.add_argument("model", metavar="MODEL", help=_MODEL)
    search.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    search.add_argument("--time-limit", type=_positive, default=600, metavar="SECONDS", help="(600)")
    search.add_argument("--seed", type=int, default=0)
    search.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="to go on from, and to keep afterwards")
    search.add_argument("--ray", metavar="ADDRESS", help="of a Ray cluster to try candidates on, such as auto")

    export = commands.add_parser("export", help="write a model or a saved folder as an ONNX file")
    export.add_argument("model", metavar="MODEL|FOLDER", help=f"a saved folder, or {_MODEL}")
    export.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.onnx")
    export.add_argument("--provider", choices=("cpu", "cuda", "tensorrt"), default="cpu", help="that will run it (cpu)")
    export.add_argument("--standard-ops", action="store_true", help="use standard operators only, for other runtimes")
    export.add_argument("--with-past", action="store_true", help="write the files that generate, into the folder -o")

    for command in (optimize, export):
        passes = command.add_mutually_exclusive_group()
        passes.add_argument(
            "--passes", help="the lossy passes, such as int8 or int8:bits=8; none keeps float32 results"
        )
        passes.add_argument("--recipe", type=Path, metavar="FILE", help="a folder's recipe.json, to build it again")
    for command in (optimize, search, export):
        command.add_argument("--max-drop", type=_budget, help="the share of quality that may be lost (0.01), or none")
        command.add_argument(
            "--metric", choices=("bleu", "perplexity"), help="hold the budget on this, for a model that generates"
        )
        command.add_argument("--target", help="cpu, cuda, or cuda:sm_90 to build without a GPU (cpu)")
        command.add_argument("--backend", choices=("auto", "tvm", "onnxruntime"), help="(auto)")
        command.add_argument("--max-length", type=_count, help="the longest input to accept (the model's own limit)")
        command.set_defaults(**BUILD_DEFAULTS)

    package = commands.add_parser("package", help="make a saved folder into a wheel or a Triton model")
    package.add_argument("folder", type=Path, metavar="FOLDER")
    package.add_argument("--format", choices=("wheel", "triton"), required=True)
    package.add_argument("-o", "--output", type=Path, required=True, metavar="PATH", help="the folder to write into")
    package.add_argument("--name", help="of the Python package or the Triton model (the folder's)")

    run = commands.add_parser("run", help="write one JSON line for each row of a file")
    run.add_argument("folder", type=Path, metavar="FOLDER")
    run.add_argument("--data", type=Path, required=True, metavar="FILE", help=_DATA)
    run.add_argument("--batch-size", type=_count, default=32, help="rows in a call (32)")
    run.add_argument("--truncate", action="store_true", help="cut rows that are too long, and do not refuse them")
    run.add_argument(
        "--max-new-tokens", type=_count, metavar="N", help="the most that a model may write for a row (256)"
    )
    run.add_argument("--num-beams", type=_count, metavar="N", help="(the model's own setting, or 1)")
    run.add_argument("--generate", action="append", default=[], metavar="NAME=VALUE", help="any option of generate")
    run.add_argument("--logits", action="store_true", help="write the outputs of a forward pass, and generate nothing")

    compare = commands.add_parser("compare", help="time models turn by turn, or set two saved reports side by side")
    _add_comparing(compare)

    inspect = commands.add_parser("inspect", help="describe a model or a saved folder")
    inspect.add_argument("model", metavar="MODEL|FOLDER", help=f"a saved folder, or {_MODEL}")
    inspect.add_argument("--graph", action="store_true", help="print the graph too")

    for command in (optimize, search, export, compare, inspect):
        command.add_argument("--data", type=Path, metavar="FILE", help=f"real inputs: {_DATA}")
        command.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")
    for command in (optimize, search, export, run, compare):
        command.add_argument("--threads", type=_count, help="all the cores that the process may use, if not given")
    return parser


def _add_comparing(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("models", nargs="+", metavar="MODEL", help=f"a saved folder, an .onnx file, {_MODEL}; or a .json report")
    add("--batch-sizes", type=_counts, metavar="N,N", help="rows in a call (8)")
    add("--lengths", type=_counts, metavar="N,N", help="time unpadded calls of these lengths")
    add("--rows", type=_count, help="in each workload (512, or fewer if they are long)")
    add("--seconds", type=_positive, help="for which each model is timed on each workload (2)")
    add("--tokenizer", metavar="NAME", help="a Hugging Face name or folder, where no model brings one")
    add("--each-pass", action="store_true", help="build and time the first model after each pass of the others")
    add("--json", type=Path, metavar="FILE", help="save the report")
    add("--html", type=Path, metavar="FILE", help="save a page that works offline")
    add("--min-speedup", type=_positive, metavar="X", help="exit with 3 if a model's speed-up is lower")
    add("--max-drop", type=_budget, metavar="X", help="exit with 3 if a model loses a larger share of quality")


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, such as 1.5")


def _counts(text: str) -> list[int]:
    return [_count(part.strip()) for part in text.split(",")]


def _budget(text: str) -> float | None:
    try:
        if text.lower() == "none" or 0 <= float(text) <= 1:
            return None if text.lower() == "none" else float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0 to 1, such as 0.01, or none")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)
