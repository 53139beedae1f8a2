"""Rounds weights so that their errors cancel on the samples, as GPTQ does (Frantar et al. 2022).

With E the error and H = L L' the inputs' covariance, the output's error is |E L|^2. Columns are rounded from the last
to the first, and each makes up for the errors of those before it.
"""

import torch
from torch import Tensor

_FEWEST_ROWS = 128
_DEEPEST = 4096  # the factorisation takes cubic time
_AT_ONCE = 32  # columns that are rounded together
_DOUBT = 0.5


def round_weights(steps: Tensor, limit: int, rows: Tensor | None) -> Tensor:
    """Integers within the limit, for weights given in steps. `rows` are inputs of the layer."""
    if rows is None or len(rows) < _FEWEST_ROWS or rows.shape[1] > _DEEPEST or not rows.any():
        return steps.round().to(torch.int8)
    power = rows.square().sum(0)
    order = power.argsort()  # the loudest are rounded first, while most others can still make up for them
    rows, power, wanted = rows[:, order], power[order], steps.T[order]
    covariance = rows.T @ rows
    # Few rows show correlations that are not there, so the covariance is drawn towards its diagonal.
    covariance.diagonal().add_((power + power.mean() / 10) * (_DOUBT * len(power) / len(rows) + 0.02))
    factor = torch.linalg.cholesky(covariance)
    feedback = (factor / factor.diagonal()).T
    errors = torch.zeros_like(wanted)
    for end in range(len(order), 0, -_AT_ONCE):
        part = slice(max(end - _AT_ONCE, 0), end)
        target = torch.addmm(wanted[part], feedback[part, end:], errors[end:])
        errors[part] = wanted[part] - target.round().clamp(-limit, limit)
    return (wanted - errors).round().to(torch.int8)[order.argsort()].T
