"""graphopt compare"""

import argparse
from pathlib import Path

from graphopt.cli.progress import say
from graphopt.comparing.results import Comparison
from graphopt.comparing.tables import printable
from graphopt.drafts import check_file
from graphopt.errors import OptionError

MISSED = 3  # the exit status
_MEASURING = ("data", "batch_sizes", "lengths", "rows", "seconds", "threads", "tokenizer", "each_pass")


def main(options: argparse.Namespace) -> int:
    _check(options)  # before the work, not after it
    if not any(map(_is_report, options.models)):
        from graphopt.cli.race import measure

        comparison = measure(options)
    else:
        comparison = _from_reports(options)
    if options.json:
        comparison.save_json(options.json)
    if options.html:
        comparison.save_html(options.html)
    print(comparison)
    failures = comparison.failures(options.min_speedup, options.max_drop)
    for failure in failures:
        say(f"missed: {printable(failure)}")
    return MISSED if failures else 0


def _is_report(name: str) -> bool:
    return name.lower().endswith(".json")


def _check(options: argparse.Namespace) -> None:
    taken = {Path(path).resolve() for path in (*options.models, options.data) if path}
    for path in filter(None, (options.json, options.html)):
        if (resolved := check_file(path).resolve()) in taken or (resolved.parent / "graphopt.json").exists():
            raise OptionError(f"{path} is an input, another output, or in a saved folder; write to another place")
        taken.add(resolved)


def _from_reports(options: argparse.Namespace) -> Comparison:
    if not all(map(_is_report, options.models)) or len(options.models) > 2:
        raise OptionError("give models to run, or else one or two saved reports, the older first")
    if given := [name for name in _MEASURING if getattr(options, name)]:
        raise OptionError(f"saved reports are not run again, so --{given[0].replace('_', '-')} has no meaning")
    *older, newer = map(Comparison.load, options.models)
    names = tuple(options.models) if len(set(options.models)) == 2 else ("old", "new")
    return newer.against(older[0], names) if older else newer
