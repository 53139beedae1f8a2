"""How a model is called. Every call is checked here before native code sees it."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from graphopt.errors import InputError
from graphopt.report import table
from graphopt.runtime.formulas import formulas
from graphopt.runtime.outputs import names


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_torch(value)


def flatten(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of an argument. Those inside a mapping or a list of tensors get names like `features.ids`."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from flatten(f"{name}.{key}", part)
    elif isinstance(value, tuple | list) and any(is_tensor(part) or isinstance(part, Mapping) for part in value):
        yield from flatten(name, dict(enumerate(value)))
    elif value is not None:
        yield name, value


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: list[int | str]
    below: int | None = None  # ids must lie in range(below)
    default: int | None = None  # what the model fills it with when it is left out

    def check_shape(self, shape: Sequence[int]) -> None:
        if len(shape) != len(self.shape):
            raise InputError(f"{self.name} must have the shape {self.shape}, not {list(shape)}")
        if 0 in shape:
            raise InputError(f"{self.name} is empty: its shape is {list(shape)}")

    def filled(self, shape: Sequence[int]) -> np.ndarray:
        return np.full(shape, self.default, self.dtype)

    def convert(self, value: Any) -> np.ndarray:
        try:
            if is_torch(value):
                value = value.detach().cpu()
                value = (value.float() if value.is_floating_point() else value).numpy()
            given = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{self.name} is not a tensor: {error}") from error
        if given.dtype.kind not in "biuf":
            raise InputError(f"{self.name} must hold numbers, not {given.dtype}")
        self.check_shape(given.shape)
        if given.dtype == self.dtype and given.flags.c_contiguous and given.flags.aligned:
            array = given
        else:
            with np.errstate(invalid="ignore"):
                array = given.astype(self.dtype, order="C")
            if array.dtype.kind != "f" and not np.array_equal(array, given):
                raise InputError(f"{self.name} must be {self.dtype}, and these {given.dtype} values do not fit that")
        if self.below is not None and not 0 <= (low := array.min()) <= array.max() < self.below:
            bad = low if low < 0 else array.max()
            raise InputError(f"{self.name} holds {bad}, but the model takes 0 to {self.below - 1}; check the tokenizer")
        return array


@dataclass(frozen=True)
class Signature:
    parameters: list[str]  # the names of positional arguments
    inputs: list[Input]
    limits: dict[str, list[int]]  # the least and the most of each named size
    structure: Any  # of the output: see `outputs.assemble`
    conditions: list[str] = field(default_factory=list)  # on the sizes, under which the model was captured
    fixed: dict[str, Any] = field(default_factory=dict)  # arguments that are not tensors, as they were captured
    ignored: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Signature":
        return cls(**{**data, "inputs": [Input(**entry) for entry in data["inputs"]]})

    def __str__(self) -> str:
        inputs = [f"{entry.name} {entry.dtype}[{', '.join(map(str, entry.shape))}]" for entry in self.inputs]
        limits = [f"{name} {least} to {most}" for name, (least, most) in self.limits.items()]
        return table(
            [
                ("inputs", "; ".join(inputs)),
                ("sizes", "; ".join(limits + self.conditions)),
                ("outputs", "; ".join(names(self.structure))),
            ]
        )

    def input(self, name: str) -> Input:
        return next(entry for entry in self.inputs if entry.name == name)

    def within(self, name: str, size: float) -> int:
        """The nearest to `size` that a named size may be."""
        least, most = self.limits[name]
        return min(max(int(size), least), most)

    def shapes(self, sizes: dict[str, int]) -> list[list[int]]:
        """Of the inputs."""
        return self._formulas(sizes)[:-1]

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.parameters):
            raise InputError(f"the model takes {len(self.parameters)} positional arguments, not {len(args)}")
        if twice := kwargs.keys() & self.parameters[: len(args)]:
            raise InputError(f"{twice.pop()} is given twice, by position and by name")
        arguments = {**dict(zip(self.parameters, args)), **kwargs}
        return {name: leaf for key, value in arguments.items() for name, leaf in flatten(key, value)}

    def check(
        self,
        given: Mapping[str, Any],
        convert: Callable[..., Any] = Input.convert,
        filled: Callable[..., Any] = Input.filled,
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """The model's inputs as contiguous arrays, and the named sizes. A device has its own two ways to make those."""
        arrays = {entry.name: convert(entry, given[entry.name]) for entry in self.inputs if entry.name in given}
        for name in given.keys() - arrays.keys():
            self._check_extra(name, given[name])
        sizes: dict[str, int] = {}
        for entry in self.inputs:
            if entry.name in arrays:
                sizes = dict(zip(map(str, entry.shape), arrays[entry.name].shape)) | sizes
            elif entry.default is None:
                raise InputError(f"{entry.name} is missing: the model needs {[entry.name for entry in self.inputs]}")
        for name, (least, most) in self.limits.items():
            if not least <= sizes[name] <= most:
                cure = "shorten or split the input" if sizes[name] > most else "pad the input"
                raise InputError(f"{name} is {sizes[name]}, but the model takes {least} to {most}; {cure}")
        *shapes, holds = self._formulas(sizes)
        for entry, shape in zip(self.inputs, shapes):
            if entry.name not in arrays:
                arrays[entry.name] = filled(entry, shape)
            elif (found := list(arrays[entry.name].shape)) != shape:
                raise InputError(
                    f"{entry.name} has the shape {found}, but must be {entry.shape}, which is {shape} here"
                )
        if not all(holds):
            raise InputError(
                f"the model was captured for sizes where {self.conditions[holds.index(False)]}; pad to those"
            )
        return arrays, {name: sizes[name] for name in self.limits}

    def _check_extra(self, name: str, value: Any) -> None:
        if name in self.fixed:
            if is_tensor(value) or (list(value) if isinstance(value, tuple) else value) != self.fixed[name]:
                raise InputError(f"{name} was {self.fixed[name]!r} when the model was optimised and cannot change")
        elif name not in self.ignored:
            raise InputError(
                f"the model was optimised without {name}; leave it out, or optimise with it in the samples"
            )

    @cached_property
    def _formulas(self) -> Any:
        lists: list[Sequence[Any]] = [*(entry.shape for entry in self.inputs), self.conditions]
        return formulas(f"[{', '.join(map(str, texts))}]" for texts in lists)
