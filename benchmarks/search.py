"""What each part of the search's method is worth: at equal cost, the modelled speed that it finds at one error."""

import argparse
import functools
import math
import statistics
from pathlib import Path

from contenders import tensors
from workloads import WORKLOADS

from graphopt import api
from graphopt.passes import Experts, Fuse, Int8
from graphopt.searching.evolution import Evolution, Method
from graphopt.searching.seeds import with_fewer_heads
from graphopt.searching.sketches import STAGE_TOKENS, Sketcher
from graphopt.searching.space import Space
from graphopt.targets import Target

METHODS = {
    "full": Method(),
    "no hurdles": Method(hurdles=False),
    "no warm start": Method(warm_start=False),
    "random": Method(evolves=False, hurdles=False, warm_start=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--error", type=float, default=0.1, help="that a sketch may have")
    parser.add_argument("--cost", type=float, default=40, help="in sketches on all rows")
    parser.add_argument("--data", type=Path, default=Path.home() / ".cache/graphopt-data")
    args = parser.parse_args()
    work, quiet = WORKLOADS[args.workload](args.data), lambda stage: None
    traced = api.traced(work.model, [tensors(x) for x in work.samples], None, quiet)
    building, _ = api.building_for(work.model, traced, Target("cpu", "tvm"), 0.01, None, None, None, 2, quiet)
    sketch = functools.cache(lambda text: sketcher(tasks[text]))  # runs share their measurements
    sketcher, tasks = Sketcher(building.graph, building.context, building.judge), {}
    recipes = [(Fuse(), int8 := Int8(bits=8)), (Experts(keep=0.25), Fuse(), int8)]
    for label, method in METHODS.items():
        found = []
        for seed in range(3):
            space, spent = Space(building, int8), []

            def sketch_all(new: list, spent: list = spent) -> list:
                spent += [STAGE_TOKENS[stage] / STAGE_TOKENS[-1] for _, stage in new]
                tasks.update({str(task): task for task in new})
                return [sketch(str(task)) for task in new]

            screen = functools.partial(space.estimates, sketch_all=sketch_all)
            evolution = Evolution(space.sites, screen, len(STAGE_TOKENS), args.error, seed, method)
            known = [(0,) * len(space.sites), *map(space.genome, recipes)]
            evolution.begin([*known, *(with_fewer_heads(known[-1], space.sites, screen) if method.warm_start else ())])
            while sum(spent) < args.cost and evolution.round(4):
                pass
            judged = (x.latest for x in evolution.members.values() if len(STAGE_TOKENS) - 1 in x.estimates)
            cheapest = min((x.cost for x in judged if x.error <= args.error), default=math.inf)
            found.append(screen([space.genome(recipes[0])], 0)[0].cost / cheapest)
        print(
            f"{label:16}{statistics.fmean(found):.2f}x the default ({', '.join(f'{x:.2f}' for x in found)})", flush=True
        )


if __name__ == "__main__":
    main()
