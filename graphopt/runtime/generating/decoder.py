"""`generate`: from a caller's prompts and options to sequences, laid out as Hugging Face lays them out."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphopt.errors import InputError, OptionError, UnsupportedError
from graphopt.runtime.formulas import formulas
from graphopt.runtime.generating import speech
from graphopt.runtime.generating.roles import FILE, Roles
from graphopt.runtime.generating.rules import ABSENT, Rules
from graphopt.runtime.generating.searches import beam_search, one_by_one
from graphopt.runtime.generating.sessions import Cached, Caches, Prompts, Recomputing, Session
from graphopt.runtime.generating.settings import Settings
from graphopt.runtime.runner import Runner
from graphopt.runtime.signature import Input, Signature, is_torch

_USUAL_NEW_TOKENS = 20
_CHECKED, _GROSS = 3, 0.25  # tokens, and a relative error


class Decoder:
    def __init__(self, files: Mapping[str, bytes], signature: Signature, runner: Runner) -> None:
        if FILE not in files:
            raise UnsupportedError(
                "this model does not generate, as no output scores the next token from the earlier ones alone. "
                "Optimise one with a language-model head; an encoder-decoder needs decoder_input_ids in its samples. "
                "A folder from before graphopt 0.4 must be built again"
            )
        self.signature, self.runner, self.roles = signature, runner, Roles.from_json(json.loads(files[FILE]))
        self.config = json.loads(files.get("generation_config.json", "{}"))
        self._ids = signature.input(self.roles.ids)
        self.vocabulary, length = self._ids.below or 0, self._ids.shape[1]
        self.longest = signature.limits[length][1] if isinstance(length, str) else length
        self.has_encoder = self.roles.ids.startswith("decoder") or signature.inputs[0].name not in self.roles.by_token
        self._mask = self.roles.masks[0] if self.roles.masks else "decoder_" * self.has_encoder + "attention_mask"
        self._caches = self.roles.pools and Caches(runner, self.roles.pools)
        if self._caches and runner.check_inputs:
            self._check(runner.check_inputs)

    def _check(self, inputs: Mapping[str, np.ndarray]) -> None:
        """A runner that checks its forward pass at loading has its steps held to that. This looks for gross faults."""
        first = Prompts(self.signature, self.roles, inputs, np.ones(inputs[self.roles.ids].shape, bool)).cut(_CHECKED)
        wanted = self.runner.run(*(call := first.checked()))[self.roles.scores]
        if not np.linalg.norm(np.stack([*self.forced(call[0])], 1) - wanted) <= _GROSS * np.linalg.norm(wanted):
            raise UnsupportedError(
                f"on this {self.runner.processor}, decoding does not give the forward pass's scores, so it is refused. "
                "Build the model again, or for the CPU, and report this"
            )

    def generate(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        settings, streamer = Settings.take(self.config, kwargs, self.vocabulary), kwargs.pop("streamer", None)
        if streamer is not None and settings.num_beams > 1:
            raise OptionError("a streamer cannot follow a beam search, whose best sequence is known only at its end")
        given = self.signature.named([kwargs.pop("inputs")] if "inputs" in kwargs else args, kwargs)
        like = next(filter(is_torch, given.values()), None)
        if settings.do_sample and settings.seed is None and like is not None:  # so that `torch.manual_seed` holds
            settings = dataclasses.replace(settings, seed=int(sys.modules["torch"].randint(2**62, ())))
        to_caller: Any = np.asarray if like is None else sys.modules["torch"].from_numpy
        try:
            sequences = self._sequences(given, settings, streamer and (lambda x: streamer.put(to_caller(x))))
        finally:
            if streamer is not None:
                streamer.end()
        return sequences if like is None else to_caller(sequences).to(like.device)

    def _sequences(self, given: dict[str, Any], settings: Settings, listener: Any) -> np.ndarray:
        is_told = speech.is_speech(self.config) and self.roles.ids not in given
        ids, real, prompts = self.prompts(given, settings)
        told = speech.instructions(self.config, settings, len(ids)) if is_told else []
        if not is_told and (settings.language or settings.task):
            raise OptionError("language and task are for a speech model that is given no decoder_input_ids")
        first = ids.shape[1] + len(told)
        new = self._new_tokens(settings, first, int(prompts.lengths.max()) + len(told), is_told)
        history = np.where(real, ids, ABSENT)[np.arange(len(ids))[:, None], real.argsort(axis=1, stable=True)]
        with self.session(prompts, len(ids) * (len(told) + settings.breadth * new)) as session:
            for tokens in told:
                tokens = np.array(tokens)[session.scores[:, tokens].argmax(1)] if isinstance(tokens, list) else tokens
                history = np.column_stack([history, tokens])
                session.advance(tokens)
            before = (history if is_told else ids).repeat(settings.num_return_sequences, 0)
            if listener:
                listener(before)
            rules = Rules(settings, first, first + new)
            if settings.num_beams > 1:
                written = beam_search(session, history, rules)
            else:
                written = one_by_one(session, history, rules, listener)
        if speech.is_speech(self.config):  # a transcript has neither the instructions nor its end
            return _padded([x[:-1] if x[-1] in settings.eos_token_id else x for x in written], settings.padding)
        is_ended = settings.num_beams > 1 and not settings.padding and settings.eos_token_id  # as Hugging Face pads
        return np.hstack([before, _padded(written, settings.eos_token_id[0] if is_ended else settings.padding)])

    def prompts(self, given: dict[str, Any], settings: Settings) -> tuple[np.ndarray, np.ndarray, Prompts]:
        """The tokens as the result repeats them, which of them are real, and the call."""
        mask, known = given.pop(self._mask, None), {entry.name: entry for entry in self.signature.inputs}
        given |= {name: known[name].convert(x) for name, x in given.items() if name in known}
        needed = next((x for x in known if self.has_encoder and x not in self.roles.by_token), self.roles.ids)
        if needed not in given:
            raise InputError(f"{needed} is missing")
        real = None if mask is None else Input(self._mask, "int64", self._ids.shape).convert(mask) != 0
        if self.has_encoder:
            real = self._add_start(given, real, settings, len(given[needed]))
            if "attention_mask" in known and "attention_mask" not in given and "input_ids" in given:
                given["attention_mask"] = _unpadded(given["input_ids"], settings)
        ids = given[self.roles.ids]
        real = _unpadded(ids, settings) if real is None else real
        if real.shape != ids.shape:
            raise InputError(f"{self._mask} has the shape {list(real.shape)}, and {self.roles.ids} {list(ids.shape)}")
        if not real.any(1).all():
            raise InputError(f"row {real.any(1).argmin()} has no token to go on from: its {self._mask} is all zeros")
        return ids, real, Prompts(self.signature, self.roles, given, real)

    def _add_start(self, given: dict[str, Any], real: np.ndarray | None, settings: Settings, rows: int) -> np.ndarray:
        ids = given.setdefault(self.roles.ids, np.empty((rows, 0), np.int64))
        real = np.ones(ids.shape, bool) if real is None else real
        starts = settings.decoder_start_token_id or settings.bos_token_id
        if ids.size and (not starts or speech.is_speech(self.config) or np.isin(ids[:, 0], starts).any()):
            return real
        if len(starts) not in (1, rows):
            raise OptionError(f"give decoder_start_token_id, as one id or one for each row, or give {self.roles.ids}")
        given[self.roles.ids] = np.column_stack([np.broadcast_to(starts, len(ids)), ids])
        return np.column_stack([np.ones(len(real), bool), real])

    def _new_tokens(self, settings: Settings, first: int, longest_prompt: int, is_told: bool) -> int:
        room = self.longest - longest_prompt  # the last token is never read, so one more would do
        if room < 0 or (settings.max_new_tokens or 0) > room + 1:
            cure = f"set max_new_tokens to {room + 1} or fewer" if room >= 0 else "shorten it"
            raise InputError(f"a prompt has {longest_prompt} tokens, and the model takes {self.longest}; {cure}")
        if settings.max_new_tokens:
            return settings.max_new_tokens
        wanted = settings.max_length - first * (not is_told) if settings.max_length else _USUAL_NEW_TOKENS
        if wanted < 1:
            raise InputError(f"the prompts have {first} tokens, and max_length is no more; set max_new_tokens")
        return max(min(wanted, room), 1)

    @contextlib.contextmanager
    def session(self, prompts: Prompts, new_entries: int) -> Iterator[Session]:
        if not self._caches:
            yield Recomputing(self.runner, prompts)
            return
        inputs, sizes = call = prompts.checked()
        sources = formulas([self.roles.source_tokens])(sizes)[0]
        with self._caches.lend(math.prod(inputs[self.roles.ids].shape) + new_entries, sources) as cache:
            yield Cached(self.runner, cache, prompts, call, self.longest)

    def forced(self, inputs: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
        """The scores after each position of these unpadded rows, as generating would compute them."""
        ids = inputs[self.roles.ids]
        first = Prompts(self.signature, self.roles, inputs, np.ones(ids.shape, bool)).cut(1)
        with self.session(first, ids.size) as session:
            yield session.scores.copy()
            for tokens in ids.T[1:]:
                yield session.advance(tokens).copy()


def _unpadded(ids: np.ndarray, settings: Settings) -> np.ndarray:
    """For a call without a mask. A padding id that also ends sequences is taken for a real token."""
    is_telling = settings.pad_token_id and settings.padding not in settings.eos_token_id
    return ids != settings.padding if is_telling else np.ones(ids.shape, bool)


def _padded(sequences: list[np.ndarray], fill: int) -> np.ndarray:
    result = np.full((len(sequences), max(map(len, sequences))), fill, np.int64)
    for row, sequence in zip(result, sequences):
        row[: len(sequence)] = sequence
    return result
