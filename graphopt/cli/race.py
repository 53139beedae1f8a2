"""From the names and the data that `graphopt compare` is given to the arguments of `graphopt.compare`."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import graphopt
from graphopt.cli.batches import TextEncoder, is_text, other_batches
from graphopt.cli.labels import Metric, label_names, labelled, metric_on
from graphopt.cli.progress import stages
from graphopt.cli.sources import Source, open_model, open_tokenizer
from graphopt.cli.task import LONGEST_SAMPLE, encoder_for, shuffled_rows, text_calls
from graphopt.comparing.api import STAGES, compare, unique
from graphopt.comparing.calls import ROWS
from graphopt.comparing.results import Comparison
from graphopt.errors import DataError
from graphopt.runtime.folder import MANIFEST
from graphopt.runtime.model import Model

Opened = list[Source | Model]  # an ONNX file has nothing to tell


def measure(options: argparse.Namespace) -> Comparison:
    with stages("reading the data", *STAGES) as show:
        show("reading the data")
        models: dict[str, Any] = {}
        for name in options.models:
            is_path = Path(name, MANIFEST).exists() or name.lower().endswith((".onnx", ".ort"))
            models[unique(name, list(models))] = name if is_path else functools.partial(_load, name, options)
        samples, metric = _samples(options)
        chosen = {name: getattr(options, name) for name in ("batch_sizes", "lengths", "threads", "rows", "seconds")}
        given = {name: value for name, value in chosen.items() if value is not None}
        return compare(models, samples, metric=metric, each_pass=options.each_pass, progress=show, **given)


def _load(name: str, options: argparse.Namespace) -> Any:
    return open_model(name, options.trust_remote_code).model


def _samples(options: argparse.Namespace) -> tuple[Any, Metric | None]:
    names, trust = dict.fromkeys(options.models), options.trust_remote_code
    opened: Opened = [
        graphopt.load(name, 1) if Path(name, MANIFEST).exists() else open_model(name, trust)
        for name in names
        if not name.lower().endswith((".onnx", ".ort"))
    ]
    files = {name: content for model in reversed(opened) for name, content in model.files.items()}
    files |= open_tokenizer(options.tokenizer, trust) if options.tokenizer else {}
    if options.data is not None and not is_text(options.data):
        return lambda size: (batch.inputs for batch in other_batches(options.data, files, size)), None
    if options.data is None and ("tokenizer.json" not in files or (options.lengths and not _share_words(opened))):
        return next((x.samples for x in opened if isinstance(x, Source) and x.samples is not None), None), None
    if "tokenizer.json" not in files:
        raise DataError("none of the models has a tokenizer to read text with; name one with --tokenizer")
    if not options.tokenizer and not _share_words(opened):
        raise DataError("the models have different tokenizers, so no text is the same input; give --lengths alone")
    rows, encode = shuffled_rows(options.data), _encoder(opened, files)
    kinds = {tuple(label_names(x.model if isinstance(x, Source) else x)) for x in opened}
    classes = list(kinds.pop()) if len(kinds) == 1 else []
    scored = [] if options.lengths else labelled(rows[: options.rows or ROWS], classes)
    return functools.partial(text_calls, rows, encode), metric_on(scored, classes, encode) if scored else None


def _share_words(opened: Opened) -> bool:
    rules = [json.loads(model.files["tokenizer.json"]) for model in opened if "tokenizer.json" in model.files]
    return all(x["model"].get("vocab") == rules[0]["model"].get("vocab") for x in rules)


def _encoder(opened: Opened, files: dict[str, bytes]) -> TextEncoder:
    """That of the model which takes the shortest texts. A folder may take more than its tokenizer states."""
    stated = min(json.loads(files["tokenizer_config.json"]).get("model_max_length", 512), LONGEST_SAMPLE)
    encoders = []
    for model in opened:
        model.files |= files
        if isinstance(model, Source):
            encoders.append(encoder_for(model, stated))
        else:
            encoders.append(TextEncoder.for_model(model, True, LONGEST_SAMPLE))
    return min(encoders or [TextEncoder(files, stated, True, has_decoder=False)], key=lambda encoder: encoder.longest)
