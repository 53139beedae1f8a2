"""Whole blocks are left out, and the rest are trained to do their work. No sketch can tell what training recovers."""

from collections.abc import Callable
from typing import NamedTuple

from graphopt.budget import Recipe
from graphopt.ir import Graph
from graphopt.passes import Replace
from graphopt.passes.replace import parts_for
from graphopt.passes.sublayers import sublayers

_TRIES = 3
NEAR_MISS, _HOPELESS = 1.5, 5  # times the allowed drop; training may bring the first within it


class Thinned(NamedTuple):
    recipe: Recipe
    graph: Graph
    overdraft: float  # its drop, over that which is allowed


def blocks(graph: Graph) -> list[list[str]]:
    """Each feed-forward layer, with the attention before it. Empty if any is not added to a stream."""
    found: list[list[str]] = [[]]
    for name, layer in sublayers(graph).items():
        if "identity" not in parts_for(layer, graph):
            return []
        found[-1].append(name)
        found += [] if layer.attention else [[]]
    return found[:-1]


def leaving(count: int, graph: Graph) -> Replace:
    """So many blocks, evenly spaced from the first to the last. At a tie the earlier stays, and alone the last."""
    every = blocks(graph)
    kept = {len(every) - 1 - round(n * (len(every) - 1) / max(count - 1, 1) + 0.01) for n in range(count)}
    return Replace(tuple(name for number, names in enumerate(every) if number not in kept for name in names))


def thinnest(graph: Graph, attempt: Callable[[Thinned, int], Thinned | None]) -> Thinned:
    """It starts at half of the blocks. One that holds is thinned further, and one that nearly does is trained on.

    `attempt` thins a model to so many blocks and trains it. It gives None if that crashed or the time ran out.
    """
    best, depth = Thinned((), graph, 0), len(blocks(graph))
    count, near = depth // 2, None
    for _ in range(_TRIES):
        if not 0 < count < len(blocks(best.graph)):
            break
        tried = attempt(near or best, count)
        if not tried or tried.overdraft > _HOPELESS:
            break
        near = tried if 1 < tried.overdraft <= NEAR_MISS and not near else None
        if tried.overdraft <= 1:
            best, count = tried, count * 2 // 3 if count <= depth // 2 else 0
        elif not near:
            count += max(depth // 6, 1)
    return best
