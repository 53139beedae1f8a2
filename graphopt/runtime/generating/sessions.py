"""The state of one call to `generate`: each row's tokens so far, and the scores of its next."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphopt.errors import InputError
from graphopt.runtime.generating.roles import Pools, Roles
from graphopt.runtime.runner import Bound, Runner
from graphopt.runtime.signature import Signature

_WIDTH_STEP = 64  # a step is prepared again only when its table of entries must widen
_LEAST_ENTRIES, _MOST_ENTRIES = 1024, 2**31 - 1
_KEPT_BYTES = 2**28  # a larger cache is given back when its call ends


class Prompts:
    """A call with each row's tokens moved to the left, so that its positions count from its own first."""

    def __init__(self, signature: Signature, roles: Roles, given: Mapping[str, np.ndarray], real: np.ndarray) -> None:
        self.signature, self.roles, self.lengths = signature, roles, real.sum(1)
        self.others = {name: x for name, x in given.items() if name not in roles.by_token}
        order = np.arange(len(real))[:, None], (~real).argsort(axis=1, stable=True)
        self.tokens = {name: np.where(real, given[name], 0)[order] for name in roles.carried if name in given}
        self._least = signature.limits.get(str(signature.input(roles.ids).shape[1]), [real.shape[1]])[0]

    def cut(self, length: int) -> "Prompts":
        """To the first few tokens of each row. Any repeated input takes its first value."""
        self.lengths = self.lengths.clip(max=length)
        for name in self.tokens.keys() & self.roles.repeated:
            self.tokens[name][:] = self.tokens[name][:, :1]
        return self

    def checked(self) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        self._widen(width := max(self.lengths.max(), self._least))
        positions = np.tile(np.arange(width), (len(self.lengths), 1))
        call = {**self.others, **{name: x[:, :width] for name, x in self.tokens.items()}}
        call |= dict.fromkeys(self.roles.masks, (positions < self.lengths[:, None]).astype(np.int64))
        return self.signature.check(call | dict.fromkeys(self.roles.positions, positions))

    def _widen(self, width: int) -> None:
        if (lack := width - self.tokens[self.roles.ids].shape[1]) > 0:
            self.tokens = {name: np.pad(x, ((0, 0), (0, lack))) for name, x in self.tokens.items()}

    def extend(self, tokens: np.ndarray, parents: np.ndarray | None) -> None:
        if parents is not None:
            by_row = {x.name for x in self.signature.inputs if x.shape[:1] == ["batch"]}
            self.others |= {name: x[parents] for name, x in self.others.items() if name in by_row}
            self.tokens, self.lengths = {name: x[parents] for name, x in self.tokens.items()}, self.lengths[parents]
        self._widen(self.lengths.max() + 1)
        rows = np.arange(len(tokens))
        for name, x in self.tokens.items():
            x[rows, self.lengths] = tokens if name == self.roles.ids else x[rows, self.lengths - 1]
        self.lengths = self.lengths + 1


class Session:
    scores: np.ndarray  # [rows, vocabulary]; the caller may change them, and the next step may overwrite them

    def advance(self, tokens: np.ndarray, parents: np.ndarray | None = None) -> np.ndarray:
        """Adds a token to each row, and gives the new scores. With `parents`, the rows first become those."""
        raise NotImplementedError


class Recomputing(Session):
    """A whole forward pass for each token."""

    def __init__(self, runner: Runner, prompts: Prompts) -> None:
        self._runner, self._prompts = runner, prompts
        self.scores = self._last_scores()

    def _last_scores(self) -> np.ndarray:
        scores = self._runner.run(*self._prompts.checked())[self._prompts.roles.scores]
        return scores[np.arange(len(scores)), self._prompts.lengths - 1]

    def advance(self, tokens: np.ndarray, parents: np.ndarray | None = None) -> np.ndarray:
        self._prompts.extend(tokens, parents)
        self.scores = self._last_scores()
        return self.scores


class Cache:
    """Room for entries, where the runner computes. On a CPU, room that is never written takes no memory."""

    def __init__(self, runner: Runner, pools: Pools, capacities: tuple[int, ...]) -> None:
        self.capacities = capacities
        self.own, self.source = (runner.pools([x.kind(count) for x in kind]) for count, kind in zip(capacities, pools))
        self.sizes = dict(zip(("own_capacity", "source_capacity"), capacities))
        self.inputs = {
            f"{name} pool {n}": x for name, xs in (("own", self.own), ("source", self.source)) for n, x in enumerate(xs)
        }


class Caches:
    """Lends caches out, and keeps the small ones for later calls."""

    def __init__(self, runner: Runner, pools: Pools) -> None:
        self._runner, self._pools, self._spare = runner, pools, list[Cache]()

    @contextlib.contextmanager
    def lend(self, *needed: int) -> Iterator[Cache]:
        if max(needed) > _MOST_ENTRIES:
            raise InputError(f"the cache would hold {max(needed):,} tokens; lower max_new_tokens, or split the batch")
        try:
            cache = self._spare.pop()
        except IndexError:
            cache = None
        if not cache or any(have < need for have, need in zip(cache.capacities, needed)):
            cache = Cache(self._runner, self._pools, tuple(max(need, _LEAST_ENTRIES) for need in needed))
        yield cache
        if np.dot(self._pools.entry_bytes, cache.capacities) <= _KEPT_BYTES:
            self._spare.append(cache)


class Cached(Session):
    def __init__(self, runner: Runner, cache: Cache, prompts: Prompts, call: Any, longest: int) -> None:
        """`call` is what `prompts.checked` gave, and `longest` the most positions that the model takes."""
        (inputs, sizes), roles, lengths = call, prompts.roles, prompts.lengths
        start = runner.bind("start", inputs | {"last position": lengths - 1}, sizes, [*cache.own, *cache.source])
        self.scores, own, *source = start(0)
        self._runner, self._cache, self._ids, self._longest = runner, cache, roles.ids, longest
        self._used, self._furthest = int(own.sum()), int(lengths.max())
        self._rows = {name: inputs[name][np.arange(len(lengths)), lengths - 1] for name in roles.carried}
        self._rows |= {"own entries": _runs(own, lengths), "own counts": lengths.copy()}
        for counts in source:
            self._rows |= {"source entries": _runs(counts, counts.ravel()), "source counts": counts.ravel()}
        self._step: Bound | None = None

    def advance(self, tokens: np.ndarray, parents: np.ndarray | None = None) -> np.ndarray:
        rows = self._rows
        if parents is not None and len(parents) == len(rows[self._ids]):
            for x in rows.values():
                x[:] = x[parents]
        elif parents is not None:
            rows.update({name: x[parents] for name, x in rows.items()})
            self._step, self._furthest = None, int(rows["own counts"].max())
        if not self._step or self._furthest >= rows["own entries"].shape[1]:
            self._step = self._prepared()
        rows[self._ids][:] = tokens
        (self.scores,) = self._step(self._used)
        rows["own entries"][self._numbers, rows["own counts"]] = self._numbers + self._used
        rows["own counts"] += 1
        self._used, self._furthest = self._used + len(tokens), self._furthest + 1
        return self.scores

    def _prepared(self) -> Bound:
        rows, width = self._rows, min((self._furthest // _WIDTH_STEP + 1) * _WIDTH_STEP, self._longest)
        old = rows["own entries"][:, :width]
        if rows["own entries"].shape[1] != width:
            rows["own entries"] = np.zeros((len(old), width), np.int32)
            rows["own entries"][:, : old.shape[1]] = old
        self._numbers = np.arange(len(old))
        sizes = {"rows": len(old), "width": width, "source_width": rows.get("source entries", old).shape[1]}
        return self._runner.bind("step", rows | self._cache.inputs, sizes | self._cache.sizes, self._cache.own)


def _runs(sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A table of the first `counts` entries of each row, where the rows' `sizes` entries lie one after another."""
    columns = np.arange(max(counts.max(), 1))
    return np.where(columns < counts[:, None], sizes.cumsum()[:, None] - sizes + columns, 0).astype(np.int32)
