"""Hugging Face's block-sparse attention, which `torch.export` can capture only at one length.

In evaluation mode its random blocks are all block 0. Its blocks count positions, padding included, and a short call
turns the model to full attention for good. So it is captured as plain attention, which is then given that pattern.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from graphopt.ir import Graph, Node
from graphopt.ir.blocks import Pattern

_SPARSE = "block_sparse"
_PENALTY = -1e4  # of a padded key


def _switches(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if vars(module).get("attention_type") == _SPARSE]


def _encoders(model: nn.Module) -> list[Any]:
    return [module for module in _switches(model) if hasattr(module, "create_masks_for_block_sparse_attn")]


def _patterns(model: nn.Module) -> dict[nn.Module, Pattern]:
    layers: list[Any] = [x for x in model.modules() if hasattr(x, "bigbird_block_sparse_attention")]
    return {
        layer: Pattern(
            layer.block_size,
            extras=(0,) * layer.num_attention_heads,
            dense_up_to=(5 + 2 * layer.num_random_blocks) * layer.block_size,
            first_weight=1.0 + layer.num_random_blocks,
        )
        for layer in layers
    }


@contextlib.contextmanager
def kept_sparse(model: nn.Module) -> Iterator[None]:
    """Undoes the switch to full attention after each call."""
    with contextlib.ExitStack() as stack:
        for encoder in _encoders(model):
            children = {module: dict(module.named_children()) for module in _switches(encoder)}

            def restore(*_: Any, children: dict[Any, dict[str, nn.Module]] = children) -> None:
                for module, own in children.items():
                    module.attention_type = _SPARSE
                    for name, child in own.items():
                        setattr(module, name, child)

            stack.enter_context(encoder.register_forward_hook(restore, always_call=True))
        yield


@contextlib.contextmanager
def as_plain_attention(model: nn.Module) -> Iterator[None]:
    """The encoder neither pads to a block nor makes its block masks, and each layer calls PyTorch's attention."""
    with contextlib.ExitStack() as stack:
        for encoder in _encoders(model):
            masks: list[Tensor | None] = []

            def keep_mask(encoder: nn.Module, args: Any, kwargs: Any, masks: list[Tensor | None] = masks) -> None:
                masks[:] = [inspect.signature(encoder.forward).bind(*args, **kwargs).arguments.get("attention_mask")]

            stack.enter_context(encoder.register_forward_pre_hook(keep_mask, with_kwargs=True))
            stack.callback(setattr, encoder, "attention_type", _SPARSE)
            encoder.attention_type = "original_full"
            for layer, pattern in _patterns(encoder).items():
                stack.callback(delattr, layer, "forward")
                layer.forward = functools.partial(_forward, layer, pattern, masks)
        yield


def _forward(
    layer: Any, pattern: Pattern, masks: list[Tensor | None], x: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    parts = (
        part(x).unflatten(2, (len(pattern.extras), -1)).transpose(1, 2)
        for part in (layer.query, layer.key, layer.value)
    )
    real = None if masks[0] is None else masks[0].bool()
    bias = None if real is None else torch.where(real, 0.0, _PENALTY)[:, None, None]
    y = nn.functional.scaled_dot_product_attention(*parts, bias).transpose(1, 2).flatten(2)  # type: ignore[call-arg]
    if real is None:
        return y, None
    is_short = torch.full((), x.shape[1]) <= pattern.dense_up_to
    return y * (real | is_short)[..., None], None  # a padded query gives zero, unless attention is full


def with_patterns(graph: Graph, model: nn.Module) -> Graph:
    patterns = _patterns(model)
    by_path = {path: patterns[module] for path, module in model.named_modules() if module in patterns}

    def rule(node: Node) -> Node | None:
        is_sparse = node.op == "attention" and node.origin in by_path
        return node.but(attrs={**node.attrs, "pattern": (*by_path[node.origin],)}) if is_sparse else None

    return graph.rewrite(rule) if by_path else graph
