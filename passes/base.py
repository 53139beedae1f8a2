"""What a pass is, and what it may know besides the graph."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from graphopt.ir import Graph, Node


@dataclass
class Context:
    example: dict[str, Tensor]  # one call, for passes that probe the graph's structure
    samples: Sequence[dict[str, Tensor]] = ()  # to fit to; quality is judged on others
    notes: list[str] = field(default_factory=list)  # what was left alone, and why
    real_positions: dict[int, Node] = field(default_factory=dict)  # for each output that has padding, where it has none
    cache: dict[Hashable, Any] = field(default_factory=dict)  # for work that several candidates share

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class Pass:
    """A pass's fields are its options, in Python, on the command line and in a recipe."""

    after_fusion: ClassVar[bool] = False  # if not, the pass sees whole feed-forward layers
    needs: ClassVar[str] = "nothing matches it"  # why it might change nothing

    def apply(self, graph: Graph, context: Context) -> Graph:
        raise NotImplementedError

    def retreats(self, graph: Graph, context: Context) -> Sequence["Pass"]:
        """Ever more careful versions of a lossy pass, for when it breaks the budget. The last changes nothing."""
        return ()

    @property
    def name(self) -> str:
        return re.sub(r"(?<=.)(?=[A-Z])", "-", type(self).__name__).lower()

    def to_json(self) -> dict[str, Any]:
        options = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        return {"pass": self.name, **options}
