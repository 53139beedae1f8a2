"""How far one model's answers are from the first model's, by the measures of the quality budget."""

import math
from collections.abc import Mapping

from torch import Tensor, from_numpy

from graphopt.comparing.calls import Call
from graphopt.comparing.contenders import Contender
from graphopt.quality import Tally, guess_kind, is_computed

Answer = Mapping[str, Tensor]


class Agreement:
    def __init__(self, first: Contender, other: Contender) -> None:
        self._first, self._other = first, other
        self._pairs: dict[str, str] | None = None
        self._tallies: dict[str, Tally] = {}

    def add(self, call: Call, wanted: Answer, found: Answer) -> None:
        if self._pairs is None:
            self._pairs = _pairs(wanted, found)
            self._tallies = {old: Tally(self._kind(old, new, wanted[old])) for old, new in self._pairs.items()}
        for old, new in self._pairs.items():
            sides = [(self._first, old, wanted[old]), (self._other, new, found[new])]
            self._tallies[old].add(found[new], wanted[old], _real_positions(call, sides))

    def measures(self) -> dict[str, dict[str, float]]:
        """Empty if the two have no output in common."""
        return {name: tally.measures() for name, tally in self._tallies.items()}

    def _kind(self, old: str, new: str, example: Tensor) -> str:
        guess = guess_kind(old, example.shape, self._first.model) if example.is_floating_point() else "ids"
        return self._first.kinds.get(old) or self._other.kinds.get(new) or guess


def is_finite(measures: Mapping[str, Mapping[str, float]]) -> bool:
    return all(math.isfinite(value) for output in measures.values() for value in output.values())


def _pairs(wanted: Answer, found: Answer) -> dict[str, str]:
    """Outputs are matched by name or, where no name is shared, in order. Their shapes must agree."""
    pairs = {name: name for name in wanted if name in found} or dict(zip(wanted, found))
    return pairs if all(wanted[old].shape == found[new].shape for old, new in pairs.items()) else {}


def _real_positions(call: Call, sides: list[tuple[Contender, str, Tensor]]) -> Tensor | None:
    """Where an output that has a value for each token has no padding."""
    _, name, output = sides[0]
    if output.ndim < 2 or output.shape != sides[1][2].shape:
        return None
    if output.ndim == 2 and any(_has_fixed_width(model, name) for model, name, _ in sides):
        return None
    is_decoded = "decoder_input_ids" in call.arrays and not name.startswith("encoder")
    mask = call.arrays.get("decoder_attention_mask" if is_decoded else "attention_mask")
    if mask is not None and mask.shape == output.shape[:2]:
        return from_numpy(mask != 0).reshape(*mask.shape, *[1] * (output.ndim - 2))
    skipping = (x for model, name, x in sides if model.skips_padding and not _has_fixed_width(model, name))
    return next((is_computed(x) for x in skipping if x.is_floating_point()), None)


def _has_fixed_width(model: Contender, name: str) -> bool:
    """Such as a classifier's scores, which may happen to be as wide as a call is long."""
    shape = model.shapes.get(name, [])
    has_free_length = model.signature is not None and any(size != "batch" for size in model.signature.limits)
    return has_free_length and len(shape) > 1 and isinstance(shape[1], int)
