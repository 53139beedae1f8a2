"""Distillation: a changed graph is trained to give what the original gives. No labels are needed.

The loss is the outputs' distance, as the budget measures it, and the relative error at the norms that both graphs
have, since a few class scores alone teach little.
"""

import itertools
import math
import random
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graphopt.errors import OptionError
from graphopt.ir import Graph, Node, evaluate, run
from graphopt.ir.graph import named
from graphopt.ir.interpreter import bind
from graphopt.ir.ops import MASKED
from graphopt.ir.trainable import TrainableGraph, weights_of
from graphopt.passes.base import Context, Pass
from graphopt.passes.rough import RoughProducts

Inputs = Mapping[str, Tensor]

_MOST_CALLS = 20_000
_STEP_ROWS = 512  # small calls add up to a step
_WARM_UP = 0.1  # of the training
_KEPT_BYTES = 2**31  # of the teacher's answers, for later epochs


@dataclass(frozen=True)
class Distil(Pass):
    """Trains the weights that earlier passes made; or with `weights`, those of all "layers", or "all", tables too."""

    seconds: float = 60
    steps: int | None = None  # in the place of the time limit, so that a build can be repeated
    rate: float = 0.007  # the largest step, as a share of a weight's usual size
    weights: str = "new"

    needs = ""
    needs_own_samples = True

    def __post_init__(self) -> None:
        for option in ("seconds", "rate", *["steps"] * (self.steps is not None)):
            if not (isinstance(value := getattr(self, option), int | float) and 0 < value < math.inf):
                raise OptionError(f"distil's {option} must be a number above 0, not {value!r}")
        if self.weights not in ("new", "layers", "all"):
            raise OptionError(f"distil's weights are 'new', 'layers' or 'all', not {self.weights!r}")

    def settled(self, graph: Graph, context: Context) -> Pass:
        if graph.outputs == (context.original or graph).outputs:
            raise OptionError(
                "distil has nothing to recover; name it after a pass that changes layers, as experts does"
            )
        return self

    def apply(self, graph: Graph, context: Context) -> Graph:
        teacher = context.original or graph
        if graph.outputs == teacher.outputs:
            return graph
        tables = [node.args[0] for node in graph.find("embedding")]
        frozen = set({"new": weights_of(teacher), "layers": tables, "all": []}[self.weights])
        trained = [node for node in weights_of(graph) if node not in frozen] or weights_of(graph)
        if (student := self.train(graph, teacher, trained, context.plenty(), context)) is graph:
            context.note("a round of distillation was undone, as it did not help in the time given")
        return student

    def train(
        self, student: Graph, teacher: Graph, trained: Sequence[Node], samples: Iterable[Inputs], context: Context
    ) -> Graph:
        """The student as it was, unless training brought it closer on samples that it was not trained on."""
        started, stream = time.monotonic(), iter(samples)
        held: Sequence[Inputs] = context.spare
        if not (held := held or list(itertools.islice(stream, 1))) or not (first := next(stream, None)):
            raise OptionError(
                "distillation needs six calls or more, which is 48 rows of --data; thousands of rows do best"
            )
        model, loss = TrainableGraph(student, trained, balance=0, jitter=0), _Loss(student, teacher, context)

        @torch.no_grad()
        def held_loss() -> float:
            return sum(float(loss(model.eval(), sample)[0]) for sample in held)

        before, _ = held_loss(), model.train()
        seconds = max(self.seconds - 2 * (time.monotonic() - started), 1e-9)  # the last check takes as long again
        sizes = [max(float(x.detach().square().mean().sqrt()), 1e-3) for x in model.parameters()]
        optimizer = torch.optim.Adam([{"params": [x]} for x in model.parameters()], betas=(0.9, 0.98), fused=True)
        calls, started = _epochs(itertools.chain([first], stream)), time.monotonic()
        for step in itertools.count():
            done = (step + 0.5) / self.steps if self.steps else (time.monotonic() - started) / seconds
            if done >= 1:
                break
            context.check_time()
            for group, size in zip(optimizer.param_groups, sizes):
                group["lr"] = self.rate * size * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
            optimizer.zero_grad()
            rows = 0
            while rows < _STEP_ROWS:
                with torch.enable_grad(), RoughProducts():
                    value, count = loss(model, next(calls))
                    value.backward()
                rows += max(count, _STEP_ROWS // 32)
            optimizer.step()
        return model.graph() if held_loss() < before else student


def _epochs(samples: Iterable[Inputs]) -> Iterator[Inputs]:
    seen, order = [], random.Random(0)
    for sample in itertools.islice(samples, _MOST_CALLS):
        seen.append(sample)
        yield sample
    while True:
        yield from order.sample(seen, len(seen))


def _norms(graph: Graph) -> dict[tuple[object, ...], Node]:
    return {(name, *node.shape): node for name, node in named(graph.find("norm")).items()}


def _is_reached(norm: Node, graph: Graph) -> bool:
    """Not so before a layer that was left out, as those before it must now do its work too."""
    return not all(user and user.op in ("add", "pack") for user in graph.users[norm])


class _Lesson(NamedTuple):
    """What the teacher makes of a sample."""

    sample: Inputs
    answers: list[Tensor]
    norms: dict[Node, Tensor]
    real: dict[int, Tensor]


class _Loss:
    def __init__(self, student: Graph, teacher: Graph, context: Context) -> None:
        self.teacher, self.context, theirs = teacher, context, _norms(teacher)
        self.twins = {x: theirs[key] for key, x in _norms(student).items() if key in theirs and _is_reached(x, student)}
        self._lessons, self._room = dict[int, _Lesson](), _KEPT_BYTES

    @torch.no_grad()
    def _lesson(self, sample: Inputs) -> _Lesson:
        if id(sample) in self._lessons:
            return self._lessons[id(sample)]
        norms, watched, positions = {}, set(self.twins.values()), self.context.real_positions

        def record(node: Node, value: Tensor) -> None:
            if node in watched:
                norms[node] = value.bfloat16()

        answers = run(self.teacher, sample, record)
        real = dict(zip(positions, evaluate(positions.values(), *bind(self.teacher, sample))))
        lesson = _Lesson(sample, answers, norms, real)
        self._room -= sum(x.nbytes for x in (*answers, *norms.values()))
        if self._room > 0:
            self._lessons[id(sample)] = lesson
        return lesson

    def __call__(self, model: TrainableGraph, sample: Inputs) -> tuple[Tensor, int]:
        """And about how many tokens it saw."""
        (_, answers, wanted, real), errors = self._lesson(sample), []

        def compare(node: Node, value: Tensor) -> None:
            if node in self.twins:
                errors.append(_relative_error(value, wanted[self.twins[node]].float()))

        total = torch.zeros(())
        for number, (found, answer) in enumerate(zip(model(sample, compare), answers)):
            if answer.is_floating_point():
                counted = real.get(number, torch.tensor(True)) & (answer.abs() < MASKED)
                is_scores = self.context.kinds[number : number + 1] == ["scores"]
                total = total + (
                    _divergence(found, answer, counted)
                    if is_scores
                    else _relative_error(found[counted], answer[counted])
                )
        rows = max((x.numel() // x.shape[-1] for x in wanted.values()), default=max(map(torch.numel, sample.values())))
        return total + sum(errors) / max(len(errors), 1), rows


def _relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    return (found - wanted).square().sum() / wanted.square().sum().clamp(min=1e-12) / 2


def _divergence(found: Tensor, wanted: Tensor, counted: Tensor) -> Tensor:
    new, old = (x.masked_fill(~counted, -MASKED)[counted.any(-1)].log_softmax(-1) for x in (found, wanted))
    return (old.exp() * (old - new)).sum() / max(len(old), 1)
