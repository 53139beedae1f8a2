"""Weights as GPU kernels read them. A folder holds them plain.

Both layouts take a matmul's outputs in groups of 32, padded with zeros. If `gated`, groups of the two halves alternate.
A name that begins with a count holds that many experts, one after the other.

`slabs TYPE` is a matrix [outputs, depth] whose rows are padded to whole slabs. A tensor core gives lane t the outputs
8j + 2t + e, so those rows hold outputs 8t + 2j + e, and each lane gets eight neighbours.
`columns` is a matrix [factors, outputs].
"""

import numpy as np

from graphopt.runtime.weights import stacking

COLUMNS = 32
SLAB = 128  # bytes
_SHUFFLED = np.arange(COLUMNS).reshape(4, 4, 2).swapaxes(0, 1).ravel()


def arranged(array: np.ndarray, layout: str) -> np.ndarray:
    experts, halves, words = stacking(layout)
    match words:
        case ["columns"]:
            array = _groups(array.T, experts, halves).reshape(-1, len(array)).T
        case ["slabs", dtype]:
            array = _to_bfloat16(array) if dtype == "bfloat16" else array.astype(dtype, copy=False)
            array = np.pad(array, ((0, 0), (0, -array.shape[1] % (SLAB // array.itemsize))))
            array = _groups(array, experts, halves)[..., _SHUFFLED, :]
    return np.ascontiguousarray(array)


def _groups(rows: np.ndarray, experts: int, halves: int) -> np.ndarray:
    rows = rows.reshape(experts * halves, -1, rows.shape[1])
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % COLUMNS), (0, 0)))
    return rows.reshape(experts, halves, -1, COLUMNS, rows.shape[2]).swapaxes(1, 2)


def _to_bfloat16(array: np.ndarray) -> np.ndarray:
    """To the nearest, and to even on a tie."""
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    return np.where(np.isnan(array), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)
