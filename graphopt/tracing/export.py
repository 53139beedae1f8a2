"""Captures a model with `torch.export`, and names the sizes that stay free."""

import contextlib
import io
import itertools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from graphopt.errors import CaptureError, InputError
from graphopt.ir.interpreter import resize
from graphopt.ir.sizes import Size, floordiv, plain, symbol
from graphopt.tracing.aten import RULES
from graphopt.tracing.bigbird import as_plain_attention
from graphopt.tracing.experts import routed_layers_as_ops
from graphopt.tracing.original import Inputs, Original

Place = tuple[str, int]  # an input and one of its axes

_LONG, _SHORT = 2048, 64  # tokens
_FUNCTIONS = {
    "FloorDiv": floordiv,
    "CleanDiv": floordiv,
    "Mod": sympy.Mod,
    "PythonMod": sympy.Mod,
    "Min": sympy.Min,
    "Max": sympy.Max,
}


@dataclass(frozen=True)
class Exported:
    program: ExportedProgram
    example: Inputs
    structure: Any
    names: dict[Size, Size]  # torch's symbols, and ours
    guards: list[Size]  # what the capture assumed of the sizes
    is_stuck: bool  # at a size of the example's that the samples do not have

    def size(self, value: Any) -> Size:
        """One of torch's sizes or conditions in our symbols."""
        expression = getattr(getattr(value, "node", None), "expr", value)
        if not isinstance(expression, sympy.Basic):
            return expression
        if expression.is_Atom:
            return plain(self.names.get(expression, expression))
        function = _FUNCTIONS.get(type(expression).__name__, expression.func)
        return plain(function(*map(self.size, expression.args)))

    def ranges(self) -> dict[Size, tuple[int, float]]:
        """The least and the most of each symbol. Capture assumes two or more, so 1 stands for "not known to fail"."""
        found: dict[Size, tuple[int, float]] = {}
        for theirs, ours in self.names.items():
            bounds, (least, most) = self.program.range_constraints[theirs], found.get(ours, (1, torch.inf))
            found[ours] = max(least, int(bounds.lower) if bounds.lower > 2 else 1), min(most, float(bounds.upper))
        return found


class _Flat(torch.nn.Module):
    def __init__(self, original: Original, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.call, self.names = original.model, original.call, names

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return self.call(dict(zip(self.names, tensors)))[0]


def export(original: Original, samples: Sequence[Inputs]) -> Exported:
    """Some models can be captured only at one length or one batch size, which will do if the samples have no other."""
    groups = _free_axes(samples)
    steady = [place for place, (_, sizes) in groups.items() if len(set(sizes)) == 1]
    lengths, batches = (tuple(place for place in steady if bool(place[1]) == is_length) for is_length in (True, False))
    outcomes: list[Exported | CaptureError] = []
    for fixed in dict.fromkeys([(), lengths, batches, (*lengths, *batches)]):
        try:
            outcomes.append(exported := _export(original, samples, {x: groups[x] for x in groups if x not in fixed}))
            if not exported.is_stuck:
                return exported
        except CaptureError as error:
            if isinstance(error.__cause__, GuardOnDataDependentSymNode):  # no size can cure that
                raise
            outcomes.append(error)
    if isinstance(outcomes[0], CaptureError):
        raise outcomes[0]
    return outcomes[0]


def _export(original: Original, samples: Sequence[Inputs], groups: dict[Place, Any]) -> Exported:
    example, (results, structure) = _example(original, samples[0], groups)
    if not results:
        raise CaptureError("the model returns no tensor")
    dynamic = tuple({axis: Dim.AUTO for axis in range(x.ndim) if (name, axis) in groups} for name, x in example.items())
    try:
        silence = contextlib.redirect_stderr(io.StringIO())  # a failure prints the whole graph
        with as_plain_attention(original.model), original.inference(), silence:
            inputs = tuple(x.clone() for x in example.values())
            with routed_layers_as_ops(original.model):
                program = torch.export.export(_Flat(original, list(example)), inputs, dynamic_shapes=(dynamic,))
            program = program.run_decompositions(_decompositions())
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise CaptureError(
            f"torch.export cannot capture the model{_users_line(error)}: {reason}. "
            "Branches and loops must not depend on the values of tensors"
        ) from error
    stated = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    nodes = dict(zip(example, (stated[str(name)] for name in program.graph_signature.user_inputs)))
    sizes = {(name, axis): nodes[name].meta["val"].shape[axis] for name, axis in groups}
    followers = {name for name, x in example.items() if not nodes[name].users or ((x == 0) | (x == 1)).all()}
    free = {place: size.node for place, size in sizes.items() if isinstance(size, torch.SymInt)}
    names = _name_symbols({place: node.expr for place, node in free.items() if node.expr.is_Symbol}, groups, followers)
    shapes = next((node.shape_env for node in free.values()), None)
    assumed = [*shapes.guards, *itertools.chain(*shapes.deferred_runtime_asserts.values())] if shapes else []
    guards = [shapes.replace(guard.expr) for guard in assumed] if shapes else []
    frozen = (place for place in sizes if place not in free or free[place].expr.is_number)
    is_stuck = any(example[name].shape[axis] != samples[0][name].shape[axis] for name, axis in frozen)
    return Exported(program, example, structure, names, [x for x in guards if x.free_symbols <= names.keys()], is_stuck)


def _free_axes(samples: Sequence[Inputs]) -> dict[Place, Any]:
    """The axes that may vary, each with a key that it shares with those that the samples cannot tell from it."""
    groups = {}
    for name, x in samples[0].items():
        if any(name not in sample or sample[name].ndim != x.ndim for sample in samples):
            raise InputError(f"every sample must hold {name}, with {x.ndim} axes as in the first")
        for axis in range(x.ndim):
            sizes = tuple(sample[name].shape[axis] for sample in samples)
            is_length = (axis == 1 and x.ndim <= 3) or x.dtype == torch.bool
            if axis == 0 or is_length or len(set(sizes)) > 1:
                groups[name, axis] = axis, sizes
    return groups


def _example(original: Original, sample: Inputs, groups: dict[Place, Any]) -> tuple[Inputs, Any]:
    """The sample with a small batch, and what a call like it returns.

    Export fixes any size that is 1, so those grow where the model allows it.
    """

    def call(inputs: Inputs) -> Any:
        with original.inference():
            return original.call({name: x.clone() for name, x in inputs.items()})

    def attempt(inputs: Inputs, keys: set[Any]) -> tuple[Inputs, Any]:
        changed = dict(inputs)
        for (name, axis), key in groups.items():
            if key in keys:
                changed[name] = resize(changed[name], axis, 2 + axis)
        long = {name for name, axis in groups if axis == 1 and changed[name].shape[1] > _LONG}
        if long:  # a whole call could take minutes
            with contextlib.suppress(Exception):
                return changed, call({name: x[:, :_SHORT] if name in long else x for name, x in changed.items()})
        return changed, call(changed)

    keys = list(dict.fromkeys(groups.values()))
    wanted = [key for key in keys if key[0] == 0 or key[1][0] == 1]
    for choice in [set(wanted), *({key} for key in wanted)]:
        try:
            return attempt(sample, choice)
        except Exception:  # then these axes are not free: a sample that the model itself refuses is reported below
            continue
    try:
        return attempt(sample, set())
    except Exception as error:
        raise InputError(f"the model fails on its first sample{_users_line(error)}: {error}") from error


def _name_symbols(free: dict[Place, Size], groups: dict[Place, Any], followers: set[str]) -> dict[Size, Size]:
    """Torch keeps sizes apart unless an op needs them equal. Batches are one all the same, and a mask or an unread
    input that nothing ties down has the length of the input before it."""
    leaders: dict[Size, Size] = {}
    latest: dict[Any, Size] = {}
    for (name, axis), theirs in free.items():
        follows = axis == 0 or (name in followers and list(free.values()).count(theirs) == 1)
        leaders.setdefault(theirs, latest.get(groups[name, axis], theirs) if follows else theirs)
        latest[groups[name, axis]] = leaders[theirs]
    lengths = ("length", *(f"length{number}" for number in range(2, len(free) + 1)))
    labels = ("batch", *lengths) if any(axis == 0 for _, axis in list(free)[:1]) else lengths
    ours = dict(zip(dict.fromkeys(leaders.values()), map(symbol, labels)))
    return {theirs: ours[leader] for theirs, leader in leaders.items()}


def _decompositions() -> Any:
    """Core ATen, except for what the importer takes whole."""
    table = torch.export.default_decompositions()
    for op in list(table.keys()):
        if op.namespace == "aten" and op.overloadpacket.__name__ in RULES:
            table.pop(op)
    return table


def _users_line(error: BaseException) -> str:
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return f" at {frames[-1].filename}:{frames[-1].lineno} (`{frames[-1].line}`)" if frames else ""
