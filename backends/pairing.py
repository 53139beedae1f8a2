"""Winograd's inner product (1968): with 7 bits, two products cost one multiplication and two additions.

    x1 w1 + x2 w2 = (x1 + w2)(x2 + w1) - x1 x2 - w1 w2

The last two terms are summed once for each row and once for each column. Seven bits let each bracket fit in a byte,
once x1 is raised and x2 lowered by 64. Where additions have units of their own, pairing two words of every three keeps
all units busy, and gives the same integers in two thirds of the time.
"""

import torch

from graphopt.ir import Node

CHUNK = 48  # words, of four channels each; those after the last whole chunk are not paired
SHIFT = 64


def pair_sums(weight: Node) -> torch.Tensor:
    """What pairing adds to each column, whatever the row."""
    paired = weight.tensor[:, : weight.shape[1] // (4 * CHUNK) * 4 * CHUNK].unflatten(1, (-1, 3, 4))
    first, second = paired[:, :, 0].short(), paired[:, :, 1].short()
    return (first * second + SHIFT * (first - second)).sum((1, 2), dtype=torch.int32)
