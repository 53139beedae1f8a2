"""A rule takes the result that torch worked out, then the op's arguments.

It raises NotImplementedError for a form that it does not cover, which then becomes a foreign node.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphopt.errors import UnsupportedError
from graphopt.ir.sizes import Shape

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
_WHOLE_TYPES = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64


class Result(NamedTuple):
    shape: Shape
    dtype: torch.dtype


def has_type(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype in _WHOLE_TYPES


def narrowed(dtype: torch.dtype) -> torch.dtype:
    """Graphs compute in float32, whatever the checkpoint held."""
    if not has_type(dtype):
        raise UnsupportedError(f"inputs, outputs and weights cannot be {dtype}; use real numbers and signed integers")
    return torch.float32 if dtype.is_floating_point else dtype


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
