"""Turns each kind of data into calls to a model, using only what a saved folder holds."""

import itertools
import json
import math
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from graphopt.cli.rows import Row
from graphopt.errors import DataError
from graphopt.runtime.model import Model

_IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


class Batch(NamedTuple):
    inputs: dict[str, np.ndarray]
    files: list[str] | None = None  # where rows are files


def is_text(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() != ".npz"


def tokenizer_in(files: Mapping[str, bytes]) -> Any:
    from tokenizers import Tokenizer

    if "tokenizer.json" not in files:
        raise DataError("the model has no tokenizer, so it cannot read text; give it .npz tensors")
    return Tokenizer.from_buffer(files["tokenizer.json"])


class TextEncoder:
    """Pads on the right, where padding moves no token's position, so that a row's result is its own.

    A decoder is given each row's target, shifted right. Where there is none, the text stands in for it.
    """

    def __init__(self, files: Mapping[str, bytes], longest: int, truncate: bool, has_decoder: bool) -> None:
        self.tokenizer, config = tokenizer_in(files), json.loads(files["tokenizer_config.json"])
        self._names, self.longest, self._has_decoder = config["model_input_names"], longest, has_decoder
        self._pad = self.tokenizer.token_to_id(config.get("pad_token") or config.get("eos_token") or "") or 0
        self._start = json.loads(files.get("generation_config.json", "{}")).get("decoder_start_token_id", self._pad)
        if truncate:
            self.tokenizer.enable_truncation(longest)

    @classmethod
    def for_model(cls, model: Model, truncate: bool, longest: int = 2**31, prompts: bool = False) -> TextEncoder:
        """For `prompts`, a decoder is given nothing."""
        longest = min(longest, model.signature.limits.get("length", [0, longest])[1])
        has_decoder = not prompts and any(entry.name == "decoder_input_ids" for entry in model.signature.inputs)
        return cls(model.files, longest, truncate, has_decoder)

    def __call__(self, rows: Sequence[Row]) -> Batch:
        ids, types, mask = self._encode(rows, [x.text if x.text_pair is None else (x.text, x.text_pair) for x in rows])
        inputs = {"input_ids": ids, "token_type_ids": types, "attention_mask": mask}
        inputs = {name: x for name, x in inputs.items() if name in self._names or name == "attention_mask"}
        if self._has_decoder:
            ids, _, mask = self._encode(rows, [str(row.target or row.text) for row in rows])
            shifted = np.insert(ids[:, :-1], 0, self._start, axis=1)
            inputs |= {"decoder_input_ids": shifted, "decoder_attention_mask": mask}
        return Batch(inputs)

    def _encode(self, rows: Sequence[Row], texts: list[Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ids, token types and the mask."""
        encodings = self.tokenizer.encode_batch_fast(texts)
        lengths = np.array([len(encoding) for encoding in encodings])
        if lengths.max() > self.longest:
            first = int(np.argmax(lengths > self.longest))
            raise DataError(
                f"{rows[first].place}: {lengths[first]} tokens, but the model takes {self.longest}; "
                "shorten it, or pass --truncate"
            )
        mask = np.arange(lengths.max(initial=2)) < lengths[:, None]
        ids, types = np.full(mask.shape, self._pad), np.zeros(mask.shape, np.int64)
        ids[mask] = [token for encoding in encodings for token in encoding.ids]
        types[mask] = [kind for encoding in encodings for kind in encoding.type_ids]
        return ids, types, mask.astype(np.int64)


def other_batches(path: Path, files: Mapping[str, bytes], size: int) -> Iterator[Batch]:
    return _image_batches(path, files, size) if path.is_dir() else _tensor_batches(path, size)


def _tensor_batches(path: Path, size: int) -> Iterator[Batch]:
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {name.removesuffix(".npy"): _pieces(archive.open(name), size) for name in archive.namelist()}
            counts = {name: count for name, (count, _) in arrays.items()}
            if len(set(counts.values())) != 1 or 0 in counts.values():
                raise ValueError(f"the arrays must all have the same number of rows, one or more, not {counts}")
            yield from (Batch(dict(zip(arrays, x))) for x in zip(*(pieces for _, pieces in arrays.values())))
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"cannot read {path} as .npz tensors: {error}") from error


def _pieces(file: IO[bytes], size: int) -> tuple[int, Iterator[np.ndarray]]:
    """The number of rows in an .npy file, and the rows, which are read as they are needed."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_by_column, dtype = read_header(file)
    rows = shape[0] if shape else 0
    if is_by_column:
        whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
        return rows, (whole[start : start + size] for start in range(0, rows, size))
    shapes = ((min(size, rows - start), *shape[1:]) for start in range(0, rows, size))
    return rows, (np.frombuffer(file.read(math.prod(x) * dtype.itemsize), dtype).reshape(x) for x in shapes)


def _image_batches(folder: Path, files: Mapping[str, bytes], size: int) -> Iterator[Batch]:
    if "preprocessor_config.json" not in files:
        raise DataError(f"{folder} is a folder, which means images, but the model has no image processor")
    shown = (path for path in folder.rglob("*") if not any(x.startswith(".") for x in path.relative_to(folder).parts))
    paths = sorted(path for path in shown if path.suffix.lower() in _IMAGE_SUFFIXES and path.is_file())
    if not paths:
        raise DataError(f"{folder} holds no images ({', '.join(sorted(_IMAGE_SUFFIXES))})")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "preprocessor_config.json").write_bytes(files["preprocessor_config.json"])
        processor = image_processor(scratch)
    for chunk in itertools.batched(paths, size):
        inputs = processor([_open_image(path) for path in chunk], return_tensors="np")
        yield Batch(dict(inputs), [str(path.relative_to(folder)) for path in chunk])


def image_processor(name: str, trust_remote_code: bool = False) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(name, trust_remote_code=trust_remote_code, backend="pil")


def _open_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read {path} as an image: {error}") from error
