"""Smoothing: a few large channels would set every token's range, so part of their size moves into the weights.

x W' + b = ((x - centre) * factor) (W / factor)' + (b + centre W')
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt.passes.calibration import Activations

_STRENGTHS = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Smoothing:
    centre: Tensor
    factor: Tensor

    @property
    def offset(self) -> Tensor:
        return -self.centre * self.factor

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.factor + self.offset


def choose_smoothing(seen: Activations, weight: Tensor, strength: float | None, ranges: str) -> Smoothing | None:
    """The smoothing with the least rounding noise, on rows that it was not fitted to. None if it does not help."""
    if strength == 0 or len(seen.rows) < 8:
        return None
    size, gain = weight.abs(), weight.square().sum(0)

    def fit(rows: Tensor, strength: float) -> Smoothing:
        centre = rows.mean(0)
        spreads = (rows - centre).pow(4).mean(0).pow(0.25), gain.sqrt()
        # A channel that is quiet in the samples may be loud later, so none is turned up far past the usual one.
        spread, weight_spread = (x.clamp(min=max(float(x.median()) / 2, float(x.max()) / 1e4, 1e-12)) for x in spreads)
        factor = weight_spread ** (1 - strength) / spread**strength
        return Smoothing(centre, factor / factor.median())

    def noise(smoothing: Smoothing | None, rows: Tensor) -> float:
        rows, factor = (smoothing(rows), smoothing.factor) if smoothing else (rows, torch.ones_like(gain))
        span = rows.amax(1) - rows.amin(1) if ranges == "token" else rows.max() - rows.min()
        from_rows = (span / 255).square().mean() * (gain / factor.square()).sum()
        from_weights = ((size / factor).amax(1) / 127).square().sum() * rows.square().sum(1).mean()
        return float(from_rows + from_weights)

    if strength is None:
        fitted, held = seen.rows.chunk(2)
        options = {None: noise(None, held)} | {option: noise(fit(fitted, option), held) for option in _STRENGTHS}
        strength = min(options, key=options.__getitem__)
    return None if strength is None else fit(seen.rows, strength)
