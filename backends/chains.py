"""Without VNNI, x86 multiplies bytes into 16-bit sums, and widening those costs as much as the products did.

With 7 bits, a lane can take the products of two steps along the depth before it must be widened, whatever the weights.
Nearly all columns of trained weights allow a chain of four.
"""

import torch

from graphopt.ir import Node

SHORT, LONG = 2, 4  # steps, of four channels each
_MOST = (2**15 - 1) // 127  # that a lane's weights of one sign may add up to


def takes_long_chains(weight: Node) -> torch.Tensor:
    """Whether each column does, for any codes."""
    lanes = weight.tensor[:, : weight.shape[1] // (4 * LONG) * 4 * LONG].unflatten(1, (-1, LONG, 2, 2))
    highest, lowest = (x.sum((2, 4), dtype=torch.int16) for x in (lanes.clamp(min=0), lanes.clamp(max=0)))
    return ((highest <= _MOST) & (lowest >= -_MOST)).flatten(1).all(1).to(torch.uint8)
