"""Products in bfloat16, for fitting and training. Their error is far below what is being fitted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_SMALLEST = 64  # rows, inputs and outputs: a smaller product gains nothing, and may be of positions or a router's


class RoughProducts(TorchFunctionMode):
    """Only where the processor has the instructions, with which they take under half the time.

    `torch.autocast` would also round the product that makes rotary angles, which is wrong past position 256.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_faster = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
        self._rounded: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    def _weight(self, weight: Tensor) -> Tensor:
        """Rounded once, unless it is being trained. It is held too, so that no other takes its address."""
        if weight.requires_grad:
            return weight.bfloat16()
        if (key := (weight.data_ptr(), weight.shape, weight.stride())) not in self._rounded:
            self._rounded[key] = weight, weight.bfloat16()
        return self._rounded[key][1]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and self._is_faster and not kwargs:
            x, weight, *bias = args
            if min(*weight.shape, x.numel() // weight.shape[-1]) >= _SMALLEST and x.dtype == torch.float32:
                y = F.linear(x.bfloat16(), self._weight(weight)).float()
                return y if not bias or bias[0] is None else y.add_(bias[0])
        return func(*args, **(kwargs or {}))
