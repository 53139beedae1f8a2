"""A PyTorch model, a compiled model and an ONNX file, each called as its own users would call it."""

import contextlib
import functools
import inspect
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch import Tensor

from graphopt.comparing.calls import Call
from graphopt.errors import InputError, OptionError
from graphopt.quality import kinds_in
from graphopt.runtime import outputs
from graphopt.runtime.model import Model, load
from graphopt.runtime.onnx import open_session, run_session
from graphopt.runtime.signature import Input, Signature, flatten, is_torch
from graphopt.tracing.original import Original

_USUAL = {"attention_mask": 1, "token_type_ids": 0}  # what a file's inputs are filled with, as transformers does
_ANY_SIZE = [1, 2**31]


class Contender:
    model: Any  # what a metric is given
    runs_on: str
    parameters: list[str]
    signature: Signature | None = None  # if its inputs are known without samples
    skips_padding = False

    def __init__(self) -> None:
        self.shapes: dict[str, list[Any]] = {}  # of the outputs, where they are declared
        self.kinds: dict[str, str] = {}

    def size(self) -> int:
        raise NotImplementedError

    def bind(self, call: Call) -> Callable[[], Any]:
        """All that is not the model's own work is done here, so that it is not timed."""
        raise NotImplementedError

    def named(self, output: Any) -> dict[str, Any]:
        raise NotImplementedError

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def answer(self, call: Call) -> dict[str, Tensor]:
        found = {name: x if is_torch(x) else torch.from_numpy(x) for name, x in self.named(self.bind(call)()).items()}
        return {name: x.cpu().float() if x.is_floating_point() else x.cpu() for name, x in found.items()}


class Compiled(Contender):
    skips_padding = True

    def __init__(self, model: Model, folder: Path | None = None) -> None:
        self.model, self._folder = model, folder
        self.runs_on = f"graphopt: {model.backend}, {model.instruction_set}"
        self.signature, self.parameters = model.signature, model.signature.parameters
        self.shapes = {name: result.shape for name, result in model.outputs.items()}
        self.kinds = dict(zip(model.outputs, kinds_in(model.report.quality)))

    def size(self) -> int:
        if self._folder is None:
            return self.model.report.bytes
        return sum(file.stat().st_size for file in self._folder.rglob("*") if file.is_file())

    def bind(self, call: Call) -> Callable[[], Any]:
        args, kwargs = call.arguments
        return functools.partial(self.model, *args, **kwargs)

    def named(self, output: Any) -> dict[str, Any]:
        return dict(zip(outputs.names(self.model.signature.structure), (x for _, x in flatten("", output))))


class Eager(Contender):
    """On the device and in the type that it is in."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self._original: Original | None = None
        weight = next((x for x in model.parameters() if x.is_floating_point()), torch.empty(0))
        self._device, self._dtype = weight.device, weight.dtype
        self.runs_on = f"PyTorch: {str(weight.dtype).removeprefix('torch.')}, {weight.device.type}"
        formals = inspect.signature(model.forward).parameters.values()
        self.parameters = [formal.name for formal in formals if formal.kind <= formal.POSITIONAL_OR_KEYWORD]
        if any(formal.kind == formal.VAR_POSITIONAL for formal in formals):
            self.parameters += [f"arg{number}" for number in range(64)]
        if words := getattr(getattr(model, "config", None), "vocab_size", None):
            ids = Input("input_ids", "int64", ["batch", "length"], below=words)
            mask = Input("attention_mask", "int64", ["batch", "length"], default=1)
            self.signature = Signature([], [ids, mask], {"batch": _ANY_SIZE, "length": _ANY_SIZE}, None)

    def size(self) -> int:
        return sum(x.nbytes for x in itertools.chain(self.model.parameters(), self.model.buffers()))

    def bind(self, call: Call) -> Callable[[], Any]:
        args, kwargs = (Call(call.inputs, by_position=True) if "arg0" in call.inputs else call).arguments
        if self._original is None:
            self._original = Original(self.model, args or kwargs)
            self._original.model = self.model  # and not its copy in float32
        tensors = self._original.tensors(args or kwargs)
        inputs = {
            name: x.to(self._device, self._dtype if x.is_floating_point() else None) for name, x in tensors.items()
        }
        return functools.partial(self._run, self._original, inputs)

    def _run(self, original: Original, inputs: Mapping[str, Tensor]) -> Any:
        results, structure = original.call(inputs)
        return [x.cpu() for x in results], structure  # which waits for a GPU

    def named(self, output: Any) -> dict[str, Any]:
        return dict(zip(outputs.names(output[1]), output[0]))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        try:
            for module in modes:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode


class OnnxFile(Contender):
    """On the CPU provider with its default settings."""

    runs_on = "ONNX Runtime: cpu"

    def __init__(self, path: Path, threads: int) -> None:
        super().__init__()
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        self.model, self._path, self._session = self, path, open_session(os.fspath(path), options)
        self._inputs = [_declared(entry) for entry in self._session.get_inputs()]
        self.parameters = [entry.name for entry in self._inputs]
        self.shapes = {entry.name: entry.shape for entry in self._session.get_outputs()}
        self.skips_padding = self._session.get_modelmeta().producer_name == "graphopt"
        if all(entry.shape.count("length") <= 1 for entry in self._inputs):
            free = (size for entry in self._inputs for size in entry.shape if isinstance(size, str))
            self.signature = Signature(self.parameters, self._inputs, dict.fromkeys(free, _ANY_SIZE), None)

    def size(self) -> int:
        initializers = onnx.load(self._path, "protobuf", load_external_data=False).graph.initializer
        beside = {entry.value for x in initializers for entry in x.external_data if entry.key == "location"}
        return sum(file.stat().st_size for file in (self._path, *map(self._path.parent.joinpath, beside)))

    def bind(self, call: Call) -> Callable[[], Any]:
        given = dict(zip(self.parameters, call.arrays.values())) if call.by_position else {**call.inputs, **call.arrays}
        inputs = {entry.name: np.asarray(_given(entry.name, given), entry.dtype) for entry in self._inputs}
        return functools.partial(run_session, self._session, inputs)

    def named(self, output: Any) -> dict[str, Any]:
        return {name: x for name, x in zip(self.shapes, output) if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """For a metric, as a model is called."""
        found = self.answer(Call(dict(zip(self.parameters, args)) | kwargs))
        return found.get("output", outputs.Output(found))

    def eval(self) -> OnnxFile:
        return self


def _declared(entry: Any) -> Input:
    kind = entry.type.removeprefix("tensor(").removesuffix(")").upper()
    if kind not in onnx.TensorProto.DataType.keys():  # noqa: SIM118 (it is no dict)
        raise InputError(f"its input {entry.name} is a {entry.type}, and only tensors can be given")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(kind))
    shape = [size if isinstance(size, int) else "length" if axis else "batch" for axis, size in enumerate(entry.shape)]
    return Input(entry.name, dtype.name, shape, default=_USUAL.get(entry.name))


def _given(name: str, given: Mapping[str, Any]) -> Any:
    if name in given:
        return given[name]
    if name in _USUAL and "input_ids" in given:
        return np.full(given["input_ids"].shape, _USUAL[name])
    raise InputError(f"it needs {name}, and the samples have only {', '.join(given)}")


def is_loaded(source: Any) -> bool:
    return isinstance(source, torch.nn.Module | Model)


def open_contender(source: Any, threads: int) -> Contender:
    if isinstance(source, torch.nn.Module):
        return Eager(source)
    if isinstance(source, Model):
        return Compiled(source if source.threads == threads else _with_threads(source, threads))
    if isinstance(source, str | os.PathLike):
        if (path := Path(source)).is_file():
            return OnnxFile(path, threads)
        if not path.exists():
            raise OptionError("there is no such folder or ONNX file")
        return Compiled(load(path, threads), path)
    if callable(source) and is_loaded(model := source()):
        return open_contender(model, threads)
    raise OptionError(
        "a model is a torch.nn.Module, a graphopt model, a function that loads either, or the path of a saved folder "
        f"or an ONNX file, not {type(source).__name__}"
    )


def _with_threads(model: Model, threads: int) -> Model:
    with tempfile.TemporaryDirectory() as scratch:
        model.save(scratch)
        return load(scratch, threads)
