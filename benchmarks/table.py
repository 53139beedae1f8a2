"""Times each model of the zoo against its peers, turn by turn, and prints the table that the docs hold."""

import argparse
import contextlib
import os
import sys
from functools import partial
from pathlib import Path

from contenders import PEERS, Runner, onnx_runner, tensors
from workloads import Workload
from zoo import ENCODERS, ZOO

import graphopt
from graphopt.comparing.timing import race

os.environ["CI"] = "true"  # no telemetry
HEADINGS = "Model", "ONNX Runtime int8", "OpenVINO int8", "graphopt", "As ONNX", "Times ONNX Runtime", "Times OpenVINO"


def runners(name: str, work: Workload, args: argparse.Namespace) -> list[Runner | None]:
    """In the order of the headings. ONNX Runtime advises fixed ranges for convolutional models."""
    folder, found = args.cache / name / work.checkpoint, []
    for peer in "ort-static" if name == "resnet" else "ort-int8", "openvino-int8":
        (folder / peer).mkdir(parents=True, exist_ok=True)
        found.append(PEERS[peer](work, folder / peer, args.threads) if "ort" in peer or name in ENCODERS else None)
    fast = graphopt.optimize(work.model, [tensors(batch) for batch in work.samples])
    fast.save(folder / "graphopt")
    print(name, fast.report, fast.export_onnx(folder / "graphopt.onnx"), sep="\n")
    loaded = graphopt.load(folder / "graphopt", args.threads)
    return [*found, lambda batch: loaded(**batch), onnx_runner(folder / "graphopt.onnx", args.threads)]


def row(name: str, args: argparse.Namespace) -> list[str]:
    work = ZOO[name](args.data)
    with contextlib.redirect_stdout(sys.stderr):
        contenders = runners(name, work, args)
    errors = [run and 1 - work.test.score([run(batch).copy() for batch in work.test.batches]) for run in contenders]
    calls = [[partial(run, batch) for batch in work.test.batches] for run in contenders if run]
    medians = (1e3 * timings.percentiles(50)[0] for timings in race(calls, args.seconds))
    times = [next(medians) if run else 0 for run in contenders]
    cells = [f"{taken:.1f} ({error:.2%})" if taken else "" for taken, error in zip(times, errors)]
    return [f"`{name}`", *cells, *(f"{taken / times[2]:.2f}x" if taken else "" for taken in times[:2])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(ZOO)}; all, if none is named")
    parser.add_argument("--data", type=Path, default=Path.home() / ".cache/graphopt-data")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/graphopt-peers", help="for the builds")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=3, help="for which each contender is timed")
    args = parser.parse_args()
    print("|", " | ".join(HEADINGS), "|\n" + "|---" * len(HEADINGS) + "|")
    for name in args.models or ZOO:
        print("|", " | ".join(row(name, args)), "|", flush=True)


if __name__ == "__main__":
    main()
