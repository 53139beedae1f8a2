"""Progress and notices, on standard error."""

import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


def progress_bar(shown: bool = True) -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    hidden = not (shown and sys.stderr.isatty())
    return Progress(*columns, console=Console(stderr=True), transient=True, disable=hidden, redirect_stdout=False)


def say(notice: str) -> None:
    print(f"graphopt: {notice}", file=sys.stderr)
