"""The tokens that tell a speech model its language and its task. Its generation config lists them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphopt.errors import OptionError
from graphopt.runtime.generating.settings import Settings


def is_speech(config: Mapping[str, Any]) -> bool:
    return "no_timestamps_token_id" in config


def instructions(config: Mapping[str, Any], settings: Settings, rows: int) -> list[np.ndarray | list[int]]:
    """What follows the first token: each row's token, or a list from which the model is to choose."""
    languages, tasks = config.get("lang_to_id") or {}, config.get("task_to_id") or {}
    tokens: list[Any]
    if settings.language is None and settings.task is None:
        tokens = [token for _, token in config.get("forced_decoder_ids") or ()]
    elif not languages:
        raise OptionError("this model's generation config lists no languages, so it takes no language and no task")
    elif (task := settings.task or "transcribe") not in tasks:
        raise OptionError(f"task is one of {', '.join(tasks)}, not {task!r}")
    else:
        tokens = [settings.language and _language_ids(settings.language, config, rows), tasks[task]]
    if tokens[-1:] != [config["no_timestamps_token_id"]]:
        tokens = [*(tokens or [None] * bool(languages)), config["no_timestamps_token_id"]]
    return [sorted(languages.values()) if token is None else np.full(rows, token) for token in tokens]


def _language_ids(language: Any, config: Mapping[str, Any], rows: int) -> list[int]:
    ids = {token.strip("<|>"): number for token, number in config["lang_to_id"].items()}
    names = [
        str(x).lower().strip("<|>") for x in (language if isinstance(language, list | tuple) else [language] * rows)
    ]
    codes = [config.get("language_codes", {}).get(name, name) for name in names]
    if len(codes) != rows or not set(codes) <= ids.keys():
        raise OptionError(f"language is a code such as {next(iter(ids))!r}, or one for each row, not {language!r}")
    return [ids[code] for code in codes]
