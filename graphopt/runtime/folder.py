"""A saved folder: files, and a manifest with the format's version and each file's checksum."""

import contextlib
import ctypes
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from graphopt.errors import FolderError
from graphopt.runtime.runner import Contents

FORMAT = 4
MANIFEST = "graphopt.json"
_RUNNERS = ("native", "onnx", "cuda", "interpreted")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Folder:
    """Gives out only files that match the manifest."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not self.path.is_dir():
            raise FolderError(f"{self.path} is not a folder")
        if not (self.path / MANIFEST).exists():
            raise FolderError(f"{self.path} has no {MANIFEST}, so graphopt did not save it")
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise FolderError(
                    f"{self.path} has format {manifest['format']}, and this graphopt reads up to {FORMAT}; upgrade it"
                )
            self.files = {name: (entry["bytes"], entry["sha256"]) for name, entry in manifest["files"].items()}
            self.runner = manifest["runner"] if manifest["format"] > 1 else "native"
            if self.runner not in _RUNNERS:
                raise ValueError(f"no runner is named {self.runner!r}")
            if manifest["sha256"] != _digest_of_listing(manifest["files"]):
                raise ValueError("its own checksum does not match")
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._damaged(MANIFEST, f"cannot be read ({error})") from error

    def _damaged(self, name: str, how: str) -> FolderError:
        return FolderError(f"{self.path / name} {how}; copy or build the folder again")

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        size, digest = self.files[name]
        try:
            with open(self.path / name, "rb") as file:
                if (found := os.fstat(file.fileno()).st_size) != size:
                    raise self._damaged(
                        name, f"is {'cut short' if found < size else 'damaged'}: {found} of {size} bytes"
                    )
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    raise self._damaged(name, "is damaged: its checksum does not match")
                file.seek(0)
                yield file
        except OSError as error:
            raise self._damaged(name, f"cannot be read ({error.strerror})") from error

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()


def check_destination(path: str | os.PathLike[str]) -> Path:
    """Refuses a place where saving would destroy anything that graphopt did not write."""
    path = Path(path).resolve()
    nearest = next(parent for parent in path.parents or [path] if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise FolderError(f"cannot save to {path}: {nearest} is not a folder that can be written to")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        try:
            ours = {MANIFEST, *Folder(path).files}
        except FolderError as error:
            raise FolderError(f"will not replace {path}: {error}. Choose another name, or remove it") from error
        present = (str(file.relative_to(path)) for file in path.rglob("*") if file.is_symlink() or not file.is_dir())
        if foreign := sorted(set(present) - ours):
            raise FolderError(f"will not replace {path}: graphopt did not write its {foreign[0]}. Move that first")
    return path


def write_folder(path: str | os.PathLike[str], runner: str, files: Contents) -> None:
    """Writes beside the destination and then swaps, so that a failure at any point leaves what was there."""
    path = check_destination(path)
    draft = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:12]}")
    try:
        draft.mkdir(parents=True)
        listing = {name: _write(draft / name, content) for name, content in files.items()}
        manifest = {"format": FORMAT, "runner": runner, "files": listing, "sha256": _digest_of_listing(listing)}
        _write(draft / MANIFEST, json.dumps(manifest, indent=1).encode())
        for folder in {(draft / name).parent for name in files}:
            _sync(folder)
        if check_destination(path).exists():
            shutil.copymode(path, draft)
            _exchange(draft, path)
        else:
            draft.rename(path)
        _sync(path.parent)
    except OSError as error:
        raise FolderError(f"cannot save to {path}: {error.strerror or error}. What was there is unchanged") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _digest_of_listing(listing: Any) -> str:
    return hashlib.sha256(json.dumps(listing, sort_keys=True).encode()).hexdigest()


def _write(path: Path, content: bytes | Callable[[Path], object]) -> dict[str, Any]:
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        content(path)
    _sync(path)
    with open(path, "rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(draft: Path, path: Path) -> None:
    if ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(path), _RENAME_EXCHANGE) == 0:
        return
    aside = draft.with_name(f"{draft.name}.old")  # some file systems cannot swap; the old folder is whole throughout
    path.rename(aside)
    try:
        draft.rename(path)
    except BaseException:
        aside.rename(path)
        raise
    aside.rename(draft)
