"""What a pass is, and what it may know besides the graph."""

import contextlib
import gc
import itertools
import math
import re
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar

from torch import Tensor

from graphopt.ir import Graph, Node

Genes = Mapping[str, Any]  # a pass's choice for each layer that it changes


class OutOfTime(Exception):
    """The context's deadline has passed."""


@dataclass
class Context:
    example: dict[str, Tensor]  # one call, for passes that probe the graph's structure
    samples: Sequence[dict[str, Tensor]] = ()  # to fit to; quality is judged on others
    notes: list[str] = field(default_factory=list)  # what was left alone, and why
    real_positions: dict[int, Node] = field(default_factory=dict)  # for each output that has padding, where it has none
    seven_bits_are_faster: Callable[[], bool] = lambda: False  # on the target
    original: Graph | None = None  # before any lossy pass
    kinds: list[str] = field(default_factory=list)  # of the outputs, as the budget measures them
    batch: float = 1  # the rows in a usual call, before large ones were cut up
    unread: Iterator[dict[str, Tensor]] = field(default_factory=lambda: iter(()))  # the rest of the user's samples
    judging: Sequence[dict[str, Tensor]] = ()  # for their lengths: a lossy path must be one that they reach
    most_tokens: float = math.inf  # that there is time to fit to
    deadline: float = math.inf  # as `time.monotonic` counts
    _done: dict[Hashable, Any] = field(default_factory=dict)

    def once[Result](self, key: Hashable, work: Callable[[], Result]) -> Result:
        """For work that several layers or candidates share."""
        if key not in self._done:
            self.check_time()
            self._done[key] = work()
        return self._done[key]

    def starting_from(self, graph: Graph) -> Context:
        """One that takes this graph for the original."""
        if graph is self.original:
            return self
        self.unread, unread = itertools.tee(self.unread)
        return replace(self, original=graph, unread=unread)

    def portable(self) -> Context:
        """For another process: without the graphs, the streams, the clock and the work of this one."""
        own = {"real_positions": {}, "seven_bits_are_faster": bool, "original": None, "unread": iter(())}
        return replace(self, **own, deadline=math.inf, _done={})  # type: ignore[arg-type]

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    @contextlib.contextmanager
    def forgetting(self, kept: Graph) -> Iterator[None]:
        """Forgets the work that is done inside, but for what was learnt of the graph `kept` alone."""
        known = self.known()
        try:
            yield
        finally:
            self.forget(key for key in self.known() - known if not (isinstance(key, tuple) and key[1:] == (kept,)))

    def known(self) -> set[Hashable]:
        return set(self._done)

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._done.pop(key, None)
        gc.collect()

    @property
    def spare(self) -> Sequence[dict[str, Tensor]]:
        """A few that `plenty` leaves out, for a pass to check its own work on."""
        return self.samples[: len(self.samples) // 4]

    def plenty(self) -> Iterator[dict[str, Tensor]]:
        """The samples that do not judge, for passes that need many. They are read only as far as they are taken."""
        self.unread, again = itertools.tee(self.unread)
        return itertools.chain(self.samples[len(self.spare) :], again)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class Pass:
    """A pass's fields are its options, in Python, on the command line and in a recipe."""

    after_fusion: ClassVar[bool] = False  # if not, the pass sees whole feed-forward layers
    needs: ClassVar[str] = "nothing matches it"  # why it might change nothing; empty if that is no mistake
    retreats_halve: ClassVar[bool] = False  # each about halves the loss, so the budget can tell how many to skip
    needs_own_samples: ClassVar[bool] = False  # it learns from them, so text from elsewhere will not do

    def apply(self, graph: Graph, context: Context) -> Graph:
        raise NotImplementedError

    def settled(self, graph: Graph, context: Context) -> Pass:
        """The pass with the options that were left unset chosen, so that a recipe builds the same model anywhere."""
        return self

    @property
    def budget_share(self) -> float:
        """How much of the quality budget a model with this pass may use."""
        return 1.0

    def retreats(self, graph: Graph, context: Context) -> Sequence[Pass]:
        """Ever more careful versions of a lossy pass, for when it breaks the budget. The last changes nothing."""
        return ()

    def view(self, graph: Graph, context: Context) -> dict[str, Any] | None:
        """JSON for `Report.views`, given the graph before the pass. It must hold nothing of the samples."""
        return None

    def control(self) -> Pass | None:
        """A plainer pass that saves as much. Its quality is measured too, and added to the view as "control"."""
        return None

    def genes(self, graph: Graph, context: Context) -> Mapping[str, tuple[Any, ...]]:
        """For a search: each layer's choices, as JSON values, from the one that changes nothing to the boldest."""
        return {}

    def with_genes(self, genes: Genes, graph: Graph, context: Context) -> Pass:
        """The pass that makes these choices, in those of the layers that the graph still has."""
        raise NotImplementedError

    def own_genes(self, graph: Graph, context: Context) -> Genes:
        """The inverse, roughly, for a search to start from."""
        return {}

    def sketch(self, genes: Genes, graph: Graph, context: Context) -> Graph:
        """About what `with_genes` would give, from work that many candidates share."""
        return self.with_genes(genes, graph, context).apply(graph, context)

    @property
    def name(self) -> str:
        return re.sub(r"(?<=.)(?=[A-Z])", "-", type(self).__name__).lower()

    def to_json(self) -> dict[str, Any]:
        options = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        return {"pass": self.name, **options}
