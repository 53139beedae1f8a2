"""A task's own score, where the data has labels or targets that the model predicts."""

import itertools
import json
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphopt import metrics
from graphopt.assets import model_assets
from graphopt.cli.batches import TextEncoder
from graphopt.cli.progress import say
from graphopt.cli.rows import Row
from graphopt.errors import DataError, OptionError
from graphopt.runtime.model import Model

Metric = Callable[[Any], float]
FEWEST_LABELS = 200  # with fewer, one changed answer is most of a budget
_TRUTH = {"false": "0", "true": "1"}


def label_names(model: torch.nn.Module | Model) -> list[str]:
    """Empty unless the model predicts one label, or one number, a row."""
    if isinstance(model, Model):
        files, is_by_row = model.files, "logits" in model.outputs and len(model.outputs["logits"].shape) == 2
    else:
        files, is_by_row = model_assets(model), "SequenceClassification" in type(model).__name__
    task = json.loads(files.get("labels.json", "{}"))
    return task["names"] if task and is_by_row and task["problem"] != "multi_label_classification" else []


def labelled(rows: list[Row], names: list[str]) -> list[Row]:
    """The rows that have a label, with it as a number. Empty if they cannot give a score."""
    if not (rows := [row for row in rows if row.label is not None]):
        return []
    if not names:
        say("the model does not predict one label a row, so quality is measured without the labels")
        return []
    rows = [row._replace(label=_number(row, names)) for row in rows]
    if all(row.label >= 0 or row.label == -1 for row in rows):  # -1 hides a label, unless the scale goes below zero
        rows = [row for row in rows if row.label != -1]
    if len(rows) < FEWEST_LABELS or len({row.label for row in rows}) == 1:
        say(f"a score needs {FEWEST_LABELS} labelled rows and two labels, so quality is measured without the labels")
        return []
    return rows


def metric_on(rows: list[Row], names: list[str], encode: TextEncoder) -> Metric:
    rows = sorted(rows, key=lambda row: len(row.text) + len(row.text_pair or ""))
    calls = [
        {name: torch.from_numpy(x) for name, x in encode(chunk).inputs.items()} for chunk in itertools.batched(rows, 16)
    ]
    truth, is_regression = np.array([row.label for row in rows]), len(names) == 1
    say(f"quality is {'correlation' if is_regression else 'accuracy'} over {len(rows)} labelled rows")

    def metric(model: Any) -> float:
        outputs = [x if torch.is_tensor(x) else x[0] for x in (model(**call) for call in calls)]
        if any(x.shape[1:] != (len(names),) for x in outputs):
            raise DataError(f"the labels need {len(names)} scores a row, and the model gives {list(outputs[0].shape)}")
        logits = torch.cat(outputs).float().numpy()
        return float(np.corrcoef(logits[:, 0], truth)[0, 1] if is_regression else np.mean(logits.argmax(1) == truth))

    return metric


def scorable(rows: list[Row], metric: str) -> list[Row]:
    rows, fewest = ([row for row in rows if row.target], FEWEST_LABELS) if metric == "bleu" else (rows, 4)
    if len(rows) < fewest:
        raise DataError(
            f"--metric {metric} needs {fewest} rows{' with a target' * (metric == 'bleu')}, not {len(rows)}"
        )
    return rows


def writing_metric(name: str, rows: list[Row], encode: TextEncoder) -> Metric:
    rows = sorted(rows, key=lambda row: len(row.text))
    calls = [encode(chunk).inputs for chunk in itertools.batched(rows, 32 if name == "bleu" else 2)]
    say(f"quality is {name} over {len(rows)} rows")
    if name == "perplexity":
        return metrics.perplexity(calls)
    if "decoder_input_ids" not in calls[0]:
        raise OptionError("--metric bleu is for an encoder-decoder model; use perplexity")
    prompts = [{name: x for name, x in call.items() if not name.startswith("decoder_")} for call in calls]
    return metrics.bleu(encode.tokenizer, prompts, [str(row.target) for row in rows])


def _number(row: Row, names: list[str]) -> float:
    text, is_regression = str(row.label).strip(), len(names) == 1
    if not is_regression and text.casefold() in (folded := [name.casefold() for name in names]):
        return folded.index(text.casefold())
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise DataError(f"{row.place}: the comma in the label {text!r} may mark decimals or thousands; write 1234.5")
    try:
        number = float(_TRUTH.get(text.casefold(), text).replace(",", "."))
    except ValueError:
        number = math.nan
    if not (math.isfinite(number) if is_regression else number in range(-1, len(names))):
        wanted = "a number such as 3.5" if is_regression else f"0 to {len(names) - 1}, or one of {', '.join(names[:9])}"
        raise DataError(f"{row.place}: the label is {text!r}, but must be {wanted}")
    return number
