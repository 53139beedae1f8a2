"""Parses the command line. Each command's module is imported only when it runs, so that help is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import graphopt

_MODEL = "a Hugging Face name or folder, a torch.export .pt2 file, or file.py:factory"
_DATA = "text (a row a line), JSON Lines or CSV (text, text_pair, label), a folder of images, or .npz tensors"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        import_module(f"graphopt.cli.{options.command}").main(options)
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
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="graphopt", description=graphopt.__doc__)
    parser.add_argument("--version", action="version", version=f"graphopt {graphopt.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    optimize = commands.add_parser("optimize", help="compile a model into a folder")
    optimize.add_argument("model", metavar="MODEL", help=_MODEL)
    optimize.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    optimize.add_argument("--passes", help="the lossy passes, such as int8 or int8:bits=8; none keeps float32 results")
    optimize.add_argument(
        "--max-drop", type=_budget, default=0.01, help="the share of quality that may be lost (0.01), or none"
    )
    optimize.add_argument("--target", default="cpu", help="cpu")
    optimize.add_argument("--max-length", type=_count, help="the longest input to accept (the model's own limit)")

    run = commands.add_parser("run", help="write one JSON line for each row of a file")
    run.add_argument("folder", type=Path, metavar="FOLDER")
    run.add_argument("--data", type=Path, required=True, metavar="FILE", help=_DATA)
    run.add_argument("--batch-size", type=_count, default=32, help="rows in a call (32)")
    run.add_argument("--truncate", action="store_true", help="cut rows that are too long, and do not refuse them")

    inspect = commands.add_parser("inspect", help="describe a model or a saved folder")
    inspect.add_argument("model", metavar="MODEL|FOLDER", help=f"a saved folder, or {_MODEL}")
    inspect.add_argument("--graph", action="store_true", help="print the graph too")

    for command in (optimize, inspect):
        command.add_argument("--data", type=Path, metavar="FILE", help=f"real inputs: {_DATA}")
        command.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")
    for command in (optimize, run):
        command.add_argument("--threads", type=_count, help="all the cores that the process may use, if not given")
    return parser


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
