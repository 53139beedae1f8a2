"""Sketches candidates on a Ray cluster. Ray starts a lost worker again, and repeats its task."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from graphopt.errors import OptionError, UnsupportedError
from graphopt.ir.serial import Constants, from_json, to_json
from graphopt.passes.sublayers import samples_for_sketches
from graphopt.searching.sketches import Sketcher, Task

_RETRIES = 2


def connect(address: str) -> Any:
    """Gives the `ray` module. A connection that the program has made already is used as it is."""
    try:
        ray = import_module("ray")
    except ImportError as error:
        raise UnsupportedError("a search on a cluster needs Ray: pip install 'graphopt[ray]'") from error
    try:
        if not ray.is_initialized():
            ray.init(address, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise OptionError(f"cannot reach a Ray cluster at {address!r}: {error}") from error
    return ray


class Worker:
    def __init__(self, parts: dict[str, Any], threads: int) -> None:
        torch.set_num_threads(threads)
        graph = from_json(parts["graph"], lambda name: parts["weights"][name].copy())
        context = dataclasses.replace(parts["context"], unread=iter(parts["unread"]), original=graph)
        self._sketcher = Sketcher(graph, context, parts["judge"])

    def sketch(self, task: Task) -> dict[str, Any]:
        return self._sketcher(task)


class Cluster:
    def __init__(self, ray: Any, sketcher: Sketcher) -> None:
        context, constants, cores = sketcher.context, Constants(), int(ray.cluster_resources().get("CPU", 1))
        parts = {
            "graph": to_json(sketcher.graph, constants),
            "weights": constants.arrays(),
            "context": context.portable(),
            "unread": samples_for_sketches(sketcher.graph, context)[len(context.samples) - len(context.spare) :],
            "judge": sketcher.judge.first(1),
        }
        threads = min(max(cores // 4, 1), 4)  # each worker fits layers of its own, so a few wide ones waste less
        remote = ray.remote(num_cpus=threads, max_restarts=-1, max_task_retries=_RETRIES)(Worker)
        self._ray, self._parts = ray, ray.put(parts)
        self.workers = [remote.remote(self._parts, threads) for _ in range(min(max(cores // threads, 1), 16))]

    def sketch_all(self, tasks: list[Task], seconds: float) -> Iterator[dict[str, Any]]:
        deadline = time.monotonic() + seconds
        for future in [worker.sketch.remote(task) for worker, task in zip(itertools.cycle(self.workers), tasks)]:
            try:
                yield self._ray.get(future, timeout=max(deadline - time.monotonic(), 1e-3))
            except self._ray.exceptions.GetTimeoutError:
                yield {"failed": ""}
            except self._ray.exceptions.RayError as error:
                yield {"failed": type(error).__name__}

    def close(self) -> None:
        for worker in self.workers:
            self._ray.kill(worker)
