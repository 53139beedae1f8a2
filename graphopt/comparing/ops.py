"""Where the time goes in a model on graphopt's CPU kernels."""

import re
import time
from collections import defaultdict
from collections.abc import Sequence

from graphopt.comparing.calls import Call
from graphopt.comparing.results import Op
from graphopt.runtime.model import Model
from graphopt.runtime.native import NativeRunner
from graphopt.runtime.timed import Stopwatch

_KINDS = {"rows": "norms and elementwise", "layout": "token layout", "routes": "routing"}
_KINDS |= {f"{kind}attention": f"{kind} attention" for kind in ("block", "cached", "relative")}


def time_ops(model: Model, calls: Sequence[Call], seconds: float) -> list[Op]:
    """The slowest first. Calls are made for about `seconds`."""
    if not isinstance(model.runner, NativeRunner):
        return []
    engine, signature, made = model.runner.timed_engine(), model.signature, 0
    checked = [signature.check(signature.named(*call.arguments)) for call in calls]
    engine.run(*checked[0])
    for watch in engine.stopwatches:
        watch.seconds = watch.rows = 0
    end = time.perf_counter() + seconds
    while not made or time.perf_counter() < end:
        engine.run(*checked[made % len(checked)])
        made += 1
    groups: dict[tuple[str, str], list[Stopwatch]] = defaultdict(list)
    for watch in engine.stopwatches:
        if watch.seconds:
            groups[_kind(watch), re.sub(r"(?<![^.])\d+(?![^.])", "*", watch.origin)].append(watch)
    ops = [
        Op(*key, sum(x.seconds for x in group) / made, sum(_least(x, model) for x in group) / made or None)
        for key, group in groups.items()
    ]
    return sorted(ops, key=lambda op: -op.seconds)


def _kind(watch: Stopwatch) -> str:
    return f"{watch.dtype} {_KINDS.get(watch.kernel, watch.kernel)}".strip()


def _least(watch: Stopwatch, model: Model) -> float:
    from graphopt.comparing.ceiling import multiplications_per_second  # it imports TVM

    if not watch.multiplications:
        return 0
    return watch.rows * watch.multiplications / multiplications_per_second(model.instruction_set, watch.dtype)
