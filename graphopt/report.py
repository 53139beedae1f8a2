"""What a build did and what it measured. A report holds no sample."""

from dataclasses import asdict, dataclass, field
from typing import Any

from graphopt.views import view_rows

EXACT_DROP = 1e-5


@dataclass(frozen=True)
class Quality:
    drop: float  # the figure that the budget is held on
    max_drop: float | None
    outputs: dict[str, dict[str, float]]  # label-free measures of each output; lower is better
    rows: int
    lengths: list[int]  # the shortest and the longest call
    metric: list[float] | None = None  # the user's score of the original and of the compiled model

    @property
    def label_free_drop(self) -> float:
        return max(value for measures in self.outputs.values() for value in measures.values())

    @property
    def is_exact(self) -> bool:
        """Whether the difference is only that between two ways of computing in float32."""
        errors = (
            measures.get("relative error", measures.get("KL divergence", 0)) for measures in self.outputs.values()
        )
        return all(error <= EXACT_DROP for error in errors)

    def __str__(self) -> str:
        budget = "no budget" if self.max_drop is None else f"budget {self.max_drop:.2%}"
        lengths = f" of length {self.lengths[0]} to {self.lengths[1]}" if self.lengths else ""
        basis = f"on {self.rows} rows{lengths}"
        if self.metric:
            basis = f"of the metric: {self.metric[0]:.4f} before, {self.metric[1]:.4f} after"
        return f"drop {self.drop:.3%} ({budget}) {basis}"


@dataclass(frozen=True)
class Speed:
    """One pass over the rows that quality was measured on. A guide; `benchmarks/` measures with care."""

    original_seconds: float
    seconds: float
    threads: int
    processor: str
    instruction_set: str

    def describe(self, rows: int) -> str:
        pace = f"{1e3 * self.seconds / rows:.3g} ms a row ({self.instruction_set}, threads: {self.threads})"
        return f"{self.original_seconds / self.seconds:.1f}x PyTorch, {pace}"


@dataclass(frozen=True)
class Report:
    recipe: list[dict[str, Any]]  # give it as `passes` to build the same model
    layers: dict[str, list[int]]  # for each rewrite, how many layers got it, of how many
    notes: list[str]  # what was left alone, and why
    quality: Quality
    speed: Speed | None  # None if the machine that built the model cannot run it
    original_bytes: int
    bytes: int
    warnings: list[str] = field(default_factory=list)  # what a user must act on
    views: dict[str, dict[str, Any]] = field(default_factory=dict)  # by pass: see `graphopt.views`

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Report":
        speed = data["speed"] and Speed(**data["speed"])
        return cls(**{**data, "quality": Quality(**data["quality"]), "speed": speed})

    def __str__(self) -> str:
        quality, speed = self.quality, self.speed
        rows = [
            ("speed", speed.describe(quality.rows) if speed else "not measured"),
            ("size", f"{self.bytes / 1e6:.1f} MB of weights, from {self.original_bytes / 1e6:.1f} MB"),
            ("quality", str(quality)),
        ]
        shown = [row for name, view in self.views.items() for row in view_rows(name, view)]
        return table(rows + layer_rows(self.layers, self.notes) + shown + [("warning", x) for x in self.warnings])


@dataclass(frozen=True)
class Export:
    """What `export_onnx` wrote and measured."""

    path: str
    bytes: int
    form: str
    quality: Quality
    against: str  # what the quality is measured against
    notes: list[str]

    def __str__(self) -> str:
        rows = [
            ("exported", f"{self.path}, {self.bytes / 1e6:.1f} MB, {self.form}"),
            ("quality", f"{self.quality}, against {self.against}"),
        ]
        return table(rows + [("note", note) for note in self.notes])


def layer_rows(layers: dict[str, list[int]], notes: list[str]) -> list[tuple[str, str]]:
    counts = "; ".join(f"{name} {done} of {total}" for name, (done, total) in layers.items() if total)
    return [("layers", counts), *(("left alone", note) for note in notes)]


def table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{name:<11}{text}" for name, text in rows if text)
