"""Opens what MODEL names."""

import contextlib
import json
import runpy
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from graphopt.assets import tokenizer_assets
from graphopt.cli.batches import image_processor
from graphopt.cli.progress import say
from graphopt.errors import CaptureError, GraphoptError


@dataclass
class Source:
    model: torch.nn.Module
    files: dict[str, bytes] = field(default_factory=dict)  # the tokenizer or the image processor
    samples: Any = None  # that came with it


def open_model(name: str, trust_remote_code: bool) -> Source:
    with _opening(name):
        if name.lower().endswith(".pt2"):
            return _exported(Path(name))
        if name.endswith(".py") or ".py:" in name:
            return _from_factory(*name.partition(".py:")[::2])
    with _opening(name if Path(name).exists() else f"{name}, which is no folder here, as a Hugging Face name"):
        return _from_hub(name, trust_remote_code)


def open_tokenizer(name: str, trust_remote_code: bool) -> dict[str, bytes]:
    from transformers import AutoTokenizer

    with _opening(name):
        return tokenizer_assets(AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code))


@contextlib.contextmanager
def _opening(name: str) -> Iterator[None]:
    try:
        yield
    except GraphoptError:
        raise
    except Exception as error:  # from the user's own code, or from a library that reads their files
        reason = " ".join(str(error).split()).replace("`trust_remote_code=True`", "--trust-remote-code")
        raise CaptureError(f"cannot open {name}: {type(error).__name__}: {reason}") from error


class _Program(torch.nn.Module):
    """An exported program insists on the way that it was first called; this takes every input by name."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        args, kwargs = program.example_inputs
        self.model, self.positional = (
            program.module(),
            program.module_call_graph[0].signature.forward_arg_names[: len(args)],
        )
        self.example = {**dict(zip(self.positional, args)), **kwargs}

    def forward(self, **inputs: Any) -> Any:
        args = [inputs.pop(name) for name in self.positional]
        return self.model(*args, **inputs)


def _exported(path: Path) -> Source:
    with open(path, "rb") as file:
        program = _Program(torch.export.load(file))
    return Source(program, samples=[program.example])


def _from_factory(stem: str, factory: str) -> Source:
    """The factory returns a model, or a model with its tokenizer or its samples."""
    if not factory:
        raise CaptureError(f"name the function that makes the model, as in {stem.removesuffix('.py')}.py:make_model")
    sys.path.insert(0, str(Path(stem).resolve().parent))
    if factory not in (names := runpy.run_path(f"{stem}.py")):
        raise CaptureError(f"{stem}.py has no function named {factory}")
    model, extra = made if isinstance(made := names[factory](), tuple) else (made, None)
    return (
        Source(model, tokenizer_assets(extra)) if hasattr(extra, "backend_tokenizer") else Source(model, samples=extra)
    )


def _from_hub(name: str, trust: bool) -> Source:
    import transformers as hf
    from transformers.utils import cached_file

    def find(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    config = hf.AutoConfig.from_pretrained(name, trust_remote_code=trust)
    modules = json.loads(Path(listing).read_bytes()) if (listing := find("modules.json")) else []
    is_encoder = len(modules) > 1
    kind = hf.AutoModel if is_encoder else _model_class(hf, config, trust)
    if is_encoder and (config.architectures or [""])[0].endswith("EncoderModel"):  # such as T5's, without its decoder
        kind = _model_class(hf, config, trust)
    model, loading = kind.from_pretrained(name, trust_remote_code=trust, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(key for key in loading["missing_keys"] if not (is_encoder and "pooler" in key)):
        say(f"{name} has no weights for {', '.join(missing[:3])}; they are random, as they would be in transformers")
    if model.main_input_name == "pixel_values":
        return Source(model, {"preprocessor_config.json": image_processor(name, trust).to_json_string().encode()})
    if model.main_input_name != "input_ids":
        writes_text = model.can_generate() and find("tokenizer_config.json")
        return Source(model, open_tokenizer(name, trust) if writes_text else {})
    tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
    if is_encoder:
        from graphopt.cli.sentences import SentenceEncoder

        model = SentenceEncoder(model, modules[1:], find)
    has_words = len(tokenizer) > len(tokenizer.all_special_tokens) + 1  # transformers makes an empty one up
    return Source(model, tokenizer_assets(tokenizer) if has_words else {})


def _model_class(hf: Any, config: Any, trust: bool) -> Any:
    """The class that the checkpoint was saved from, so that it keeps its head."""
    saved = (config.architectures or [""])[0]
    custom = [auto for auto, target in getattr(config, "auto_map", {}).items() if str(target).endswith(f".{saved}")]
    return getattr(hf, custom[0] if trust and custom else saved, None) or hf.AutoModel
