"""Good first children. Mutation drops heads slowly, so each layer is tried alone and the cheapest cuts are stacked."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphopt.searching.evolution import Genome, Screen, Site

_SEEDS, _SAVING = 7, 0.04  # each saves this much more of the time than the last


def with_fewer_heads(start: Genome, sites: Mapping[Site, Sequence[Any]], screen: Screen) -> list[Genome]:
    """Layers are tried without the experts of `start`, whose noise would hide so small a harm."""
    plain = tuple(0 if name == "experts" else choice for (name, _), choice in zip(sites, start))
    cuts = [(n, x) for n, site in enumerate(sites) if site[0] == "heads" for x in range(len(sites[site]))]
    whole, *estimates = screen([start, *(_changed(plain, *cut) for cut in cuts)], 0)
    known = {cut: estimate for cut, estimate in zip(cuts, estimates) if estimate}
    seeds, genome, saved = list[Genome](), start, 0.0
    while whole and len(seeds) < _SEEDS:
        steps = [
            (max(new.error - old.error, 0) / (old.cost - new.cost), old.cost - new.cost, site, choice)
            for (site, choice), new in known.items()
            if (old := known.get((site, genome[site]))) and new.cost < old.cost
        ]
        if not steps:
            break
        _, saving, site, choice = min(steps)
        genome, saved = _changed(genome, site, choice), saved + saving / whole.cost
        seeds += [genome] * (saved >= _SAVING * (len(seeds) + 1))
    return seeds


def _changed(genome: Genome, site: int, choice: int) -> Genome:
    return (*genome[:site], choice, *genome[site + 1 :])
