"""What a model's inputs and outputs are to generation, as `decoder.json` holds it."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from graphopt.runtime.memory import Kind

FILE = "decoder.json"


class Pool(NamedTuple):
    """One tensor of a cache, by the type and the shape of an entry."""

    dtype: str
    shape: list[int]

    def kind(self, entries: int) -> Kind:
        return Kind((entries, *self.shape), np.dtype(self.dtype))


class Pools(NamedTuple):
    own: list[Pool]  # for the tokens that are written
    source: list[Pool]  # for an encoder's

    @property
    def entry_bytes(self) -> list[int]:
        return [sum(pool.kind(1).bytes for pool in pools) for pools in self]


@dataclass(frozen=True)
class Roles:
    ids: str  # the input that takes the tokens which the model writes
    scores: int  # the output that scores the next
    masks: list[str]  # these three are the other inputs that have a value for each of those tokens
    positions: list[str]
    repeated: list[str]  # a new token takes the value of the one before
    pools: Pools | None = None  # None: there is no cache, and each token takes a whole forward pass
    source_tokens: str = "0"  # a formula: the most entries that an encoder adds

    @property
    def carried(self) -> list[str]:
        """What a step is told of each token."""
        return [self.ids, *self.repeated]

    @property
    def by_token(self) -> list[str]:
        return [*self.carried, *self.masks, *self.positions]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Roles":
        pools = data["pools"] and Pools(*([Pool(*pool) for pool in kind] for kind in data["pools"]))
        return cls(**{**data, "pools": pools})
