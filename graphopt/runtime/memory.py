"""Memory that comes straight from the system, so that it is aligned, on huge pages, and given back when dropped."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence

import numpy as np

from graphopt.errors import InputError

LINE = 64
_HUGE_PAGE = 2**21
_MAP_NORESERVE = 0x4000


def rounded(size: int) -> int:
    return -(-size // LINE) * LINE


def allocate(size: int) -> np.ndarray:
    """Zeroed bytes. Kernels read whole words, and so may read a little past the end; that is mapped too."""
    is_large = size >= _HUGE_PAGE
    block = mmap.mmap(-1, size + LINE + is_large * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if is_large:
        with contextlib.suppress(OSError):  # a kernel without huge pages
            block.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(block, np.uint8)
    return array[-address(array) % _HUGE_PAGE * is_large :][:size]


def reserve(shape: Sequence[int], dtype: str) -> np.ndarray:
    """An array of which only the pages that are written take memory, so that it can be filled in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        block = mmap.mmap(-1, size + LINE, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except OSError as error:
        raise InputError(f"the system refuses {size / 2**30:.1f} GiB for a cache; lower max_new_tokens") from error
    return np.frombuffer(block, dtype, math.prod(shape)).reshape(shape)


def address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def give_back() -> None:
    """Returns freed memory to the system. glibc would keep the holes that tensors of middling size leave."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
