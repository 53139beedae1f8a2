"""Tournament selection with progressive dynamic hurdles. It knows genes, costs and errors, and nothing of models."""

import math
import random
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Site = tuple[str, str]  # a pass and a layer
Genome = tuple[int, ...]  # for each site, the number of its choice; 0 changes nothing
POPULATION, TOURNAMENT = 24, 6
_HURDLE_EVERY = 8  # children
_NEIGHBOURLY = 0.75  # of the mutations go to the next choice, as choices are in order
_TRIES = 200  # to find a child that is new
_LEAST_ERROR = 1e-9


class Estimate(NamedTuple):
    cost: float  # in proportion to the time
    error: float


Screen = Callable[[Sequence[Genome], int], Sequence[Estimate | None]]  # at a stage; None for one that crashed


@dataclass(frozen=True)
class Method:
    """Each part can be turned off, to measure what it is worth."""

    evolves: bool = True
    hurdles: bool = True
    warm_start: bool = True


@dataclass(eq=False)
class Member:
    genome: Genome
    estimates: dict[int, Estimate] = field(default_factory=dict)  # by stage: each has more rows than the last

    @property
    def latest(self) -> Estimate:
        return self.estimates[max(self.estimates)]


class Evolution:
    def __init__(
        self,
        sites: Mapping[Site, Sequence[Any]],
        screen: Screen,
        stages: int,
        allowance: float,
        seed: int,
        method: Method,
    ) -> None:
        """`allowance` is the error that costs no fitness. It may be changed between rounds."""
        self.allowance, self.members, self.crashed = allowance, dict[Genome, Member](), 0
        self._counts, self._screen, self._method = [*map(len, sites.values())], screen, method
        self._stages, self._random = range(0 if method.hurdles else stages - 1, stages), random.Random(seed)
        self._by_pass = [
            [n for n, site in enumerate(sites) if site[0] == name] for name in dict.fromkeys(x for x, _ in sites)
        ]
        self._population, self._hurdles, self._children = list[Member](), dict[int, float](), 0

    def fitness(self, estimate: Estimate) -> float:
        """Speed, less what exceeds the allowance. Of two that are as fast, the closer is fitter."""
        excess = math.log(max(estimate.error, _LEAST_ERROR) / self.allowance)
        return -math.log(estimate.cost) - max(excess, 0.03 * max(excess, -3))

    def rank(self, member: Member) -> tuple[int, float]:
        return max(member.estimates), self.fitness(member.latest)

    def ranked(self) -> list[Member]:
        return sorted((x for x in self.members.values() if x.estimates), key=self.rank, reverse=True)

    def begin(self, known: Iterable[Genome]) -> None:
        """With good models that are known already."""
        self._population += self._tried(list(dict.fromkeys(known)) if self._method.warm_start else [])

    def set_allowance(self, allowance: float) -> None:
        self.allowance = allowance
        self._population = self.ranked()[:POPULATION]
        self._set_hurdles()

    def round(self, size: int) -> bool:
        """False if there was no new child to try."""
        children = list(dict.fromkeys(filter(None, (self._child() for _ in range(size)))))
        for member in self._tried(children):
            if len(self._population) >= POPULATION:
                self._population.remove(min(self._sample(), key=self.rank))
            self._population.append(member)
            if (count := self._children + 1) % _HURDLE_EVERY == 0:
                self._set_hurdles()
            self._children = count
        return bool(children)

    def _set_hurdles(self) -> None:
        for stage in self._stages[:-1]:
            if reached := [self.fitness(x.estimates[stage]) for x in self._population if stage in x.estimates]:
                self._hurdles[stage] = statistics.fmean(reached)

    def _tried(self, genomes: list[Genome]) -> list[Member]:
        members = going = [self.members.setdefault(genome, Member(genome)) for genome in genomes]
        for stage in self._stages:
            for member, estimate in zip(going, self._screen([x.genome for x in going], stage)):
                member.estimates |= {stage: estimate} if estimate else {}
                self.crashed += not estimate
            hurdle = self._hurdles.get(stage, -math.inf)
            going = [x for x in going if stage in x.estimates and self.fitness(x.estimates[stage]) > hurdle]
        return [member for member in members if member.estimates]

    def _sample(self) -> list[Member]:
        return self._random.sample(self._population, min(TOURNAMENT, len(self._population)))

    def _child(self) -> Genome | None:
        is_drawn = not self._method.evolves or len(self._population) < (1 if self._method.warm_start else POPULATION)
        for _ in range(_TRIES if self._counts else 0):
            child = self._drawn() if is_drawn else self._mutated(max(self._sample(), key=self.rank).genome)
            if child not in self.members:
                return child
        return None

    def _drawn(self) -> Genome:
        """Each pass changes a share of its layers that is drawn too, so that mild models are as likely as wild ones."""
        genome = [0] * len(self._counts)
        for sites in self._by_pass:
            for site in self._random.sample(sites, self._random.randint(0, len(sites))):
                genome[site] = self._random.randrange(self._counts[site])
        return tuple(genome)

    def _mutated(self, parent: Genome) -> Genome:
        genome, chance = list(parent), self._random
        for _ in range(chance.choice((1, 2, 2, 3))):
            site = chance.choice(chance.choice(self._by_pass))
            near = [n for n in (genome[site] - 1, genome[site] + 1) if 0 <= n < self._counts[site]]
            genome[site] = chance.choice(near if chance.random() < _NEIGHBOURLY else range(self._counts[site]))
        return tuple(genome)
