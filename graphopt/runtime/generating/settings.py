"""The options of `generate`: those of the call, over those of the checkpoint. They mean what Hugging Face's do."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from graphopt.errors import OptionError

MOST_BEAMS = 1024
# Hugging Face's other options, with the value at which each does nothing.
_UNSUPPORTED = {
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(
        [
            "max_time",
            "stop_strings",
            "top_h",
            "epsilon_cutoff",
            "eta_cutoff",
            "renormalize_logits",
            "remove_invalid_values",
            "sequence_bias",
            "exponential_decay_length_penalty",
            "token_healing",
            "watermarking_config",
            "output_attentions",
            "output_hidden_states",
            "output_scores",
            "output_logits",
            "return_dict_in_generate",
            "encoder_no_repeat_ngram_size",
            "penalty_alpha",
            "dola_layers",
            "diversity_penalty",
            "constraints",
            "force_words_ids",
            "return_timestamps",
            "logits_processor",
            "stopping_criteria",
            "prefix_allowed_tokens_fn",
            "assistant_model",
            "prompt_lookup_num_tokens",
            "no_speech_threshold",
            "logprob_threshold",
            "compression_ratio_threshold",
            "prompt_ids",
        ],
        0,
    ),
}
_IDLE = ("use_cache", "cache_implementation", "cache_config", "disable_compile", "compile_config", "synced_gpus")


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    do_sample: bool = False
    seed: int | None = None
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: Any = ()
    # Each of these becomes a list of ids.
    eos_token_id: Any = ()
    pad_token_id: Any = ()
    bos_token_id: Any = ()
    decoder_start_token_id: Any = ()
    forced_bos_token_id: Any = ()
    forced_eos_token_id: Any = ()
    suppress_tokens: Any = ()
    begin_suppress_tokens: Any = ()
    # For speech.
    language: Any = None
    task: str | None = None

    @classmethod
    def take(cls, config: Mapping[str, Any], call: dict[str, Any], vocabulary: int) -> "Settings":
        """Removes the options from `call`, which leaves the model's inputs."""
        own = call.pop("generation_config", None) or {}
        own = own.to_diff_dict() if hasattr(own, "to_diff_dict") else own
        given = {name: call.pop(name) for name in list(call) if name in _NAMES or name in (*_UNSUPPORTED, *_IDLE)}
        options = {**config, **own, **given}
        for name in options.keys() & _UNSUPPORTED.keys():
            if (value := options[name]) is not None and value not in (_UNSUPPORTED[name], []):
                cure = "leave it out" if name in given else f"the generation config sets it, so pass {name}=None"
                raise OptionError(f"generate does not support {name}; {cure}")
        if "top_k" in given and given["top_k"] is None:
            options["top_k"] = 0
        if given.get("max_length") is not None and given.get("max_new_tokens") is None:
            options.pop("max_new_tokens", None)
        options = {name: x for name, x in options.items() if name in _NAMES and x is not None}
        options |= {name: _ids(name, x, vocabulary) for name, x in options.items() if name.endswith(_LISTS)}
        words = options.get("bad_words_ids", ())
        words = words if isinstance(words, list | tuple) else [None]
        options["bad_words_ids"] = [_ids("bad_words_ids", word, vocabulary) for word in words]
        return cls(**options)

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "max_length", "num_beams", "num_return_sequences"):
            self._check(name, "a whole number from 1", lambda x: x >= 1, is_whole=True)
        for name in ("min_new_tokens", "min_length", "seed", "top_k", "no_repeat_ngram_size"):
            self._check(name, "a whole number from 0", lambda x: x >= 0, is_whole=True)
        for name in ("repetition_penalty", *["temperature"] * bool(self.do_sample)):
            self._check(name, "a number above 0", lambda x: 0 < x < math.inf)
        for name in ("top_p", "min_p"):
            self._check(name, "a share from 0 to 1", lambda x: 0 <= x <= 1)
        self._check("length_penalty", "a number from -50 to 50", lambda x: abs(x) <= 50)
        refusals = {
            "early_stopping is True, False or 'never'": self.early_stopping not in (True, False, "never"),
            "generate does not support do_sample with num_beams above 1": self.do_sample and self.num_beams > 1,
            f"num_beams and num_return_sequences are {MOST_BEAMS} at most": self.breadth > MOST_BEAMS,
            "num_return_sequences needs as many beams, or do_sample": (
                self.num_return_sequences > self.num_beams and not self.do_sample
            ),
        }
        if reason := next((reason for reason, applies in refusals.items() if applies), None):
            raise OptionError(reason)

    def _check(self, name: str, wording: str, holds: Callable[[Any], bool], is_whole: bool = False) -> None:
        value = getattr(self, name)
        if value is not None and not (hasattr(value, "__index__" if is_whole else "__float__") and holds(value)):
            raise OptionError(f"{name} is {wording}, not {value!r}")

    @property
    def breadth(self) -> int:
        """The rows that one prompt becomes."""
        return max(self.num_beams, self.num_return_sequences)

    @property
    def padding(self) -> int:
        return [*self.pad_token_id, *self.eos_token_id, 0][0]


_NAMES = {field.name for field in dataclasses.fields(Settings)}
_LISTS = ("_token_id", "suppress_tokens")


def _ids(name: str, value: Any, vocabulary: int) -> list[int]:
    """An id past the vocabulary, as small models' configs have, is one that is never written."""
    value = value.tolist() if hasattr(value, "tolist") else value
    ids = list(value) if isinstance(value, list | tuple) else [value]
    if not all(hasattr(x, "__index__") for x in ids) or (name == "bad_words_ids" and not ids):
        raise OptionError(f"{name} holds token ids, not {value!r}")
    if name.startswith(("forced", "bad", "decoder")) and not all(0 <= x < vocabulary for x in ids):
        raise OptionError(f"{name} holds {value}, but the model writes 0 to {vocabulary - 1}")
    return [int(x) for x in ids if 0 <= x < vocabulary or name == "pad_token_id"]
