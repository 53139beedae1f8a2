"""What `graphopt run` does with a model that generates: it translates or completes each row."""

import argparse
import itertools
import json
from typing import Any

import numpy as np

from graphopt.cli.batches import Batch, tokenizer_in
from graphopt.errors import OptionError
from graphopt.runtime.generating import speech
from graphopt.runtime.generating.settings import Settings
from graphopt.runtime.model import Model

_USUAL_NEW_TOKENS = 256  # `generate`'s own 20 would cut most sentences short


def options_of(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: x for name in ("max_new_tokens", "num_beams") if (x := getattr(arguments, name))}
    for name, _, text in (setting.partition("=") for setting in arguments.generate):
        try:
            value = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        except ValueError:
            value = text
        options[name.strip().replace("-", "_")] = value
    return options


class Writer:
    def __init__(self, model: Model, options: dict[str, Any]) -> None:
        self._model, self._decoder, self._options, self._calls = model, model.decoder, options, itertools.count()
        self._settings = Settings.take(self._decoder.config, rest := dict(options), self._decoder.vocabulary)
        if rest or self._settings.num_return_sequences > 1:
            raise OptionError(f"run has no option {next(iter(rest), 'num_return_sequences')} for generate")
        self._tokenizer = tokenizer_in(model.files) if "tokenizer.json" in model.files else None
        self._is_speech = speech.is_speech(self._decoder.config)

    def __call__(self, batch: Batch) -> list[dict[str, Any]]:
        decoder, settings = self._decoder, self._settings
        inputs = {name: x for name, x in batch.inputs.items() if not name.startswith("decoder_")}
        options = self._options | ({} if settings.seed is None else {"seed": settings.seed + next(self._calls)})
        if decoder.has_encoder:
            first, prompts = int(not self._is_speech), [np.empty(0, int)] * len(next(iter(inputs.values())))
        else:
            ids = inputs[decoder.roles.ids]
            first, prompts = ids.shape[1], [*map(np.compress, inputs.get("attention_mask", np.ones_like(ids)), ids)]
        if not (settings.max_new_tokens or "max_length" in options or (settings.max_length and decoder.has_encoder)):
            options["max_new_tokens"] = min(_USUAL_NEW_TOKENS, decoder.longest + 1 - max(first, 4 * self._is_speech))
        rows = map(self._row, prompts, self._model.generate(**inputs, **options)[:, first:])
        return [{"file": file} | row for file, row in zip(batch.files, rows)] if batch.files else list(rows)

    def _row(self, prompt: np.ndarray, new: np.ndarray) -> dict[str, Any]:
        ends = np.flatnonzero(np.isin(new, self._settings.eos_token_id))
        tokens, ended = (
            new[: ends[0] if len(ends) else None].tolist(),
            {} if self._is_speech else {"ended": len(ends) > 0},
        )
        if not self._tokenizer:
            return {"tokens": tokens, **ended}
        start, whole = self._tokenizer.decode_batch(
            [prompt.tolist(), [*prompt.tolist(), *tokens]]
        )  # for the first space
        return {"text": whole[len(start) :] if whole.startswith(start) else self._tokenizer.decode(tokens), **ended}
