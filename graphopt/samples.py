"""Draws as many samples as a build needs, and keeps those that fit a pass apart from those that judge it."""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphopt.errors import InputError
from graphopt.ir import Graph, Size
from graphopt.ir.interpreter import bind
from graphopt.ir.sizes import compute, product, symbol
from graphopt.ir.work import multiplications
from graphopt.passes.attention import row_lengths
from graphopt.runtime.signature import Signature, is_tensor
from graphopt.tracing.original import Inputs, Original

# These bound a build's time and memory, whatever is offered. They count work, so that a build can be repeated.
MULTIPLICATIONS = 6e11
OUTPUT_VALUES = 1e8
MOST_CALLS = 400
FEWEST_CALLS = 6
_MOST_READ = 100_000  # calls of a list
PIECES = 24  # a large batch is cut up, so that no call takes more than this share of the work


@dataclass(frozen=True)
class Samples:
    fitting: list[Inputs]
    judging: list[Inputs]
    rest: Iterator[Inputs]  # not read yet


def stream(samples: Any) -> Iterator[Any]:
    """The samples one by one. A list is shuffled, since it may be sorted by length or label."""
    if isinstance(samples, Mapping) or is_tensor(samples):
        return iter([samples])
    if isinstance(samples, str) or not isinstance(samples, Iterable):
        raise InputError(f"samples must be an iterable of calls to the model, not {type(samples).__name__}")
    if isinstance(samples, Sequence):
        return map(samples.__getitem__, _shuffled(len(samples)))
    return iter(samples)


def _shuffled(count: int) -> Iterator[int]:
    """The order past the first few is worked out only if a pass reads that far."""
    order = random.Random(0)
    yield from (first := order.sample(range(count), min(count, MOST_CALLS)))
    taken = set(first)
    yield from (number for number in order.sample(range(count), min(count, _MOST_READ)) if number not in taken)


def draw(samples: Iterable[Inputs], graph: Graph, signature: Signature) -> Samples:
    pieces = (piece for sample in samples for piece in _pieces(sample, graph, signature))
    taken, spent = [], 0.0
    for piece in itertools.islice(pieces, MOST_CALLS):
        taken.append(piece)
        spent += _cost(graph, piece)
        if spent >= 1 and len(taken) >= FEWEST_CALLS:
            break
    if len(taken) == 1:
        taken = list(_pieces(taken[0], graph, signature, fewest=2))
    return Samples(taken[1::3], [piece for number, piece in enumerate(taken) if number % 3 != 1], pieces)


def by_name(signature: Signature, sample: Any) -> dict[str, Any]:
    args, kwargs = ((), sample) if isinstance(sample, Mapping) else ([sample] if is_tensor(sample) else sample, {})
    if not isinstance(args, tuple | list):
        raise InputError(f"a sample is a mapping, a tuple or a tensor, not {type(sample).__name__}")
    return signature.named(args[: len(signature.parameters)], kwargs)


def checked(sample: Any, original: Original, signature: Signature) -> Inputs:
    try:
        arrays, _ = signature.check(original.leaves(sample))
    except InputError as error:
        raise InputError(f"a sample does not fit the model: {error}") from error
    return original.tensors(sample) | {name: torch.tensor(array) for name, array in arrays.items()}


def rows_in(graph: Graph, inputs: Inputs) -> int:
    given = (node for node in graph.inputs if symbol("batch") in node.shape and node.attrs["name"] in inputs)
    return next((inputs[node.attrs["name"]].shape[node.shape.index(symbol("batch"))] for node in given), 1)


def tokens_in(graph: Graph, calls: Sequence[Inputs]) -> int:
    """Or rows, where there is no attention."""
    return sum(row_lengths(graph, calls)) or sum(rows_in(graph, call) for call in calls)


def sizes_of(graph: Graph, inputs: Inputs) -> dict[Size, int]:
    """Every size of a call, roughly: as if there were no padding, and with 1 for one that depends on the data."""
    sizes = defaultdict(lambda: 1, bind(graph, inputs)[1])
    for layout in graph.find("token_layout"):
        sizes.setdefault(layout.attrs["count"], compute(product(layout.shape), sizes))
    return sizes


def _cost(graph: Graph, inputs: Inputs) -> float:
    """The share of a build's allowance that a call takes."""
    sizes = sizes_of(graph, inputs)
    values = sum(compute(product(x.shape), sizes) for x in graph.outputs)
    return max(sum(multiplications(graph, sizes).values()) / MULTIPLICATIONS, values / OUTPUT_VALUES)


def _pieces(inputs: Inputs, graph: Graph, signature: Signature, fewest: int = 1) -> Iterator[Inputs]:
    axes = {
        node.attrs["name"]: node.shape.index(symbol("batch")) for node in graph.inputs if symbol("batch") in node.shape
    }
    if not axes or signature.conditions or signature.limits["batch"][0] > 1:
        yield inputs
        return
    rows = rows_in(graph, inputs)
    axes |= {name: 0 for name, x in inputs.items() if name in signature.ignored and x.shape[:1] == (rows,)}
    count = min(rows, max(fewest, round(_cost(graph, inputs) * PIECES)))
    for part in range(count):
        start, end = rows * part // count, rows * (part + 1) // count
        yield {name: x.narrow(axes[name], start, end - start) if name in axes else x for name, x in inputs.items()}
