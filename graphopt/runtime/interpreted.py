"""A model on the IR's interpreter, for ops that only PyTorch has. This runner alone imports torch."""

import functools
import json
from collections.abc import Mapping

import numpy as np
import torch

from graphopt.errors import InputError, UnsupportedError
from graphopt.ir import Graph, run
from graphopt.ir.serial import from_json
from graphopt.runtime.folder import Folder
from graphopt.runtime.runner import WEIGHTS, Contents, Runner
from graphopt.runtime.weights_file import read_tensors, write_tensors


class InterpretedRunner(Runner):
    """It keeps no cache, so it generates with a whole forward pass for each token."""

    home, backend, instruction_set = "interpreted", "pytorch", "pytorch"

    def __init__(self, graph: Graph, weights: Mapping[str, np.ndarray]) -> None:
        self._graph, self._weights, self.threads = graph, dict(weights), torch.get_num_threads()

    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> list[np.ndarray]:
        try:
            results = run(self._graph, {name: torch.tensor(array) for name, array in inputs.items()})
        except AttributeError as error:
            raise UnsupportedError(f"first import the module that defines the model's own ops: {error}") from error
        except (RuntimeError, IndexError) as error:
            raise InputError(f"with these inputs the model fails: {error}") from error
        return [np.array(result.detach().numpy(), order="C") for result in results]

    def weight(self, name: str) -> np.ndarray:
        return self._weights[name].copy()

    def contents(self) -> Contents:
        return {WEIGHTS: functools.partial(write_tensors, self._weights)}


def open_runner(folder: Folder, threads: int) -> Runner:
    with folder.open(WEIGHTS) as file:
        weights = read_tensors(file)
    return InterpretedRunner(from_json(json.loads(folder.read("graph.json")), weights.__getitem__), weights)
