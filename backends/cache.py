"""Compiled kernels and tuning results, kept between builds. Anything in the cache may be deleted at any time."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

_DIGEST_BYTES = 32


def folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "graphopt"
    return Path(os.environ.get("GRAPHOPT_CACHE") or usual)


@functools.cache
def _generation() -> bytes:
    """Changes with anything that can change a kernel."""
    from graphopt import ir, runtime

    homes = [Path(__file__).parent, *(Path(package.__path__[0]) for package in (ir, runtime))]
    sources = [path.read_bytes() for home in homes for path in sorted(home.rglob("*.py"))]
    return hashlib.sha256(b"".join([version("apache-tvm").encode(), *sources])).digest()


def _path(key: str) -> Path:
    return folder() / hashlib.sha256(_generation() + key.encode()).hexdigest()


def read(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = _path(key).read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def write(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):  # without a cache, builds are only slower
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        os.replace(file.name, _path(key))


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    if (content := read(key)) is None:
        write(key, content := make())
    return content
