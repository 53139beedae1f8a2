"""Fits routers and narrow layers to a dense layer's work, by clustering and least squares. No gradient is taken."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from graphopt.ir import Node, ops

_ROUNDS = 12  # of k-means
_CLUSTERED_ROWS = 2**15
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
    def of(cls, ffn: Node) -> "Layer":
        pairs = ffn.args[1:3], ffn.args[3:5]
        up, down = (Affine(w.tensor, b.tensor if b else torch.zeros(w.shape[0])) for w, b in pairs)
        return cls(up, down, **ffn.attrs)

    @property
    def width(self) -> int:
        return self.down.weight.shape[1]

    def hidden(self, x: Tensor) -> Tensor:
        return ops.linear(x, *self.up, None, activation=self.activation, gated=self.gated)

    def part(self, neurons: Tensor, down: Affine) -> "Layer":
        rows = torch.cat([neurons, neurons + self.width]) if self.gated else neurons
        return Layer(Affine(self.up.weight[rows], self.up.bias[rows]), down, self.activation, self.gated)


class Rows(NamedTuple):
    """What enters a layer, what should leave it, and how much each row's squared error counts."""

    x: Tensor
    y: Tensor
    weight: Tensor

    def at(self, rows: Tensor) -> "Rows":
        return Rows(self.x[rows], self.y[rows], self.weight[rows])


def _random(count: int, of: int, seed: int = 0) -> Tensor:
    return torch.randperm(of, generator=torch.Generator().manual_seed(seed))[:count]


def _centred(values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """In place: less their mean, and scaled so that plain sums of squares are weighted ones. Gives the mean too."""
    mean = weight @ values / weight.sum()
    return values.sub_(mean).mul_(weight.sqrt()[:, None]), mean


def _by_importance(layer: Layer, centred: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(centred, dim=0) * layer.down.weight.norm(dim=0)).argsort(descending=True)


def _ridge(centred: Tensor, mean: Tensor, rows: Rows, prior: Tensor) -> Affine:
    """Least squares, drawn towards the `prior` weights, so that a neuron that the samples never woke keeps its own."""
    y, y_mean = _centred(rows.y.clone(), rows.weight)
    gram = (centred.T @ centred).double()
    pull = 0.02 * gram.diagonal() + 0.01 * gram.diagonal().mean() + 1e-12
    wanted = (centred.T @ y).double() + pull[:, None] * prior.T
    weight = torch.cholesky_solve(wanted, torch.linalg.cholesky(gram + pull.diag())).T.float()
    return Affine(weight, y_mean - weight @ mean)


def narrowed(layer: Layer, rows: Rows, width: int) -> Layer:
    """The neurons that matter most on these rows, with a new down projection that makes up for the others."""
    hidden, mean = _centred(layer.hidden(rows.x), rows.weight)
    kept = _by_importance(layer, hidden)[:width]
    return layer.part(kept, _ridge(hidden[:, kept], mean[kept], rows, layer.down.weight[:, kept]))


def clustering_router(x: Tensor, count: int) -> Affine:
    """Spherical k-means on the standardised rows, as one linear."""
    x = x[_random(_CLUSTERED_ROWS, len(x))]
    mean, spread = x.mean(0), x.std(0)
    spread = spread.clamp(min=float(spread.mean()) / 100 + 1e-12)
    points = F.normalize(x := (x - mean) / spread)
    centres = points[:count]
    for turn in range(_ROUNDS):
        sums = torch.zeros_like(centres).index_add(0, (points @ centres.T).argmax(1), points)
        centres = F.normalize(sums.where(sums.any(1, keepdim=True), points[_random(count, len(x), turn + 1)]))
    weight = centres * _SCORE_SPREAD / (x @ centres.T).std().clamp(min=1e-12) / spread
    return Affine(weight, -weight @ mean)


def narrow_experts(layer: Layer, rows: Rows, choices: Tensor, count: int, width: int) -> list[Layer]:
    """Each also learns from a few tokens of every kind, as some will stray to it."""
    own = ((choices == expert).nonzero()[:, 0] for expert in range(count))
    strays = (_random(layer.width // 4 + 2, len(choices), expert) for expert in range(count))
    return [narrowed(layer, rows.at(torch.cat(pair)), width) for pair in zip(own, strays)]


class Split(NamedTuple):
    router: Affine
    shared: Layer
    experts: list[Layer]


def split_experts(layer: Layer, rows: Rows, count: int, size: int, shared: int, k: int) -> Split:
    """Every token runs the neurons that matter most. The rest are dealt out, those that fire together to one expert."""
    hidden, strength = layer.hidden(rows.x), layer.down.weight.norm(dim=0)
    order = _by_importance(layer, _centred(hidden.clone(), rows.weight)[0])
    common, others = order[:shared], order[shared:][: count * size]
    groups = others[_equal_clusters(hidden[_random(2048, len(hidden))][:, others].abs().T, count)]
    loudness = torch.stack([(hidden[:, group] * strength[group]).norm(dim=1) for group in groups], 1)
    router = _ridge(*_centred(rows.x.clone(), rows.weight), rows._replace(y=loudness), torch.zeros(1, 1))
    runs = torch.zeros(len(hidden), count).scatter(1, router(rows.x).topk(k).indices, 1)
    neurons = torch.cat([common, groups.flatten()])
    hidden = torch.cat([hidden[:, neurons], runs], 1)  # an expert's bias is the weight of a neuron that is always 1
    hidden[:, shared:-count].unflatten(1, groups.shape).mul_(runs[..., None])
    down = _ridge(*_centred(hidden, rows.weight), rows, F.pad(layer.down.weight[:, neurons], (0, count)))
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
