"""What a Hugging Face model needs around it, as files for its folder. None of them names a path."""

import json
from importlib import import_module
from typing import Any

from graphopt.errors import OptionError


def to_bytes(data: Any) -> bytes:
    return json.dumps(data).encode()


def model_assets(model: Any) -> dict[str, bytes]:
    files = {}
    config = getattr(model, "config", None)
    if (names := getattr(config, "id2label", None)) and "Classification" in type(model).__name__:
        labels = [names[number] for number in sorted(names)]
        files["labels.json"] = to_bytes({"names": labels, "problem": getattr(config, "problem_type", None)})
    if hasattr(generation := getattr(model, "generation_config", None), "to_json_string"):
        settings = json.loads(generation.to_json_string())  # type: ignore[union-attr]
        if "lang_to_id" in settings:  # so that a language can be given by its name
            settings["language_codes"] = import_module(
                "transformers.models.whisper.tokenization_whisper"
            ).TO_LANGUAGE_CODE
        files["generation_config.json"] = to_bytes(settings)
    return files


def tokenizer_assets(tokenizer: Any) -> dict[str, bytes]:
    """Files that both the `tokenizers` library and `AutoTokenizer` open."""
    if tokenizer is None:
        return {}
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise OptionError(f"the tokenizer must be one of Hugging Face's fast ones, not {type(tokenizer).__name__}")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{name: getattr(tokenizer, name) for name in ("model_max_length", "model_input_names", "padding_side")},
        **{name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
    }
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    return {"tokenizer.json": to_bytes(rules), "tokenizer_config.json": to_bytes(config)}
