"""graphopt run"""

import argparse
import itertools
import json
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import orjson

import graphopt
from graphopt.cli.batches import Batch, TextEncoder, is_text, other_batches
from graphopt.cli.progress import progress_bar
from graphopt.cli.rows import read_rows
from graphopt.cli.writing import Writer, options_of
from graphopt.errors import DataError, OptionError, UnsupportedError
from graphopt.runtime.generating import roles
from graphopt.runtime.model import Model

Rows = Iterable[dict[str, Any]]


def main(options: argparse.Namespace) -> None:
    model = graphopt.load(options.folder, options.threads)
    os.environ.setdefault("RAYON_NUM_THREADS", str(1 + model.threads // 4))  # the tokenizer's, which work beside them
    limits = model.signature.limits
    size = min(options.batch_size, limits["batch"][1] if "batch" in limits else int(model.signature.inputs[0].shape[0]))
    settings, writes = options_of(options), roles.FILE in model.files and not options.logits
    if settings and options.logits:
        raise OptionError("--logits gives one forward pass, so it takes no option for generating")
    answer = Writer(model, settings) if writes or settings else _Describer(model)
    if is_text(options.data):
        encode = TextEncoder.for_model(model, options.truncate, prompts=writes)
        batches = map(encode, itertools.batched(read_rows(options.data), size))
    else:
        batches = other_batches(options.data, model.files, size)  # type: ignore[assignment]
    done = 0
    with progress_bar(shown=not sys.stdout.isatty()) as bar:
        task = bar.add_task("", total=None)
        for rows in _answered(answer, batches):
            lines = [orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE) for row in rows]
            sys.stdout.buffer.write(b"".join(lines))
            bar.update(task, description=f"{(done := done + len(lines)):,} rows")


def _answered(answer: Callable[[Batch], Rows], batches: Iterable[Batch]) -> Iterator[Rows]:
    """The model works on one batch while the next is read and the last is written."""
    waiting, fault = deque[Future[Rows]](), None
    with ThreadPoolExecutor(1) as worker:
        try:
            for batch in batches:
                waiting.append(worker.submit(answer, batch))
                if len(waiting) > 1:
                    yield waiting.popleft().result()
        except DataError as error:  # the batches before a bad row are still written
            fault = error
        yield from (future.result() for future in waiting)
    if fault:
        raise fault


class _Describer:
    """Gives each row its own results without their padding."""

    def __init__(self, model: Model) -> None:
        self.model, self.task = model, json.loads(model.files.get("labels.json", "{}"))
        self.names = np.array([] if self.task.get("problem") == "regression" else self.task.get("names", []), object)
        lengths = {entry.name: entry.shape[-1] for entry in model.signature.inputs if entry.shape}
        self.masks = {"length": "attention_mask", lengths.get("decoder_input_ids"): "decoder_attention_mask"}
        rows = model.signature.inputs[0].shape[0]
        if shared := [name for name, (_, shape) in model.outputs.items() if shape[:1] != [rows]]:
            raise UnsupportedError(f"the output {shared[0]} has no row for each input row; call the model from Python")

    def __call__(self, batch: Batch) -> Rows:
        """Runs the model now, and describes the rows as they are read."""
        return self._described(batch, self.model.runner.run(*self.model.signature.check(batch.inputs)))

    def _described(self, batch: Batch, results: list[np.ndarray]) -> Rows:
        columns = {name: self._unpadded(batch, name, result) for name, result in zip(self.model.outputs, results)}
        columns = ({"file": batch.files} if batch.files else {}) | self._labels(columns.get("logits")) | columns
        yield from (dict(zip(columns, row)) for row in zip(*columns.values()))

    def _unpadded(self, batch: Batch, name: str, rows: Any) -> Any:
        for axis, size in enumerate(self.model.outputs[name].shape[1:]):
            if (mask := batch.inputs.get(self.masks.get(size, ""))) is not None and mask.ndim == 2:
                rows = [row.compress(real, axis) for row, real in zip(rows, mask)]
        return rows

    def _labels(self, logits: Any) -> dict[str, Any]:
        if logits is None or len(names := self.names) < 2 or logits[0].shape[-1:] != names.shape:
            return {}
        if self.task["problem"] == "multi_label_classification":
            return {"labels": [names[row > 0].tolist() for row in logits]} if logits[0].ndim == 1 else {}
        if logits[0].ndim > 1:
            return {"labels": [names[row.argmax(-1)].tolist() for row in logits]}
        scores = 1 / np.exp(logits - np.max(logits, 1, keepdims=True)).sum(1)
        return {"label": names[np.argmax(logits, 1)].tolist(), "score": scores}
