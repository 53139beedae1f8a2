"""What a comparison measured. It holds no sample, and reading it imports no torch."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import pydantic

from graphopt.comparing.intervals import ROUNDS, Speedup
from graphopt.drafts import draft_of
from graphopt.errors import DataError, OptionError

FORMAT = 1
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
Finite = Annotated[float, pydantic.Field(allow_inf_nan=False)]


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int
    memory_bytes: int
    system: str
    threads: int  # that each model was given
    versions: dict[str, str]


@dataclass(frozen=True)
class Build:
    """From the report of a model that graphopt built."""

    recipe: list[dict[str, Any]]
    layers: dict[str, tuple[int, int]]
    notes: list[str]
    original_bytes: int
    drop: Finite | None
    views: dict[str, Any]

    @property
    def passes(self) -> list[str]:
        return [str(step.get("pass")) for step in self.recipe]


@dataclass(frozen=True)
class Op:
    """The same step of every layer, in a mean call on one core."""

    kind: str
    origin: str
    seconds: Positive
    ceiling_seconds: Positive | None  # what a matmul would take at the core's highest rate of multiplying


@dataclass(frozen=True)
class Entry:
    name: str
    runs_on: str
    bytes: int
    peak_bytes: int
    load_seconds: Positive | None  # None for a model that was in memory already
    build: Build | None
    ops: list[Op]
    is_intermediate: bool = False  # built only to show what a pass bought, and so held to no limit


@dataclass(frozen=True)
class Result:
    """One model on one workload. Times are in seconds."""

    model: str
    p50: Positive
    p90: Positive
    p99: Positive
    rows_per_second: Positive
    timed_calls: int
    rounds: Annotated[list[Positive], pydantic.Field(min_length=ROUNDS, max_length=ROUNDS)]
    baseline: str | None  # the model that the speed-up is over
    speedup: Speedup | None
    drop: Finite | None  # against the first model; None if it could not be measured
    outputs: dict[str, dict[str, float]]  # the label-free measures
    score: Finite | None  # the user's metric


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    calls: int
    lengths: list[int]  # the shortest and the longest call
    fingerprint: str  # of the calls' shapes and padding, and not of their values
    results: Annotated[list[Result], pydantic.Field(min_length=1)]


@dataclass(frozen=True)
class Comparison:
    machine: Machine
    date: str
    models: Annotated[list[Entry], pydantic.Field(min_length=1)]
    workloads: Annotated[list[Workload], pydantic.Field(min_length=1)]  # each has a result for each model, in order
    notes: list[str]

    def __post_init__(self) -> None:
        names = [entry.name for entry in self.models]
        if any([result.model for result in workload.results] != names for workload in self.workloads):
            raise ValueError("each workload must have one result for each model")

    def __str__(self) -> str:
        from graphopt.comparing.tables import as_text

        return as_text(self)

    def failures(self, min_speedup: float | None = None, max_drop: float | None = None) -> list[str]:
        """Each limit that a model misses, in words. A drop that could not be measured misses any limit."""
        if len(self.models) == 1 and (min_speedup, max_drop) != (None, None):
            raise OptionError("there is only one model, so it has no speed-up or drop to hold to a limit")
        found = []
        for workload in self.workloads:
            for entry, result in zip(self.models, workload.results):
                if result.speedup is None or entry.is_intermediate:
                    continue
                where = f"{result.model} ({workload.name})"
                if min_speedup is not None and not result.speedup.ratio >= min_speedup:
                    found.append(f"{where} is {result.speedup.ratio:.3f}x {result.baseline}, under {min_speedup:g}x")
                if max_drop is not None and result.drop is None:
                    found.append(f"{where} has no measured drop to hold to {max_drop:.2%}")
                elif max_drop is not None and result.drop is not None and not result.drop <= max_drop:
                    found.append(f"{where} has a drop of {result.drop:.3%}, over {max_drop:.3%}")
        return found

    def against(self, older: Comparison, names: tuple[str, str] = ("old", "new")) -> Comparison:
        """Each model of this comparison against its counterpart in an older one. Nothing is run."""
        from graphopt.comparing.history import joined

        return joined(older, self, names)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def to_html(self) -> str:
        from graphopt.comparing.page import as_html

        return as_html(self)

    def save_json(self, path: str | os.PathLike[str]) -> None:
        _write(Path(path), json.dumps(self.to_json(), indent=1) + "\n")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        _write(Path(path), self.to_html())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Comparison:
        try:
            data = json.loads(Path(path).read_bytes())
            if data["format"] <= FORMAT:
                return pydantic.TypeAdapter(cls).validate_python(data)
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}") from error
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise DataError(f"{path} is not a report that `compare --json` wrote ({fault})") from error
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise DataError(f"{path} is not a report that `compare --json` wrote, or is cut short") from error
        raise DataError(f"{path} has format {data['format']}, and this graphopt reads up to {FORMAT}; upgrade it")


def _write(path: Path, text: str) -> None:
    if path.exists() and not path.is_file() and not path.is_dir():  # such as a pipe, which must not be replaced
        path.write_text(text, "utf-8", "backslashreplace")
        return
    with draft_of(path := path.resolve()) as draft:
        draft.write_text(text, "utf-8", "backslashreplace")
        draft.replace(path)
