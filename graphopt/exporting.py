"""`export_onnx`: writes a form of a model's graph, and keeps the file only once it has run and held the budget."""

import dataclasses
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from graphopt import probes
from graphopt.assets import to_bytes
from graphopt.backends.onnx.convolutions import convolutional
from graphopt.backends.onnx.form import Form
from graphopt.backends.onnx.guards import conditions_of
from graphopt.backends.onnx.retreats import Version, versions
from graphopt.backends.onnx.translate import settle_weights, translate
from graphopt.backends.primitives import is_integer
from graphopt.drafts import check_file, draft_of
from graphopt.errors import GraphError, QualityError
from graphopt.exporting_past import check_past, models_with_past
from graphopt.ir import Graph
from graphopt.quality import Judge
from graphopt.report import Export, Quality, Report
from graphopt.runtime.generating import roles
from graphopt.runtime.model import Model
from graphopt.runtime.onnx import CPU, CUDA, FileRunner, is_available
from graphopt.runtime.outputs import exported_names

_PLAIN = "without_past.onnx"  # is judged, and then the files with a past are held to it
_LARGEST_FILE = 2**31 - 2**26  # of weights; protobuf's limit is 2 GiB for the whole


def export_onnx(
    model: Model,
    path: str | os.PathLike[str],
    provider: str,
    standard_ops: bool,
    samples: Iterable[Any] | None,
    with_past: bool,
) -> Export:
    form, files = Form(provider, bool(standard_ops)), dict(model.files)
    place = check_file(Path(path, _PLAIN) if with_past else path)
    if with_past or roles.FILE in files:  # so that a metric can generate with the plain file, which keeps no cache
        files[roles.FILE] = to_bytes(dataclasses.replace(model.decoder.roles, pools=None).to_json())
    evidence = model.evidence if samples is None else None
    judge, fitting = evidence or probes.own_evidence(model, samples)
    is_own, is_synthetic = not evidence, not evidence and samples is None
    runs_on = CUDA if provider != "cpu" and is_available(CUDA) else CPU
    names = exported_names(model.outputs, [entry.name for entry in model.signature.inputs])
    faults: list[Exception] = []
    with draft_of(place) as draft:
        for version in versions(model.graph, form, fitting, is_synthetic):
            _write(translate(version.graph, names, version.form, conditions_of(model.signature))[0], draft)
            written = Model(files, FileRunner(draft, runs_on, model.threads))
            quality, fault = _try(model, version, written, judge, is_own)
            if not fault:
                drafts = [draft]
                if with_past:
                    models = models_with_past(version, model.decoder.roles)
                    drafts = [_write(part, draft.with_name(name)) for name, part in models.items()]
                    drop = quality.label_free_drop + model.report.quality.label_free_drop * is_own
                    check_past(drafts, written, judge.samples, drop, runs_on)
                size = sum(_publish(x, place.with_name(x.name)) for x in drafts)
                against = "the saved model" if is_own else "the original"
                notes = _notes(model.graph, version, is_synthetic, runs_on)
                return Export(str(path), size, form.describe(), quality, against, notes)
            faults.append(fault)
    raise faults[-1]


def _try(
    model: Model, version: Version, written: Model, judge: Judge, is_own: bool
) -> tuple[Quality, Exception | None]:
    quality = judge(written, model.report.quality.max_drop)
    drop, is_at_home = None if version.is_exact else quality.label_free_drop, version.form.is_for_onnxruntime_cpu
    fault = _over_budget(quality, model.report, version, is_own)
    return quality, fault or probes.fault_at_other_sizes(written, model.graph, judge.samples, drop, is_at_home)


def _data_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _write(model: ir.Model, path: Path) -> Path:
    settle_weights(model)
    is_large = sum(x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value) > _LARGEST_FILE
    _data_of(path).unlink(missing_ok=True)
    ir.save(model, path, format="protobuf", external_data=_data_of(path).name if is_large else None)
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise GraphError(f"the ONNX form is malformed: {error}") from error
    return path


def _publish(draft: Path, path: Path) -> int:
    """Gives its bytes."""
    size = sum(file.stat().st_size for file in (draft, _data_of(draft)) if file.exists())
    if _data_of(draft).exists():
        path.unlink(missing_ok=True)  # so that an old graph never stands beside new weights
        _data_of(draft).replace(_data_of(path))
    draft.replace(path)
    return size


def _over_budget(found: Quality, report: Report, version: Version, is_own: bool) -> Exception | None:
    """If `is_own`, the file was compared with the model and not the original, and has what the model left."""
    if version.is_exact and not report.recipe:
        return None if found.is_exact else GraphError(f"in float32 the file differs from the model: {found.outputs}")
    built = report.quality
    allowed = whole = math.inf if built.max_drop is None else built.max_drop
    if is_own and version.is_exact:  # it rounds less than the model, and so differs by the model's own error
        allowed = max(whole, 2 * built.label_free_drop)
    elif is_own:
        allowed = whole - max(built.drop, 0)
    cheap = version.budget_share * whole + (built.label_free_drop if is_own else 0)
    is_cheap = version.budget_share == 1 or found.label_free_drop <= cheap
    if found.drop <= allowed and is_cheap and math.isfinite(found.drop):
        return None
    return QualityError(f"the ONNX file's drop is {found.drop:.3g}, over the budget, even with no input rounded")


def _notes(graph: Graph, version: Version, is_synthetic: bool, runs_on: str) -> list[str]:
    notes = [version.note] if version.note else []
    if (count := sum(map(is_integer, convolutional(graph)))) and version.form.provider != "cuda":
        notes.append(f"{count} int8 convolutions compute in float32, as ONNX has no fast form of them")
    if is_synthetic:
        notes.append("checked on random inputs; real samples give a surer result")
    if version.form.provider != "cpu":
        where = "the CPU provider, and not on a GPU" if runs_on == CPU else "the CUDA provider"
        notes.append(f"run on {where}")
    return notes
