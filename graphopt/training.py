"""A traced and rewritten model as a `torch.nn.Module`: train it as you like, and then give it to `optimize`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt.ir import Graph, Node
from graphopt.ir.trainable import TrainableGraph
from graphopt.runtime.outputs import assemble, names
from graphopt.runtime.signature import Input, Signature


class Trainable(torch.nn.Module):
    """Called as the model was. It was traced in evaluation mode, so it has no dropout and takes no labels."""

    def __init__(
        self,
        layers: TrainableGraph,
        signature: Signature,
        real_positions: Mapping[int, Node],
        files: dict[str, bytes],
        kinds: Sequence[str],
    ) -> None:
        super().__init__()
        self.layers, self.signature, self.real_positions, self.files = layers, signature, real_positions, files
        self.output_kinds = {name: kind for name, kind in zip(names(signature.structure), kinds) if kind != "ids"}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs, _ = self.signature.check(self.signature.named(args, kwargs), _tensor, _filled)
        return assemble(self.signature.structure, self.layers(inputs))

    @property
    def auxiliary_loss(self) -> Tensor:
        """Of the last call, to add to your own: the routers' balance losses, already weighted."""
        return self.layers.auxiliary_loss

    @property
    def graph(self) -> Graph:
        return self.layers.graph()


def _tensor(entry: Input, value: Any) -> Tensor:
    checked = torch.tensor(entry.convert(value))
    return value.float() if getattr(value, "requires_grad", False) else checked


def _filled(entry: Input, shape: list[int]) -> Tensor:
    return torch.from_numpy(entry.filled(shape))
