"""Fits routers and narrow layers to a dense layer's work, by clustering and least squares. No gradient is taken."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from graphopt.ir import Node, ops
from graphopt.passes.rough import RoughProducts

_ROUNDS = 8  # of each alternation
_ROUTED_ROWS = 2**15  # that a router is fitted to
_ROUTED_VALUES = 2**25  # and their neurons
_COMPARED = 4096  # neurons at once, as that takes cubic time
_SCORE_SPREAD = 0.1  # small, so that gates start nearly level and training can still move a router


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Layer:
    """A feed-forward layer's weights."""

    up: Affine
    down: Affine
    activation: str
    gated: bool

    @classmethod
    def of(cls, ffn: Node) -> Layer:
        pairs = ffn.args[1:3], ffn.args[3:5]
        up, down = (Affine(w.tensor, b.tensor if b else torch.zeros(w.shape[0])) for w, b in pairs)
        return cls(up, down, **ffn.attrs)

    @property
    def width(self) -> int:
        return self.down.weight.shape[1]

    def hidden(self, x: Tensor) -> Tensor:
        with RoughProducts():
            return ops.linear(x, *self.up, None, activation=self.activation, gated=self.gated)

    def part(self, neurons: Tensor, down: Affine) -> Layer:
        rows = torch.cat([neurons, neurons + self.width]) if self.gated else neurons
        return Layer(Affine(self.up.weight[rows], self.up.bias[rows]), down, self.activation, self.gated)


class Rows(NamedTuple):
    """What enters a layer, what should leave it, and how much each row's squared error counts."""

    x: Tensor
    y: Tensor
    weight: Tensor
    worth: Tensor  # of each neuron: see `neuron_worth`

    def at(self, rows: Tensor) -> Rows:
        return Rows(self.x[rows], self.y[rows], self.weight[rows], self.worth)


def _random(count: int, of: int, seed: int = 0) -> Tensor:
    return torch.randperm(of, generator=torch.Generator().manual_seed(seed))[:count]


def _centred(values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """In place: less their mean, and scaled so that plain sums of squares are weighted ones. Gives the mean too."""
    mean = weight @ values / weight.sum()
    return values.sub_(mean).mul_(weight.sqrt()[:, None]), mean


def neuron_worth(layer: Layer, x: Tensor, stream: Tensor, weight: Tensor) -> Tensor:
    """The error that a unit of a neuron's variance leaves if it is dropped.

    That is its reach into the stream, each channel by its own spread, times the share that no others explain.
    """
    spread = torch.linalg.vector_norm(_centred(stream.clone(), weight)[0], dim=0)
    reach = (layer.down.weight / spread.clamp(min=float(spread.mean()) / 10 + 1e-12)[:, None]).square().sum(0)
    unexplained = []
    for neurons in F.normalize(_centred(layer.hidden(x), weight)[0], dim=0).split(_COMPARED, 1):
        correlation = (neurons.T @ neurons).fill_diagonal_(1.05)
        unexplained.append(1 / torch.cholesky_inverse(torch.linalg.cholesky(correlation)).diagonal())
    return F.normalize(reach * torch.cat(unexplained), dim=0)


def _by_importance(centred: Tensor, worth: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(centred, dim=0).square() * worth).argsort(descending=True)


class _Ridge:
    """Least squares on these features, drawn towards prior weights, and the more so the fewer rows there are.

    A neuron that the samples never woke therefore keeps its own weights.
    """

    def __init__(self, centred: Tensor, mean: Tensor, weight: Tensor) -> None:
        self._centred, self._mean, self._weight, gram = centred, mean, weight, centred.T @ centred
        strength = min(max(0.4 * len(gram) / len(centred), 0.01), 0.5)
        self._pull = strength * (gram.diagonal() + gram.diagonal().mean()) + 1e-12
        self._factor = torch.linalg.cholesky(gram + self._pull.diag())

    def __call__(self, y: Tensor, prior: Tensor | None = None) -> Affine:
        y, y_mean = _centred(y.clone(), self._weight)
        wanted = self._centred.T @ y + (0 if prior is None else self._pull[:, None] * prior.T)
        weight = torch.cholesky_solve(wanted, self._factor).T
        return Affine(weight, y_mean - weight @ self._mean)


def regression(x: Tensor, y: Tensor, weight: Tensor, prior: Tensor | None = None) -> Affine:
    return _Ridge(*_centred(x.clone(), weight), weight)(y, prior)


def _linear_fit(x: Tensor) -> Callable[[Tensor], Affine]:
    """With every channel at one scale, and every row counting alike."""
    spread, ones = _spread(x), torch.ones(len(x))
    ridge = _Ridge(*_centred(x / spread, ones), ones)
    return lambda y: (fit := ridge(y))._replace(weight=fit.weight / spread)


def _spread(x: Tensor) -> Tensor:
    spread = x.std(0)
    return spread.clamp(min=float(spread.mean()) / 100 + 1e-12)


def narrowed(layer: Layer, rows: Rows, width: int) -> Layer:
    """The neurons that matter most on these rows, with a new down projection that makes up for the others."""
    hidden, mean = _centred(layer.hidden(rows.x), rows.weight)
    kept = _by_importance(hidden, rows.worth)[:width]
    ridge = _Ridge(hidden.index_select(1, kept), mean[kept], rows.weight)
    return layer.part(kept, ridge(rows.y, layer.down.weight[:, kept]))


def clustering_router(x: Tensor, count: int) -> Affine:
    """Spherical k-means on the standardised rows, as one linear."""
    x = x[_random(_ROUTED_ROWS, len(x))]
    mean, spread = x.mean(0), _spread(x)
    points = F.normalize(x := (x - mean) / spread)
    centres = points[:count]
    for turn in range(_ROUNDS):
        sums = torch.zeros_like(centres).index_add(0, (points @ centres.T).argmax(1), points)
        centres = F.normalize(sums.where(sums.any(1, keepdim=True), points[_random(count, len(x), turn + 1)]))
    return _levelled(Affine(centres / spread, -centres / spread @ mean), x @ centres.T)


def _levelled(router: Affine, scores: Tensor) -> Affine:
    scale = _SCORE_SPREAD / (scores - scores.mean(1, keepdim=True)).std().clamp(min=1e-12)
    return Affine(router.weight * scale, router.bias * scale)


def narrowing_router(layer: Layer, rows: Rows, count: int, width: int) -> Affine:
    """In turn, each expert takes its tokens' best neurons, and the router learns what each would lose of a token."""
    rows = rows.at(_random(min(_ROUTED_ROWS, _ROUTED_VALUES // layer.width), len(rows.x)))
    power = layer.hidden(rows.x).square_().mul_(rows.worth).mul_(rows.weight[:, None])
    router, fit = clustering_router(rows.x, count), _linear_fit(rows.x)
    for _ in range(_ROUNDS):
        totals = F.one_hot(router(rows.x).argmax(1), count).float().T @ power
        lost = power @ torch.ones_like(totals).scatter(1, totals.topk(width).indices, 0).T
        router = fit(-(lost + lost.mean() / 1000 + 1e-30).log())
    weight, bias = (part - part.mean(0) for part in router)
    return _levelled(Affine(weight, bias), router(rows.x))


def narrow_experts(layer: Layer, rows: Rows, choices: Tensor, count: int, width: int) -> list[Layer]:
    """Each also learns from a few tokens of every kind, as some will stray to it."""
    own = ((choices == expert).nonzero()[:, 0] for expert in range(count))
    strays = (_random(layer.width // 32 + 16, len(choices), expert) for expert in range(count))
    return [narrowed(layer, rows.at(torch.cat(pair)), width) for pair in zip(own, strays)]


class Split(NamedTuple):
    router: Affine
    shared: Layer
    experts: list[Layer]


def split_experts(layer: Layer, rows: Rows, count: int, size: int, shared: int, k: int) -> Split:
    """Every token runs the neurons that matter most. The rest are dealt out, those that fire together to one expert."""
    hidden, strength = layer.hidden(rows.x), rows.worth.sqrt()
    order = _by_importance(_centred(hidden.clone(), rows.weight)[0], rows.worth)
    common, others = order[:shared], order[shared:][: count * size]
    groups = others[_equal_clusters(hidden[_random(2048, len(hidden))][:, others].abs().T, count)]
    loudness = torch.stack([(hidden[:, group] * strength[group]).norm(dim=1) for group in groups], 1)
    router = _linear_fit(rows.x)(loudness * rows.weight.sqrt()[:, None])
    runs = torch.zeros(len(hidden), count).scatter(1, router(rows.x).topk(k).indices, 1)
    neurons = torch.cat([common, groups.flatten()])
    hidden = torch.cat([hidden[:, neurons], runs], 1)  # an expert's bias is the weight of a neuron that is always 1
    hidden[:, shared:-count].unflatten(1, groups.shape).mul_(runs[..., None])
    down = _Ridge(*_centred(hidden, rows.weight), rows.weight)(rows.y, F.pad(layer.down.weight[:, neurons], (0, count)))
    first, *weights, biases = down.weight.split([shared, *[size] * count, count], 1)
    experts = [layer.part(group, Affine(*own)) for group, *own in zip(groups, weights, biases.T)]
    return Split(router, layer.part(common, Affine(first, down.bias)), experts)


def _equal_clusters(points: Tensor, count: int) -> Tensor:
    """[count, size] numbers of points. Each centre in turn takes the nearest that are left."""
    points = F.normalize(points - points.mean(1, keepdim=True))
    groups = _random(len(points), len(points)).reshape(count, -1)
    for turn in range(_ROUNDS):
        nearness = F.normalize(points[groups].sum(1)) @ points.T
        for centre in _random(count, count, turn):
            groups[centre] = nearness[centre].topk(groups.shape[1]).indices
            nearness[:, groups[centre]] = -2
    return groups
