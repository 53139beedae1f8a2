"""The calls that every model is given: the user's samples as they are, or a grid of batch sizes and lengths."""

import functools
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.comparing.intervals import ROUNDS
from graphopt.errors import InputError
from graphopt.runtime.signature import Signature, flatten, is_tensor, is_torch
from graphopt.samples import stream
from graphopt.tracing.original import TRAINING_ONLY

# Unless the rows are stated, a workload ends at the first of these. They count work, so that it can be repeated.
ROWS, _TOKENS, _FLOATS = 512, 2**15, 10**7
_BATCH_SIZES, _LENGTHS = (1, 8), (16, 128)
_MOST_VALUES = 2**28  # in one input of a grid
_SAFE_IDS = 100  # for a model that does not say how many words it has


@dataclass(frozen=True)
class Call:
    inputs: dict[str, Any]  # under the first model's names
    by_position: bool = False

    @property
    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        return (list(self.inputs.values()), {}) if self.by_position else ([], self.inputs)

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        leaves = (pair for name, value in self.inputs.items() for pair in flatten(name, value))
        return {name: _numpy(leaf) for name, leaf in leaves if is_tensor(leaf) and leaf.ndim}

    @property
    def rows(self) -> int:
        return len(next(iter(self.arrays.values())))

    @property
    def length(self) -> int | None:
        return next((x.shape[1] for x in self.arrays.values() if x.ndim in (2, 3)), None)

    @property
    def cost(self) -> float:
        """The share of a workload that it takes."""
        sizes = (x.size / (_FLOATS if x.dtype.kind == "f" else _TOKENS) for x in self.arrays.values())
        return max(self.rows / ROWS, *sizes)


def _numpy(value: Any) -> Any:
    if not is_torch(value):
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def from_samples(samples: Any, parameters: Sequence[str], rows: int | None) -> list[Call]:
    if isinstance(samples, list | tuple):  # it may be sorted by length
        samples = iter(random.Random(0).sample(samples, len(samples)))
    if not (calls := _taken((_call(sample, parameters) for sample in stream(samples)), rows)):
        raise InputError("there are no samples; give at least one call to the models")
    return calls


def _call(sample: Any, parameters: Sequence[str]) -> Call:
    if isinstance(sample, Mapping):
        call = Call({name: _numpy(x) for name, x in sample.items() if name not in TRAINING_ONLY})
    elif isinstance(sample, tuple | list) or is_tensor(sample):
        call = Call(dict(zip(parameters, map(_numpy, [sample] if is_tensor(sample) else sample))), by_position=True)
    else:
        raise InputError(
            f"a sample is a mapping, a tuple or a tensor, not {type(sample).__name__}; tokenise text first"
        )
    if not call.arrays or not all(x.size for x in call.arrays.values()):
        raise InputError("a sample holds no tensor, or an empty one; give a tokenizer return_tensors='pt'")
    return call


def _taken(calls: Iterable[Call], rows: int | None) -> list[Call]:
    taken, spent = [], 0.0
    for call in calls:
        taken.append(call)
        if (spent := spent + (call.rows if rows else call.cost)) >= (rows or 1):
            break
    return taken


def fingerprint(calls: Sequence[Call]) -> str:
    """Two workloads take the same time if their shapes and padding are the same."""
    sizes = [(call.rows, call.length, int(call.arrays.get("attention_mask", np.array(0)).sum())) for call in calls]
    return hashlib.sha256(repr(sizes).encode()).hexdigest()[:16]


def grid(
    source: Sequence[Call] | Signature, batch_sizes: Sequence[int], lengths: Sequence[int], rows: int | None
) -> dict[str, list[Call]]:
    """Unpadded calls of each size, filled from some samples or else at random."""
    if isinstance(source, Signature):
        batch_sizes = batch_sizes or [_within(source, "batch", size) for size in _BATCH_SIZES]
        is_free = any(name != "batch" for name in source.limits)
        lengths = lengths or [_within(source, "length", size) for size in _LENGTHS if is_free]
    cells = {}
    for batch, length in itertools.product(batch_sizes or _BATCH_SIZES, lengths or [0]):
        made = _random(source, batch, length) if isinstance(source, Signature) else _refilled(source, batch, length)
        calls = _taken(made if rows else itertools.islice(made, ROUNDS), rows)
        if calls[0].rows != batch or (length and not any(length in x.shape[1:] for x in calls[0].arrays.values())):
            raise InputError(
                f"these models' inputs cannot be given a batch of {batch} and a length of {length or 'any'}"
            )
        cells[f"batch {batch}" + f", length {length}" * bool(length)] = calls
    return cells


def _within(signature: Signature, name: str, size: int) -> int:
    if name in signature.limits:
        return signature.within(name, size)
    return int(signature.inputs[0].shape[0]) if name == "batch" else size


def _check_size(shape: Sequence[int]) -> None:
    if np.prod(shape, dtype=float) > _MOST_VALUES:
        raise InputError(f"an input of the shape {list(shape)} is over the limit of {_MOST_VALUES} values")


def _random(signature: Signature, batch: int, length: int) -> Iterator[Call]:
    generator = np.random.default_rng(0)
    shapes = signature.shapes({name: batch if name == "batch" else length for name in signature.limits})
    while True:
        inputs: dict[str, np.ndarray] = {}
        for entry, shape in zip(signature.inputs, shapes):
            _check_size(shape)
            if entry.default is not None or "mask" in entry.name:
                values = np.full(shape, "padding" not in entry.name if entry.default is None else entry.default)
            elif entry.dtype.startswith("float"):
                values = generator.standard_normal(shape, np.float32)
            else:
                values = generator.integers(entry.below or _SAFE_IDS, size=shape)
            inputs[entry.name] = values.astype(entry.dtype)
        yield Call(inputs)


def _refilled(calls: Sequence[Call], batch: int, length: int) -> Iterator[Call]:
    """The samples' real tokens, end to end, cut into rows. The first call's length is the default."""
    first, pools = calls[0], dict[str, tuple[np.ndarray, tuple[int, ...]]]()
    for name, array in first.arrays.items():
        if name not in first.inputs:
            raise InputError(f"{name} is a nested input, which a grid cannot fill; give samples of the sizes you want")
        if array.ndim in (2, 3) and array.shape[1] == first.length:
            tokens = [call.arrays[name][_real(call, name)] for call in calls]
            pools[name] = np.concatenate(tokens), (batch, length or array.shape[1])
        else:
            pools[name] = array, (batch,)
        _check_size([*pools[name][1], *pools[name][0].shape[1:]])
    for number in itertools.count():
        inputs = dict(first.inputs)
        for name, (pool, shape) in pools.items():
            count = int(np.prod(shape))
            inputs[name] = pool[(number * count + np.arange(count).reshape(shape)) % len(pool)]
        yield Call(inputs, first.by_position)


def _real(call: Call, name: str) -> np.ndarray:
    shape, mask = call.arrays[name].shape[:2], call.arrays.get("attention_mask")
    return mask != 0 if mask is not None and mask.shape == shape else np.ones(shape, bool)
