"""The samples of a build, and the rows that score it."""

import inspect
import itertools
import json
import random
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

from graphopt.assets import model_assets
from graphopt.cli.batches import TextEncoder, is_text, other_batches
from graphopt.cli.labels import FEWEST_LABELS, Metric, label_names, labelled, metric_on, scorable, writing_metric
from graphopt.cli.progress import say
from graphopt.cli.rows import Row, read_rows
from graphopt.cli.sources import Source
from graphopt.errors import DataError
from graphopt.runtime.generating.speech import is_speech
from graphopt.runtime.model import Model

LONGEST_SAMPLE = 4096
_ROWS_READ = 100_000
_BATCH = 8
_SCORING_WORK = 8e11  # tokens times parameters, which bounds the time that scoring the original takes


def prepare(
    source: Source, data: Path | None, max_length: int | None, metric: str | None = None, extended: int | None = None
) -> tuple[Iterable[Any], Metric | None]:
    """`extended` is the length to which a pass extends the model."""
    if metric and not (data and is_text(data)):
        raise DataError(f"--metric {metric} needs --data with rows of text")
    if data is None and source.samples is not None:
        return source.samples, None
    if data is not None and not is_text(data):
        return (batch.inputs for batch in other_batches(data, source.files, _BATCH)), None
    if data is None and not _reads_text(source.files | model_assets(source.model)):
        raise DataError("this model does not read text, so it needs --data: a folder of images or .npz tensors")
    rows, names = shuffled_rows(data), label_names(source.model)
    encode = _encoder(source, extended) if extended else encoder_for(source, max_length or 2**31)
    if scored := scorable(rows, metric) if metric else labelled(rows, names):
        affordable = _SCORING_WORK / sum(parameter.numel() for parameter in source.model.parameters())
        usual_length = encode(scored[:64]).inputs["attention_mask"].sum(1).mean()
        fewest = 2 if metric == "perplexity" else FEWEST_LABELS  # every token counts towards that
        scored = scored[: int(min(max(affordable / usual_length, fewest), len(scored) * 3 // 4, 2000))]
    places = {row.place for row in scored}  # which no pass may fit to
    samples = text_calls((row for row in rows if row.place not in places), encode, _BATCH)
    if metric:
        return samples, writing_metric(metric, scored, encode)
    return samples, metric_on(scored, names, encode) if scored else None


def _reads_text(files: Mapping[str, bytes]) -> bool:
    return "tokenizer.json" in files and not is_speech(json.loads(files.get("generation_config.json", "{}")))


def samples_for(model: Model, data: Path | None) -> Iterable[Any] | None:
    """Calls to a saved model. None if there is no data and it does not read text."""
    if data is not None and not is_text(data):
        return (batch.inputs for batch in other_batches(data, model.files, _BATCH))
    if data is None and not _reads_text(model.files):
        return None
    return text_calls(shuffled_rows(data), TextEncoder.for_model(model, True, LONGEST_SAMPLE), _BATCH)


def text_calls(rows: Iterable[Row], encode: TextEncoder, size: int) -> Iterator[Any]:
    return (encode(chunk).inputs for chunk in itertools.batched(rows, size))


def shuffled_rows(data: Path | None) -> list[Row]:
    if data is None:
        say("no --data: using a small built-in set of model-written English texts. Your own give a surer result")
    with as_file(files("graphopt.cli") / "texts.txt") as built_in:
        rows = list(itertools.islice(read_rows(data or built_in), _ROWS_READ))
    random.Random(0).shuffle(rows)
    return rows


def encoder_for(source: Source, longest: int) -> TextEncoder:
    """It cuts texts to a safe length. Some models keep two positions for themselves."""
    positions = getattr(getattr(source.model, "config", None), "max_position_embeddings", 4098) - 2
    stated = json.loads(source.files.get("tokenizer_config.json", "{}")).get("model_max_length", positions)
    return _encoder(source, min(stated, positions, LONGEST_SAMPLE, longest))


def _encoder(source: Source, longest: int) -> TextEncoder:
    has_decoder = "decoder_input_ids" in inspect.signature(source.model.forward).parameters
    has_decoder &= not type(source.model).__name__.endswith(("Classification", "Answering"))  # these feed their own
    return TextEncoder(source.files | model_assets(source.model), longest, truncate=True, has_decoder=has_decoder)
