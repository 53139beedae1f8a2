"""Hugging Face's routed layers loop over the experts that the data chose, which no capture can follow.

While a model is captured, each such loop is one op of ours. It is known by what it holds and how it is called. The
router stays as the model wrote it, and the captured graph is still compared with the model as it was.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from graphopt.ir import Node, routing
from graphopt.ir.ops import ACTIVATIONS
from graphopt.tracing.aten import Result, rule

_LONGEST_RANKED = routing.MOST_EXPERTS  # ranking is quadratic
_experts = torch.library.custom_op("graphopt::experts", routing.experts, mutates_args=())
_experts.register_fake(lambda x, *args: torch.empty_like(x))


@rule("graphopt::experts")
def _experts_node(out: Result, *args: Any) -> Node:
    return Node("experts", args[:7], *out, dict(zip(("count", "activation", "gated"), args[7:])))


@rule("topk")
def _top_k(outs: list[Result], x: Node, k: Any, dim: int, largest: bool, is_sorted: bool) -> list[Node]:
    is_short = (
        x.rank and isinstance(x.shape[-1], int) and isinstance(k, int) and 0 < k <= x.shape[-1] <= _LONGEST_RANKED
    )
    if not (is_short and largest and is_sorted and dim % x.rank == x.rank - 1):
        raise NotImplementedError("except for the highest few of a short last axis, in order")
    choices = routing.choose(x, k)
    return [routing.chosen(x, choices), choices]


@contextlib.contextmanager
def routed_layers_as_ops(model: nn.Module) -> Iterator[None]:
    own = (module for module in model.modules() if "forward" not in vars(module))
    changes = {(module, "forward"): forward for module in own if (forward := _stacked(module) or _listed(module))}
    if changes:  # Switch's router converts its linear at every call, which export cannot do; it is float32 already
        changes |= {(x, "to"): functools.partial(_itself, x) for x in model.modules() if isinstance(x, nn.Linear)}
    try:
        for (module, name), method in changes.items():
            vars(module)[name] = method
        yield
    finally:
        for module, name in changes:
            vars(module).pop(name, None)


def _itself(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module


def _activation(function: Callable[[Tensor], Tensor], width: int, gated: bool) -> str | None:
    """Its name, found by trying it."""
    probe = torch.randn(64, width * (1 + gated), generator=torch.Generator().manual_seed(0))
    probe *= torch.logspace(-1, 3, len(probe))[:, None]  # far out too, where some models clamp
    first, second = probe.chunk(2, 1) if gated else (probe, torch.ones(()))
    found = function(probe.clone())
    matches = (name for name, known in ACTIVATIONS.items() if torch.allclose(found, known(first) * second, 1e-4, 1e-5))
    return next(matches, None)


def _stacked(module: Any) -> Callable[..., Tensor] | None:
    """Mixtral's kind: transformers' common interface, with all experts in one tensor."""
    flags = [getattr(module, name, None) for name in ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")]
    if None in flags or flags[3] or getattr(module, "_is_expert_parallel", False):
        return None
    gated, has_bias, is_transposed, _ = flags
    names = "gate_up_proj" if gated else "up_proj", "down_proj"
    width = module.down_proj.shape[1 if is_transposed else 2]
    activation = _activation(module._apply_gate if gated else module.act_fn, width, bool(gated))

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        parts = []
        for name in names:
            weight = getattr(module, name).mT if is_transposed else getattr(module, name)
            parts += [weight.flatten(0, 1), getattr(module, f"{name}_bias").flatten() if has_bias else None]
        return _experts(hidden_states, *parts, top_k_index, top_k_weights, len(module.down_proj), activation, gated)

    return forward if activation and _takes(module, forward) else None


def _listed(module: nn.Module) -> Callable[..., Tensor] | None:
    """Switch's kind: a module for each expert, and choices that are one-hot, or all zero for a token that overflows."""
    experts: list[Any] = list(module.children())
    if not experts or not all(hasattr(expert, name) for expert in experts for name in ("wi", "act", "wo")):
        return None
    is_plain = all(isinstance(x, nn.Linear) and x.bias is None for expert in experts for x in (expert.wi, expert.wo))
    activation = is_plain and _activation(experts[0].act, experts[0].wi.out_features, False)

    def forward(hidden_states: Tensor, selected_experts: Tensor, routing_weights: Tensor) -> Tensor:
        up, down = (torch.cat([getattr(expert, name).weight for expert in experts]) for name in ("wi", "wo"))
        choices, gates = selected_experts.argmax(-1), routing_weights * selected_experts.sum(-1)
        return _experts(hidden_states, up, None, down, None, choices, gates, len(experts), activation, False)

    return forward if activation and _takes(module, forward) else None


def _takes(module: nn.Module, forward: Callable[..., Tensor]) -> bool:
    theirs, ours = map(inspect.signature, (module.forward, forward))
    return list(theirs.parameters) == list(ours.parameters)
