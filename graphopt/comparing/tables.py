"""A comparison in words and tables, which the terminal and the page share."""

import io
from typing import NamedTuple

import rich.table
from rich.console import Console
from rich.text import Text

from graphopt.comparing.results import Comparison, Machine, Result, Workload

_WIDEST = 40
_FEW_CALLS = 100  # with fewer, p99 is the slowest call


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


def figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:.{1 + (abs(value) < 9.995) + (abs(value) < 0.9995)}f}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:z.3%}"


def speed_table(workload: Workload) -> Table:
    lengths = " to ".join(map(str, dict.fromkeys(workload.lengths)))
    title = f"{workload.name}: {workload.rows} rows in {workload.calls} calls" + f" of length {lengths}" * bool(lengths)
    has_scores = any(result.score is not None for result in workload.results)
    headings = ["model", "p50 ms", "p90 ms", "p99 ms", "rows/s", "speed-up (99%)", "", *["score"] * has_scores, "drop"]
    return Table(title, headings, [_speed_row(result, has_scores) for result in workload.results])


def _speed_row(result: Result, has_scores: bool) -> list[str]:
    figures = map(figure, (1e3 * result.p50, 1e3 * result.p90, 1e3 * result.p99, result.rows_per_second))
    gain = [str(result.speedup), result.speedup.verdict] if result.speedup else ["-", ""]
    score = "-" if result.score is None else f"{result.score:.4f}"
    return [result.model, *figures, *gain, *[score] * has_scores, percent(result.drop)]


def cost_table(comparison: Comparison) -> Table:
    rows = [
        [x.name, figure(x.bytes / 1e6), figure(x.peak_bytes / 1e6), figure(x.load_seconds) if x.load_seconds else "-"]
        for x in comparison.models
    ]
    rows = [[*row, entry.runs_on] for row, entry in zip(rows, comparison.models)]
    return Table("costs", ["model", "size MB", "peak MB", "load s", "runs on"], rows)


def setting(machine: Machine) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    return f"{machine.processor}, threads: {machine.threads} on {machine.cores} cores; {versions}"


def notes(comparison: Comparison) -> list[str]:
    results = (result for workload in comparison.workloads for result in workload.results)
    few = ", ".join(dict.fromkeys(result.model for result in results if result.timed_calls < _FEW_CALLS))
    return comparison.notes + [f"p99 rests on fewer than {_FEW_CALLS} timed calls for {few}."] * bool(few)


def as_text(comparison: Comparison) -> str:
    parts = [_drawn(table) for table in (*map(speed_table, comparison.workloads), cost_table(comparison))]
    return "\n\n".join([*parts, "\n".join(map(printable, [setting(comparison.machine), *notes(comparison)]))])


def printable(text: str) -> str:
    """A name must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _drawn(table: Table) -> str:
    drawn = rich.table.Table(box=None, pad_edge=False)
    for heading in table.headings:
        is_words = heading in ("model", "", "runs on")
        drawn.add_column(heading, justify="left" if is_words else "right", max_width=_WIDEST, overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    Console(file=(text := io.StringIO()), width=10_000, color_system=None, force_jupyter=False).print(drawn)
    return "\n".join([printable(table.title), *map(str.rstrip, text.getvalue().splitlines())])
