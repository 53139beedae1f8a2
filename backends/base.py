"""What `optimize` asks of a back end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from graphopt.ir import Graph
from graphopt.ir.serial import Constants
from graphopt.runtime.runner import Runner
from graphopt.runtime.signature import Signature


@dataclass(frozen=True)
class Job:
    graph: Graph
    constants: Constants  # already names the graph's own, which the runner must be able to give back
    signature: Signature
    samples: Sequence[Mapping[str, Tensor]]  # to observe ranges on; nothing of them may be saved
    threads: int
    is_exact: bool  # no lossy pass changed the graph, so results must match float32
    parts: Mapping[str, Graph] = field(default_factory=dict)  # more graphs on the same weights, which generate


class Backend:
    """Its constructor refuses a machine that it cannot work on, before any work is done."""

    has_int8 = True
    cache_bits: tuple[int, ...] = (8, 32)  # in which it can keep keys and values

    def seven_bits_are_faster(self) -> bool:
        return False

    def build(self, job: Job) -> Runner:
        raise NotImplementedError

    def stand_in(self, job: Job) -> Runner | None:
        """What quality is measured on, where this machine cannot run what `build` gives."""
        return None

    def notes(self, job: Job) -> list[str]:
        """For the report."""
        return []
