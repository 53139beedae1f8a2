"""Smoothing: a few large channels would set every token's range, so part of their size moves into the weights.

    x W' + b = ((x - centre) * factor) (W / factor)' + (b + centre W')

Trained transformers also have two or three channels that are a hundred times the rest on some tokens, which no factor
cures. These outliers get the factor zero, and their share of the product is added in float32.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt.passes.calibration import Activations

_STRENGTHS = (0.25, 0.5, 0.75)
_FEW, _MANY = 2, 8  # outliers
_DROWNING = 2  # times the size of the quietest tenth of the rows
_WORTHWHILE = 0.7  # of the noise may remain, for more outliers to be worth their time


@dataclass(frozen=True, eq=False)
class Smoothing:
    centre: Tensor
    factor: Tensor
    outliers: Tensor
    moves_weights: bool = True

    @property
    def offset(self) -> Tensor:
        return -self.centre * self.factor

    @property
    def inverse(self) -> Tensor:
        return (1 / self.factor).index_fill(0, self.outliers, 0)

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.factor + self.offset


def _has_quiet_rows(rows: Tensor) -> bool:
    """Such as the pauses in speech. A centre that is far larger than they are would drown them in its rounding."""
    usual = rows.index_fill(1, rows.mean(0).abs().topk(min(_MANY, rows.shape[1] // 32)).indices, 0)
    return bool(usual.mean(0).norm() > _DROWNING * usual.norm(dim=1).quantile(0.1))


class _Fit:
    """The sizes of a layer's channels, from which any smoothing follows."""

    def __init__(self, rows: Tensor, gain: Tensor, keeps_zeros: bool) -> None:
        self.centre = rows.mean(0) * (not keeps_zeros and not _has_quiet_rows(rows))
        squares = (rows - self.centre).double().square()
        self.loudest = (squares.mean(0) * gain).argsort(descending=True)
        # A channel that is quiet in the samples may be loud later, so none is turned up far past the usual one.
        self.spread, self.weight_spread = (
            x.clamp(min=max(float(x.median()) / 2, float(x.max()) / 1e4, 1e-12)).float()
            for x in (squares.square().mean(0).pow(0.25), gain.sqrt())
        )

    def __call__(self, strength: float, outliers: int) -> Smoothing:
        factor, chosen = self.weight_spread ** (1 - strength) / self.spread**strength, self.loudest[:outliers]
        return Smoothing(
            self.centre.index_fill(0, chosen, 0), (factor / factor.median()).index_fill(0, chosen, 0), chosen
        )


def centring(seen: Activations, weight: Tensor) -> Smoothing:
    """All that can be done for a tied weight, which must stay as it is."""
    smoothing = _Fit(seen.rows, weight.square().sum(0), seen.is_sparse)(0, min(_MANY, weight.shape[1] // 32))
    return Smoothing(smoothing.centre, smoothing.factor.sign(), smoothing.outliers, moves_weights=False)


def choose_smoothing(seen: Activations, weight: Tensor, strength: float | None, ranges: str) -> Smoothing | None:
    """The smoothing with the least rounding noise, on rows that it was not fitted to. None if it does not help."""
    if strength == 0 or len(seen.rows) < 8:
        return None
    size, gain = weight.abs(), weight.square().sum(0)
    fitted, held = seen.rows.chunk(2)
    trial = _Fit(fitted, gain, seen.is_sparse)

    def noise(smoothing: Smoothing | None) -> float:
        rows, inverse = (smoothing(held), smoothing.inverse) if smoothing else (held, torch.ones_like(gain))
        span = rows.amax(1) - rows.amin(1) if ranges == "token" else rows.max() - rows.min()
        from_rows = (span / 255).square().mean() * (gain * inverse.square()).sum()
        from_weights = ((size * inverse).amax(1) / 127).square().sum() * rows.square().sum(1).mean()
        return float(from_rows + from_weights)

    # A few are always taken: the tokens that they are large on draw attention, which this measure cannot see.
    few, many = (min(count, len(gain) // 32) for count in (_FEW, _MANY))
    outliers = many if noise(trial(strength or 0.5, many)) < _WORTHWHILE * noise(trial(strength or 0.5, few)) else few
    if strength is None:
        noises = {None: noise(None)} | {option: noise(trial(option, outliers)) for option in _STRENGTHS}
        strength = min(noises, key=noises.__getitem__)
    return None if strength is None else _Fit(seen.rows, gain, seen.is_sparse)(strength, outliers)
