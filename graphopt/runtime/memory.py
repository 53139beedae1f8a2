"""Memory that comes straight from the system, so that it is aligned, on huge pages, and given back when dropped."""

import contextlib
import ctypes
import math
import mmap
from typing import Any, NamedTuple

import numpy as np

LINE = 64
_HUGE_PAGE = 2**21
_MAP_NORESERVE = 0x4000


class Kind(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def rounded(size: int) -> int:
    return -(-size // LINE) * LINE


def allocate(size: int, is_lazy: bool = False) -> np.ndarray:
    """Zeroed bytes. Kernels read whole words, and so may read a little past the end; that is mapped too.

    Only pages that are written take memory. If it `is_lazy`, most never will be, so it may exceed what there is.
    """
    is_large = size >= _HUGE_PAGE
    block = mmap.mmap(-1, size + LINE + is_large * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | is_lazy * _MAP_NORESERVE)
    if is_large:
        with contextlib.suppress(OSError):  # a kernel without huge pages
            block.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(block, np.uint8)
    return array[-address(array) % _HUGE_PAGE * is_large :][:size]


class Placed(np.ndarray):
    """An array that knows its address. Asking NumPy takes microseconds, and a cache has a hundred arrays."""

    start: int = 0


def address(array: np.ndarray) -> int:
    return getattr(array, "start", 0) or array.__array_interface__["data"][0]


def give_back() -> None:
    """Returns freed memory to the system. glibc would keep the holes that tensors of middling size leave."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
