"""ONNX files that decode with past keys and values, and the check that they follow the plain file."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from graphopt.backends.onnx.retreats import Version
from graphopt.backends.onnx.translate import translate
from graphopt.backends.ranges import twins_fitting
from graphopt.decoding import flush_calls
from graphopt.errors import GraphError, UnsupportedError
from graphopt.passes.decoding.past import graphs_with_past
from graphopt.passes.decoding.positions import Refusal
from graphopt.passes.decoding.stream import Stream
from graphopt.quality import Tally
from graphopt.report import EXACT_DROP
from graphopt.runtime.generating.roles import Roles
from graphopt.runtime.model import Model
from graphopt.runtime.onnx import FileRunner

_STEPS = 8  # that the check takes one by one


def models_with_past(version: Version, roles: Roles) -> dict[str, ir.Model]:
    try:
        graphs = graphs_with_past(Stream(version.graph, roles))
    except Refusal as refusal:
        raise UnsupportedError(f"this model cannot keep past keys, as {refusal}; export it without them") from refusal
    models = {}
    for name, (graph, outputs) in graphs.items():
        halves = frozenset(twins_fitting(graph, version.graph, version.form.halves))
        models[f"{name}.onnx"] = translate(graph, outputs, dataclasses.replace(version.form, halves=halves))[0]
    return models


def check_past(paths: Sequence[Path], plain: Model, samples: Sequence[Any], drop: float, provider: str) -> None:
    """`drop` is what rounding costs the `plain` file. Two files that round apart differ by up to twice that."""
    files, tally = {path.stem: FileRunner(path, provider, plain.threads) for path in paths}, Tally("scores")
    roles = plain.decoder.roles
    for (inputs, sizes, real), _ in zip(flush_calls(plain, samples), range(2)):
        wanted = plain.runner.run(inputs, sizes)[roles.scores]
        tally.add(torch.from_numpy(_decoded(files, roles, inputs)), torch.from_numpy(wanted), real)
    if not (divergence := tally.measures()["KL divergence"]) <= EXACT_DROP + 4 * drop:
        raise GraphError(f"with past keys the ONNX files differ from the model, by a KL divergence of {divergence:.3g}")


def _decoded(files: Mapping[str, FileRunner], roles: Roles, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """The scores at every position: of the first ones together, and then of each alone."""
    batch, length = inputs[roles.ids].shape
    known, found = dict[str, np.ndarray](), list[np.ndarray]()
    if encoder := files.get("encoder_model"):
        states = encoder.named({name: inputs[name] for name in encoder.shapes})["last_hidden_state"]
        known = {"encoder_hidden_states": states, "encoder_attention_mask": inputs.get("attention_mask", np.ones(0))}
    else:
        pasts = {name: shape for name, shape in files["model"].shapes.items() if name.startswith("past")}
        known = {name: np.zeros((batch, shape[1], 0, shape[3]), np.float32) for name, shape in pasts.items()}
    ends = range(max(length - _STEPS, 1), length + 1)
    for start, end in zip([0, *ends], ends):
        file = files.get("model") or files["decoder_with_past_model" if start else "decoder_model"]
        known |= {"input_ids" if name == roles.ids else name: inputs[name][:, start:end] for name in roles.carried}
        known |= {"attention_mask": np.ones((batch, end), int), "position_ids": np.tile(range(start, end), (batch, 1))}
        results = file.named({name: known[name] for name in file.shapes})
        found.append(results.pop("logits"))
        known |= {name.replace("present", "past_key_values"): x for name, x in results.items()}
    return np.concatenate(found, 1)
