"""Weights in memory, laid out for the kernels. A folder holds them plain, so that it does not depend on a layout.

`panels` holds a matrix [columns, depth] as [columns / 16, depth in 32-bit words, 16], padded with zeros.
`gated panels` does so for each half of the columns, and `8 panels` or `8 gated panels` for each of eight experts.
`transposed` holds a matrix of bytes as [depth, columns], with each row padded to whole cache lines.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphopt.runtime.memory import Kind, address, allocate, rounded

PANEL = 16


def weight_uses(program: Mapping[str, Any]) -> dict[tuple[str, str], None]:
    """Each weight's name with each of its layouts. A decoding step's come first, as it gains most from their order."""
    stages = (stage for x in (*reversed(program.get("parts", {}).values()), program) for stage in x["stages"])
    operands = (operand for stage in stages for step in stage["steps"] for operand in step["operands"])
    return dict.fromkeys((operand["weight"], operand["layout"]) for operand in operands if "weight" in operand)


class Weights:
    """Each tensor is held once for each layout that the program reads it in, in the order of use."""

    def __init__(
        self, program: Mapping[str, Any], kinds: Mapping[str, Kind], read: Callable[[str], np.ndarray]
    ) -> None:
        uses = weight_uses(program)
        used = {name for name, _ in uses}
        uses |= dict.fromkeys((name, "plain") for name in kinds if name not in used)
        sizes = {(name, layout): _bytes(kinds[name], layout) for name, layout in uses}
        self.kinds, self._held = kinds, {}
        block = allocate(sum(map(rounded, sizes.values())))
        for (name, layout), size in sizes.items():
            self._held[name, layout], block = block[:size], block[rounded(size) :]
            _arrange(read(name), layout, self._held[name, layout])

    @classmethod
    def for_program(cls, program: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "Weights":
        return cls(program, {name: Kind(x.shape, x.dtype) for name, x in arrays.items()}, arrays.__getitem__)

    def address(self, name: str, layout: str) -> int:
        return address(self._held[name, layout])

    def plain(self, name: str) -> np.ndarray:
        """A copy of the tensor as the graph has it."""
        shape, dtype = kind = self.kinds[name]
        layout = min((layout for held, layout in self._held if held == name), key="plain".__ne__)
        if layout == "plain":
            return self._held[name, layout].view(dtype).reshape(shape).copy()
        if layout == "transposed":
            return self._held[name, layout].view(dtype).reshape(shape[1], -1)[:, : shape[0]].T.copy()
        parts, _, words, _ = grid = _grid(kind, layout)
        rows = self._held[name, layout].view(np.int32).reshape(grid).swapaxes(2, 3).copy().reshape(parts, -1, words)
        return np.ascontiguousarray(rows.view(dtype)[:, : shape[0] // parts, : shape[1]]).reshape(shape)


def stacking(layout: str) -> tuple[int, int, list[str]]:
    """The experts and the halves that a layout's name begins with, and its other words."""
    words = layout.split()
    experts = int(words.pop(0)) if words[0].isdigit() else 1
    return experts, 1 + ("gated" in words), [word for word in words if word != "gated"]


def _grid(kind: Kind, layout: str) -> tuple[int, int, int, int]:
    parts = math.prod(stacking(layout)[:2])
    return parts, -(-kind.shape[0] // parts // PANEL), -(-kind.shape[1] * kind.dtype.itemsize // 4), PANEL


def _bytes(kind: Kind, layout: str) -> int:
    if layout == "transposed":
        return kind.shape[1] * rounded(kind.shape[0])
    return kind.bytes if layout == "plain" else 4 * math.prod(_grid(kind, layout))


def _arrange(array: np.ndarray, layout: str, memory: np.ndarray) -> None:
    if layout == "plain":
        memory.view(array.dtype)[:] = array.ravel()
        return
    if layout == "transposed":
        memory.view(array.dtype).reshape(array.shape[1], -1)[:, : len(array)] = array.T
        return
    parts, panels, words, _ = grid = _grid(Kind(array.shape, array.dtype), layout)
    rows = array.reshape(parts, -1, array.shape[1])
    padding = (0, 0), (0, panels * PANEL - rows.shape[1]), (0, words * 4 // array.itemsize - rows.shape[2])
    rows = np.pad(rows, padding) if np.any(padding) else rows
    memory.view(np.int32).reshape(grid)[:] = rows.view(np.int32).reshape(parts, panels, PANEL, words).swapaxes(2, 3)
