"""A model on ONNX Runtime."""

import functools
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from graphopt.errors import InputError, UnsupportedError
from graphopt.runtime.folder import Folder
from graphopt.runtime.runner import WEIGHTS, Contents, Runner
from graphopt.runtime.weights_file import read_tensors, write_tensors

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
MAIN, _SETTINGS = "program", "onnxruntime.json"
_FATAL_ONLY = 4  # a failure is raised, and need not be logged as well


def session_options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    options.enable_mem_pattern = False  # it keeps a plan for every shape that it has seen
    return options


def is_available(provider: str) -> bool:
    return provider in ort.get_available_providers()


def open_session(model: bytes | str, options: Any, provider: str = CPU) -> Any:
    """Left to itself, ONNX Runtime would move to the CPU when a provider does not start."""
    if not is_available(provider):
        raise UnsupportedError(f"this ONNX Runtime has no {provider}; install onnxruntime-gpu in place of onnxruntime")
    try:
        settings = {"use_tf32": "0"} if provider == CUDA else {}
        session = ort.InferenceSession(model, options, [(provider, settings)], enable_fallback=False)
    except Exception as error:
        raise UnsupportedError(f"ONNX Runtime cannot run this model: {error}") from error
    if provider not in session.get_providers():
        raise UnsupportedError(f"ONNX Runtime could not start its {provider}; check the driver, CUDA and cuDNN")
    return session


def run_session(session: Any, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    try:
        return session.run(None, dict(inputs))
    except Exception as error:  # its errors have no common base
        raise InputError(f"with these inputs the model fails in ONNX Runtime: {error}") from error


class Program(NamedTuple):
    model: bytes  # without its large initializers
    external: list[str]  # the weights that those are


class OnnxRunner(Runner):
    home, backend = "onnx", "onnxruntime"

    def __init__(
        self, programs: Mapping[str, Program], weights: Mapping[str, np.ndarray], provider: str, threads: int
    ) -> None:
        self._programs, self._weights, self.instruction_set, self.threads = programs, dict(weights), provider, threads
        self._sessions: dict[tuple[str, int], Any] = {}  # by process, as a session's threads do not survive a fork
        self._value = functools.cache(lambda name: ort.OrtValue.ortvalue_from_numpy(weights[name]))

    def session(self, part: str = MAIN) -> Any:
        if (key := (part, os.getpid())) not in self._sessions:
            (model, external), options = self._programs[part], session_options(self.threads)
            options.add_external_initializers(external, [*map(self._value, external)])
            self._sessions[key] = open_session(model, options, self.instruction_set)
        return self._sessions[key]

    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> list[np.ndarray]:
        return run_session(self.session(), inputs)

    def run_part(self, part: str, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return run_session(self.session(part), inputs)

    def weight(self, name: str) -> np.ndarray:
        return self._weights[name].copy()

    def contents(self) -> Contents:
        parts = {name: program.external for name, program in self._programs.items()}
        settings = json.dumps({"provider": self.instruction_set, "external": parts.pop(MAIN), "parts": parts}).encode()
        models = {f"{name}.onnx": program.model for name, program in self._programs.items()}
        return {**models, _SETTINGS: settings, WEIGHTS: functools.partial(write_tensors, self._weights)}


class FileRunner(Runner):
    """An ONNX file, as anyone would run it."""

    backend = "onnxruntime"

    def __init__(self, path: os.PathLike[str], provider: str, threads: int) -> None:
        options = session_options(threads)
        options.add_session_config_entry("session.disable_quant_qdq", "1")  # fused, they could saturate without VNNI
        self.instruction_set, self.threads = provider, threads
        self._session = open_session(os.fspath(path), options, provider)

    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> list[np.ndarray]:
        return run_session(self._session, inputs)

    @property
    def shapes(self) -> dict[str, list[Any]]:
        return {entry.name: entry.shape for entry in self._session.get_inputs()}

    def named(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {entry.name: x for entry, x in zip(self._session.get_outputs(), self.run(inputs, {}))}


def open_runner(folder: Folder, threads: int) -> Runner:
    settings = json.loads(folder.read(_SETTINGS))
    externals = {MAIN: settings["external"], **settings.get("parts", {})}
    programs = {name: Program(folder.read(f"{name}.onnx"), external) for name, external in externals.items()}
    with folder.open(WEIGHTS) as file:
        runner = OnnxRunner(programs, read_tensors(file), settings["provider"], threads)
    runner.session()
    return runner
