"""The user's model as a function from named tensors to a list of tensors."""

import contextlib
import copy
import dataclasses
import inspect
import itertools
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphopt.errors import CaptureError, InputError
from graphopt.runtime.signature import flatten, is_tensor
from graphopt.tracing.bigbird import kept_sparse

Inputs = dict[str, Tensor]
TRAINING_ONLY = ("labels", "label")


class Original:
    """Calls a model the way its first sample does."""

    def __init__(self, model: torch.nn.Module, sample: Any) -> None:
        if not isinstance(model, torch.nn.Module):
            raise CaptureError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        self.model = _on_cpu_in_float32(model)
        formals = inspect.signature(model.forward).parameters.values()
        self.defaults = {formal.name: formal.default for formal in formals}
        self.parameters = [formal.name for formal in formals if formal.kind <= formal.POSITIONAL_OR_KEYWORD]
        if any(formal.kind == formal.VAR_POSITIONAL for formal in formals):
            extra = len(sample) - len(self.parameters) if isinstance(sample, tuple | list) else 1
            self.parameters += [f"arg{number}" for number in range(extra)]
        self._by_position = not isinstance(sample, Mapping)
        self._template = self.arguments(sample)
        self.fixed = {name: leaf for name, leaf in self.leaves(sample).items() if not is_tensor(leaf)}
        for name, leaf in self.fixed.items():
            if not isinstance(leaf, bool | int | float | str):
                raise InputError(f"{name} is a {type(leaf).__name__}; samples hold tensors (return_tensors='pt')")
        takes_more = any(formal.kind == formal.VAR_KEYWORD for formal in formals)
        has_cache = "use_cache" in self.defaults or (
            takes_more and getattr(getattr(model, "config", None), "use_cache", False)
        )
        self._options = {"use_cache": False} if has_cache and "use_cache" not in self._template else {}  # not a tensor

    @property
    def scored(self) -> Any:
        """What the user's metric is given."""
        return self.model

    def arguments(self, sample: Any) -> dict[str, Any]:
        """A sample by argument name. A DataLoader's labels are no argument."""
        if isinstance(sample, Mapping):
            unwanted = [name for name in TRAINING_ONLY if self.defaults.get(name) is not inspect.Parameter.empty]
            return {name: value for name, value in sample.items() if name not in unwanted}
        if isinstance(sample, tuple | list) or is_tensor(sample):
            return dict(zip(self.parameters, [sample] if is_tensor(sample) else sample))
        raise InputError(
            f"a sample is a mapping, a tuple or a tensor, not {type(sample).__name__}; tokenise text first"
        )

    def leaves(self, sample: Any) -> dict[str, Any]:
        return {name: leaf for key, value in self.arguments(sample).items() for name, leaf in flatten(key, value)}

    def tensors(self, sample: Any) -> Inputs:
        found = {name: leaf for name, leaf in self.leaves(sample).items() if is_tensor(leaf)}
        if not found:
            raise InputError("a sample holds no tensor")
        tensors = {
            name: torch.tensor(x) if isinstance(x, np.ndarray) else x.detach().cpu() for name, x in found.items()
        }
        return {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}

    def call(self, inputs: Mapping[str, Tensor], **extra: Any) -> tuple[list[Tensor], Any]:
        """The output's tensors and its structure. Call it within `inference`."""

        def fill(name: str, value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: fill(f"{name}.{key}", part) for key, part in value.items()}
            if isinstance(value, tuple | list):
                return type(value)(fill(f"{name}.{number}", part) for number, part in enumerate(value))
            return inputs.get(name) if is_tensor(value) else value

        kwargs = {name: fill(name, value) for name, value in self._template.items()}
        args = [kwargs.pop(name) for name in list(kwargs)] if self._by_position else []
        results: list[Tensor] = []
        structure = _take_apart(self.model(*args, **{**kwargs, **self._options, **extra}), results)
        return results, structure

    def __call__(self, inputs: Mapping[str, Tensor], **extra: Any) -> list[Tensor]:
        with self.inference():  # on copies, since a model may write to its inputs
            return self.call({name: x.clone() for name, x in inputs.items()}, **extra)[0]

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """Evaluation mode, without PyTorch's fused encoder, which hides the layers. All is put back afterwards."""
        modes = {module: module.training for module in self.model.modules()}
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            for module in modes:
                module.training = False  # an exported module refuses `eval()`
            with torch.no_grad(), quietly(), kept_sparse(self.model):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)
            for module, mode in modes.items():
                module.training = mode


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A model would warn about our probes, and export logs a failure that our error replaces."""
    logged = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logged)


def _on_cpu_in_float32(model: torch.nn.Module) -> torch.nn.Module:
    state = itertools.chain(model.parameters(), model.buffers())
    if all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in state):
        return model
    return copy.deepcopy(model).cpu().float()


def _take_apart(output: Any, results: list[Tensor]) -> Any:
    if isinstance(output, Tensor):
        results.append(output)
        return len(results) - 1
    if isinstance(output, Mapping):
        kind, parts = "mapping", dict(output)
    elif dataclasses.is_dataclass(output):
        kind, parts = "mapping", vars(output)
    elif hasattr(output, "_asdict"):
        kind, parts = "namedtuple", output._asdict()
    elif isinstance(output, tuple | list):
        kind, parts = "tuple" if isinstance(output, tuple) else "list", dict(enumerate(output))
    else:
        return None
    return {"kind": kind, "parts": {str(name): _take_apart(part, results) for name, part in parts.items()}}
