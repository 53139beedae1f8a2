"""What an exported file is tried on, besides the samples that judged its model."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphopt import samples
from graphopt.backends.onnx.prepare import in_float, integer_linears, opened
from graphopt.errors import GraphError, InputError
from graphopt.ir import Graph, run
from graphopt.ir.interpreter import bind, resize, resized
from graphopt.ir.sizes import symbol
from graphopt.quality import MASKED, Evidence, Judge, is_computed, kinds_in
from graphopt.runtime.model import Model
from graphopt.runtime.signature import Input, Signature
from graphopt.tracing.original import Inputs

_SAME = 1e-3  # of an output's usual size
_NEAR_TIES = 0.02
_BATCH = symbol("batch")


def own_evidence(model: Model, calls: Iterable[Any] | None) -> Evidence:
    """For a model whose original is gone: its own answers are the truth."""
    signature = model.signature

    def checked(call: Any) -> Inputs:
        arrays, _ = signature.check(samples.by_name(signature, call))
        return {name: torch.tensor(array) for name, array in arrays.items()}

    stream = _random_calls(model) if calls is None else map(checked, samples.stream(calls))
    if not (drawn := samples.draw(stream, model.graph, signature)).judging:
        raise InputError("the model needs samples to check the file on; give some, or --data")
    answers = [_results(model, sample) for sample in drawn.judging]
    real = [{n: is_computed(x) for n, x in enumerate(results) if x.is_floating_point()} for results in answers]
    judge = Judge(signature, drawn.judging, answers, real, kinds_in(model.report.quality))
    return Evidence(judge, drawn.fitting or drawn.judging)


def _results(model: Model, inputs: Inputs) -> list[Tensor]:
    return model.runner.call(model.signature, inputs)


def _random_calls(model: Model) -> Iterator[Inputs]:
    signature, random = model.signature, np.random.default_rng(0)
    lengths = model.report.quality.lengths or [32]

    def values(entry: Input, shape: list[int]) -> Tensor:
        is_float = entry.dtype == "float32"
        drawn = random.standard_normal(shape) if is_float else random.integers(entry.below or 2, size=shape)
        return torch.from_numpy(np.asarray(drawn, entry.dtype))

    def calls(length: int) -> Iterator[Inputs]:
        sizes = {name: signature.within(name, 4 if name == "batch" else length) for name in signature.limits}
        call = {entry.name: values(entry, shape) for entry, shape in zip(signature.inputs, signature.shapes(sizes))}
        try:
            yield from [call] if all(x.isfinite().all() for x in _results(model, call)) else []
        except InputError:  # the model takes only some sizes or values
            return

    return itertools.chain.from_iterable(map(calls, [lengths[-1], lengths[0]] * 12))


def fault_at_other_sizes(
    file: Model, graph: Graph, calls: Sequence[Inputs], drop: float | None, is_at_home: bool
) -> Exception | None:
    """The file must follow the graph at sizes that no sample had, and keep rows apart wherever the graph does.

    `drop` is what its rounding was measured to cost, or None if it rounds nothing. The last bit of a sum can change a
    code, so rows are held closely only if the file `is_at_home`, on the provider that it is for.
    """
    graph = opened(graph)
    reference = functools.partial(run, in_float(graph, integer_linears(graph)))
    answer = functools.partial(_results, file)
    probes = [calls[0], *_other_sizes(graph, file.signature, calls[0])]
    wanted = [reference(probe) for probe in probes]
    scales = [_size(torch.cat([x.flatten() for x in outputs])) for outputs in zip(*wanted)]
    slack = _SAME if drop is None else max(0.3, 5 * drop**0.5)  # this looks for gross faults
    if any(node.args[6:] for node in graph.find("attention")):  # the last bit of a sum can decide between two blocks
        slack = max(slack, _NEAR_TIES)
    for probe, old in zip(probes, wanted):
        if not _close(answer(probe), old, scales, slack):
            return GraphError(f"the ONNX file differs from the model at the sizes {bind(graph, probe)[1]}")
    pair = _row_in_company(graph, file.signature, calls)

    def keeps_rows_apart(function: Callable[[Inputs], list[Tensor]], slack: float) -> bool:
        alone, together = (_first_rows(graph, function(call)) for call in pair)
        return _close(together, alone, scales, slack)

    if (
        pair
        and not keeps_rows_apart(answer, _SAME if is_at_home else slack)
        and keeps_rows_apart(reference, _SAME / 10)
    ):
        return GraphError("in the ONNX file a row's result depends on its batch-mates")
    return None


def _other_sizes(graph: Graph, signature: Signature, call: Inputs) -> Iterator[Inputs]:
    sizes = bind(graph, call)[1]
    for rows, stretch in (1, 0), (3, 0.6), (1, 2.1):
        wanted = {
            size: signature.within(str(size), rows if size == _BATCH else min(old * stretch + 1, old + 300))
            for size, old in sizes.items()
            if size.is_Symbol
        }
        if _is_accepted(signature, probe := resized(graph, call, wanted)):
            yield probe


def _row_in_company(graph: Graph, signature: Signature, calls: Sequence[Inputs]) -> list[Inputs]:
    """One row alone, and with rows of another call after it."""
    sizes = bind(graph, calls[0])[1]
    alone, others = (resized(graph, call, sizes | {_BATCH: rows}) for call, rows in ((calls[0], 1), (calls[-1], 4)))
    together = dict(alone)
    for node in (node for node in graph.inputs if _BATCH in node.shape):
        name, axis = node.attrs["name"], node.shape.index(_BATCH)
        together[name] = torch.cat([alone[name], resize(others[name].flip(axis), axis, 3)], axis)
    pair = [alone, together]
    return pair if _BATCH in sizes and all(_is_accepted(signature, x) for x in pair) else []


def _first_rows(graph: Graph, results: list[Tensor]) -> list[Tensor]:
    pairs = zip(graph.outputs, results)
    return [x.narrow(node.shape.index(_BATCH), 0, 1) if _BATCH in node.shape else x.new_empty(0) for node, x in pairs]


def _is_accepted(signature: Signature, call: Inputs) -> bool:
    try:
        signature.check(call)
    except InputError:
        return False
    return True


def _size(x: Tensor) -> float:
    """The root mean square, without masked scores."""
    x = x.double()
    return float(x[x.abs() < MASKED].square().mean().sqrt().nan_to_num())


def _close(found: list[Tensor], wanted: list[Tensor], scales: list[float], slack: float) -> bool:
    def is_close(new: Tensor, old: Tensor, scale: float) -> bool:
        if new.shape != old.shape or not old.is_floating_point():  # rounding may change what is chosen or counted
            return slack > _SAME or torch.equal(new, old)
        usual = old.abs() < MASKED
        return bool(new[usual].isfinite().all()) and _size((new - old)[usual].clamp(-1e7, 1e7)) <= slack * scale + 1e-6

    return all(map(is_close, found, wanted, scales))
