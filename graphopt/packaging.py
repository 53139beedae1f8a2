"""`package`: a saved folder with its own copy of the runtime, as a wheel or as a model for Triton Inference Server."""

import base64
import hashlib
import json
import keyword
import os
import platform
import re
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import graphopt
from graphopt.drafts import draft_of
from graphopt.errors import FolderError, OptionError, UnsupportedError
from graphopt.runtime.folder import MANIFEST, Folder
from graphopt.runtime.outputs import described, exported_names
from graphopt.runtime.signature import Signature

Files = dict[str, Callable[[], AbstractContextManager[BinaryIO]]]
FORMATS = ("wheel", "triton")
_NEEDS = {"onnx": ["onnxruntime>=1.32"]}
_TAKEN = {*sys.stdlib_module_names, "graphopt", "numpy", "onnxruntime", "safetensors", "tokenizers", "pip"}
_TRITON_TYPES = {"float32": "FP32"}
_LOADER = '''"""A model compiled by graphopt. `load()` gives it, and FOLDER holds any tokenizer and labels."""

from pathlib import Path

from ._graphopt.errors import GraphoptError as GraphoptError
from ._graphopt.errors import InputError as InputError
from ._graphopt.runtime.model import load as _load

FOLDER = Path(__file__).with_name("folder")


def load(threads=None):
    return _load(FOLDER, threads)
'''


def package(
    folder: str | os.PathLike[str], format: str, output: str | os.PathLike[str], name: str | None = None
) -> Path:
    """Writes into the folder `output`, and gives the path of what it wrote. `name` defaults to the saved folder's."""
    if format not in FORMATS:
        raise OptionError(f"format is {' or '.join(FORMATS)}, not {format!r}")
    saved, output = Folder(folder), Path(output)
    if saved.runner == "interpreted":
        raise UnsupportedError(f"{folder} runs on PyTorch, so it cannot be packaged without it; its report says why")
    if output.suffix.lower() == ".whl":  # pip takes only a name that it can parse
        name, output = name or output.stem.partition("-")[0], output.parent
    if output.resolve().is_relative_to(saved.path.resolve()):
        raise FolderError(f"{output} is inside the saved folder; choose a place outside it")
    return (_wheel if format == "wheel" else _triton)(saved, output, name or saved.path.resolve().name)


def _text(content: str) -> Callable[[], BinaryIO]:
    return partial(BytesIO, content.encode())


def _shipped(saved: Folder, where: str, package: str) -> Files:
    """The folder, and the runtime under the name `package`, where it cannot meet an installed graphopt."""
    home = Path(graphopt.__file__).parent
    sources = [
        home / "errors.py",
        home / "report.py",
        *sorted([*home.glob("runtime/**/*.py"), *home.glob("views/*.py")]),
    ]
    rename = partial(re.sub, r"\bgraphopt(?=\.(errors|report|runtime|views)\b)", package)
    return {
        f"{where}/_graphopt/__init__.py": _text(""),
        **{f"{where}/_graphopt/{path.relative_to(home)}": _text(rename(path.read_text())) for path in sources},
        f"{where}/folder/{MANIFEST}": _text((saved.path / MANIFEST).read_text()),
        **{f"{where}/folder/{name}": partial(saved.open, name) for name in saved.files},
    }


def _needs(saved: Folder) -> list[str]:
    is_gpu = saved.runner == "onnx" and b"CUDA" in saved.read("onnxruntime.json")
    return ["numpy>=1.26", *(x.replace(">=", "-gpu>=") if is_gpu else x for x in _NEEDS.get(saved.runner, ()))]


def _wheel(saved: Folder, output: Path, name: str) -> Path:
    module = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    if not module.isidentifier() or keyword.iskeyword(module) or module in _TAKEN:
        raise OptionError(f"{name!r} cannot be the name of a Python package of its own; give another with --name")
    # pip skips a version that is installed already, so new weights must make a new one.
    version = f"1.0+m{hashlib.sha256((saved.path / MANIFEST).read_bytes()).hexdigest()[:12]}"
    machine = "x86_64" if "kernels/x86-64.so" in saved.files else "aarch64"
    tag = f"py3-none-linux_{machine if saved.runner == 'native' else platform.machine()}"
    info, path = f"{module}-{version}.dist-info", output / f"{module}-{version}-{tag}.whl"
    metadata = ["Metadata-Version: 2.1", f"Name: {module}", f"Version: {version}", "Requires-Python: >=3.12"]
    metadata += [f"Requires-Dist: {need}" for need in _needs(saved)]
    wheel = [
        "Wheel-Version: 1.0",
        f"Generator: graphopt {graphopt.__version__}",
        "Root-Is-Purelib: false",
        f"Tag: {tag}",
    ]
    files = {
        f"{module}/__init__.py": _text(_LOADER),
        **_shipped(saved, module, f"{module}._graphopt"),
        f"{info}/METADATA": _text("\n".join([*metadata, ""])),
        f"{info}/WHEEL": _text("\n".join([*wheel, ""])),
    }
    with draft_of(path) as draft:
        with zipfile.ZipFile(draft, "w") as archive:  # not compressed, as weights hardly shrink
            record = [_add(archive, *entry) for entry in files.items()]
            _add(archive, f"{info}/RECORD", _text("\n".join([*record, f"{info}/RECORD,,", ""])))
        draft.replace(path)
    return path


def _add(archive: zipfile.ZipFile, name: str, opener: Callable[[], AbstractContextManager[BinaryIO]]) -> str:
    """Gives the file's line in a wheel's RECORD."""
    entry, digest = zipfile.ZipInfo(name), hashlib.sha256()
    entry.external_attr = 0o100644 << 16
    with opener() as source, archive.open(entry, "w", force_zip64=True) as target:
        while chunk := source.read(2**22):
            digest.update(chunk)
            target.write(chunk)
    return f"{name},sha256={base64.urlsafe_b64encode(digest.digest()).decode().rstrip('=')},{entry.file_size}"


def _triton(saved: Folder, repository: Path, name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise OptionError(f"{name!r} cannot name a model in Triton's URLs; give another with --name")
    if (path := repository / name).exists():
        raise FolderError(f"{path} exists; remove it, or give another name with --name")
    files = {
        "config.pbtxt": _text("\n".join([*_triton_config(saved, name), ""])),
        "requirements.txt": _text("\n".join([*_needs(saved), ""])),
        "1/model.py": _text("from _graphopt.runtime.triton import TritonPythonModel  # noqa: F401\n"),
        **_shipped(saved, "1", "_graphopt"),
    }
    with draft_of(path) as draft:
        for file, opener in files.items():
            (draft / file).parent.mkdir(parents=True, exist_ok=True)
            with opener() as source, open(draft / file, "wb") as target:
                shutil.copyfileobj(source, target)
        draft.rename(path)
    return path


def _triton_config(saved: Folder, name: str) -> Iterator[str]:
    """The batch is an axis like any other, since rows of unequal length cannot be joined by Triton's own batcher."""
    signature = Signature.from_json(json.loads(saved.read("signature.json")))
    results = described(json.loads(saved.read("graph.json")), signature.structure)

    def tensor(kind: str, name: str, dtype: str, shape: list[int | str], more: str = "") -> str:
        dims = [size if isinstance(size, int) else -1 for size in shape] or [1]
        fields = (
            f"name: {json.dumps(name, ensure_ascii=False)} data_type: TYPE_{_TRITON_TYPES.get(dtype, dtype.upper())}"
        )
        return f"{kind} {{ {fields} dims: {dims}{more} }}"

    yield from (f'name: "{name}"', 'backend: "python"', "max_batch_size: 0")
    for entry in signature.inputs:
        yield tensor("input", entry.name, entry.dtype, entry.shape, " optional: true" * (entry.default is not None))
    for output, result in zip(exported_names(results, [entry.name for entry in signature.inputs]), results.values()):
        yield tensor("output", output, *result)
    yield "instance_group { count: 1 kind: KIND_CPU }"
