"""Gives a model that scores the next token the means to generate, and measures what its cache costs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphopt.ir import Graph, run
from graphopt.ir.interpreter import bind, resized
from graphopt.ir.sizes import is_symbolic, product
from graphopt.passes import Context
from graphopt.passes.decoding.cached import cached_graphs
from graphopt.passes.decoding.positions import Refusal
from graphopt.passes.decoding.stream import Stream
from graphopt.quality import Tally
from graphopt.runtime.generating.roles import Roles
from graphopt.runtime.generating.sessions import Prompts
from graphopt.runtime.model import Model
from graphopt.runtime.signature import Signature
from graphopt.tracing.capture import agree

_MEASURED_TOKENS, _MEASURED_SCORES, _MEASURED_LENGTH = 768, 2**25, 192
_PROBE_LENGTH = 9


class Decoding(NamedTuple):
    roles: Roles
    parts: Mapping[str, Graph] = {}
    cache_bits: int = 0  # 0: there is no cache
    refusal: str = ""  # and why


def roles_in(graph: Graph, signature: Signature, context: Context) -> Roles | None:
    """None unless an output scores the ids of an input, and no later token changes those scores."""
    for number, output in enumerate(graph.outputs):
        shape = [str(size) if is_symbolic(size) else size for size in output.shape]
        for ids in (x for x in signature.inputs if [*x.shape, x.below] == shape and len(shape) == 3):
            others = [x.name for x in signature.inputs if x.shape == ids.shape and x is not ids]
            masks, positions = ([name for name in others if word in name] for word in ("mask", "position"))
            roles = Roles(ids.name, number, masks, positions, [x for x in others if x not in (*masks, *positions)])
            if output.dtype.is_floating_point and _is_causal(graph, signature, roles, context.example):
                return roles
    return None


def _is_causal(graph: Graph, signature: Signature, roles: Roles, example: Mapping[str, Tensor]) -> bool:
    """On a probe. That is enough for a model that keeps no cache, as each of its tokens sees only the real ones."""
    ids, sizes = next(x for x in graph.inputs if x.attrs["name"] == roles.ids), bind(graph, example)[1]
    for size, wanted in zip(ids.shape, (1, _PROBE_LENGTH)):
        if is_symbolic(size) and not signature.conditions:
            least, most = signature.limits[str(size)]
            sizes[size] = min(max(wanted, least), most)
    call = resized(graph, example, sizes)
    call |= {name: torch.ones_like(call[name]) for name in roles.masks}
    changed = call[roles.ids].clone()
    changed[:, -1] = (changed[:, -1] + 7) % graph.outputs[roles.scores].shape[2]
    before, after = (run(graph, call | {roles.ids: x})[roles.scores][:, :-1] for x in (call[roles.ids], changed))
    return agree([after], [before], 1e-5)


def decoding_of(graph: Graph, signature: Signature, roles: Roles, cache_bits: int) -> Decoding:
    try:
        stream = Stream(graph, roles)
        if any(str(stream.length) in condition for condition in signature.conditions):
            raise Refusal("it was captured for some lengths only")
        parts, pools = cached_graphs(stream, cache_bits)
    except Refusal as refusal:
        return Decoding(roles, refusal=str(refusal))
    sources = str(product(stream.source_layout.shape)) if stream.cross else "0"
    return Decoding(dataclasses.replace(roles, pools=pools, source_tokens=sources), parts, cache_bits)


def measured(model: Model, exact: Graph, samples: Sequence[Mapping[str, Tensor]]) -> dict[str, Any]:
    """The KL divergence from the exact graph of a forward pass, and of the same tokens decoded one by one."""
    roles, forward, stepped, tokens = model.decoder.roles, Tally("scores"), Tally("scores"), 0
    for inputs, sizes, real in flush_calls(model, samples):
        wanted = run(exact, {name: torch.from_numpy(x) for name, x in inputs.items()})[roles.scores]
        forward.add(torch.from_numpy(model.runner.run(inputs, sizes)[roles.scores]), wanted, real)
        stepped.add(torch.from_numpy(np.stack([*model.decoder.forced(inputs)], 1)), wanted, real)
        if (tokens := tokens + int(real.sum())) >= _MEASURED_TOKENS:
            break
    divergences = {name: x.measures()["KL divergence"] for name, x in (("forward", forward), ("stepped", stepped))}
    return {"entry_bytes": roles.pools and roles.pools.entry_bytes, "tokens": tokens, **divergences}


def flush_calls(model: Model, samples: Sequence[Mapping[str, Tensor]]) -> Iterator[tuple[Any, Any, Tensor]]:
    """The start of each sample with its padding on the right: its inputs, its sizes, and its real positions."""
    roles, signature = model.decoder.roles, model.signature
    by_row = {entry.name for entry in signature.inputs if entry.shape[:1] == ["batch"]}
    rows = max(_MEASURED_SCORES // (_MEASURED_LENGTH * model.decoder.vocabulary), 1)
    for sample in samples:
        given = {name: x[:rows] if name in by_row else x for name, x in signature.check(sample)[0].items()}
        real = given[roles.masks[0]] != 0 if roles.masks else np.ones(given[roles.ids].shape, bool)
        if real.any(1).all():
            prompts = Prompts(signature, roles, given, real).cut(_MEASURED_LENGTH)
            inputs, sizes = prompts.checked()
            is_real = np.arange(inputs[roles.ids].shape[1]) < prompts.lengths[:, None]
            yield inputs, sizes, torch.from_numpy(is_real[..., None])
