"""Joins two saved comparisons, so that each model stands against its counterpart in the older."""

from dataclasses import replace

from graphopt.comparing.intervals import speedup
from graphopt.comparing.results import Comparison, Workload
from graphopt.errors import OptionError


def joined(old: Comparison, new: Comparison, names: tuple[str, str]) -> Comparison:
    pairs, olds = _counterparts(old, new), {workload.name: workload for workload in old.workloads}
    for workload in new.workloads:
        if workload.name not in olds or olds[workload.name].fingerprint != workload.fingerprint:
            raise OptionError(
                f"{names[0]} has no workload with the inputs of '{workload.name}' in {names[1]}; "
                "measure both with the same data, batch sizes and rows"
            )
    sides = list(zip(names, (old, new)))
    entries = [
        replace(report.models[number], name=f"{label}: {report.models[number].name}")
        for pair in pairs
        for (label, report), number in zip(sides, pair)
    ]
    workloads = [_joined(olds[x.name], x, pairs, [entry.name for entry in entries]) for x in new.workloads]
    notes = ["The reports were measured apart, so the intervals do not cover changes in the machine's state."]
    if len(old.models) > 1 and len(new.models) > 1:
        drift = speedup(olds[new.workloads[0].name].results[0].rounds, new.workloads[0].results[0].rounds)
        notes.append(f"Each drop is against its own report's first model, whose speed-up between the two is {drift}.")
    before, after = ({**vars(x.machine), **x.machine.versions, "versions": None} for x in (old, new))
    changes = [f"{key} was {before.get(key)}" for key, value in after.items() if before.get(key) != value]
    notes += [f"In {names[0]}, {'; '.join(changes)}."] if changes else []
    return Comparison(new.machine, new.date, entries, workloads, list(dict.fromkeys(notes + old.notes + new.notes)))


def _counterparts(old: Comparison, new: Comparison) -> list[tuple[int, int]]:
    """By name, or else by position. The first of several models is only their yardstick."""
    before, after = (
        {x.name: n for n, x in enumerate(report.models) if not x.is_intermediate and (n or len(report.models) == 1)}
        for report in (old, new)
    )
    if after.keys() <= before.keys():
        return [(before[name], number) for name, number in after.items()]
    if len(before) != len(after):
        raise OptionError(f"the reports' models cannot be matched: {', '.join(before)} against {', '.join(after)}")
    spare = (number for name, number in before.items() if name not in after)
    return [(before[name] if name in before else next(spare), number) for name, number in after.items()]


def _joined(old: Workload, new: Workload, pairs: list[tuple[int, int]], names: list[str]) -> Workload:
    results = []
    for (before, after), old_name, new_name in zip(pairs, names[::2], names[1::2]):
        gain = speedup(old.results[before].rounds, new.results[after].rounds)
        results.append(replace(old.results[before], model=old_name, baseline=None, speedup=None))
        results.append(replace(new.results[after], model=new_name, baseline=old_name, speedup=gain))
    return replace(new, results=results)
