"""What the command line adds to the API: python command_line.py FOLDER --data FILE"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import graphopt
from graphopt.cli.batches import TextEncoder, chunks
from graphopt.cli.rows import read_rows


def command_seconds(*arguments: object) -> float:
    """Of the whole process."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "graphopt", *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"--help: {statistics.median(command_seconds('--help') for _ in range(9)):.3f} s")
    model, rows = graphopt.load(args.folder), list(read_rows(args.data))
    encode = TextEncoder.for_model(model, truncate=True)
    for _ in range(args.rounds):
        start, calling = time.perf_counter(), 0.0
        for batch in map(encode, chunks(rows, 32)):
            called = time.perf_counter()
            model(**batch.inputs)
            calling += time.perf_counter() - called
        api, run = time.perf_counter() - start, command_seconds("run", args.folder, "--data", args.data, "--truncate")
        print(f"run: {len(rows) / run:.0f} rows/s, {api / run:.1%} of the API, {calling / run:.1%} of its calls alone")


if __name__ == "__main__":
    main()
