"""Weights as safetensors."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from graphopt.runtime.memory import Kind
from graphopt.runtime.weights import Weights

_DTYPES = {
    "F32": "float32",
    "F16": "float16",
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
}


def write_weights(weights: Weights, path: Path) -> None:
    write_tensors({name: weights.plain(name) for name in weights.kinds}, path)


def write_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    path.touch()
    mode = path.stat().st_mode  # the library would leave the file private to its owner
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def read_weights(file: BinaryIO, program: Mapping[str, Any]) -> Weights:
    return Weights(program, *_reader(file))


def read_tensors(file: BinaryIO) -> dict[str, np.ndarray]:
    kinds, read = _reader(file)
    return {name: read(name) for name in kinds}


def _reader(file: BinaryIO) -> tuple[dict[str, Kind], Callable[[str], np.ndarray]]:
    """One tensor at a time. The library's reader maps the whole file, which would double the memory of a load."""
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    kinds = {name: Kind(tuple(entry["shape"]), np.dtype(_DTYPES[entry["dtype"]])) for name, entry in header.items()}
    start = file.tell()

    def read(name: str) -> np.ndarray:
        file.seek(start + header[name]["data_offsets"][0])
        return np.fromfile(file, kinds[name].dtype, math.prod(kinds[name].shape)).reshape(kinds[name].shape)

    return kinds, read
