"""Random small transformers, through random passes and every CPU back end, against the interpreter. Seeded."""

import random

import pytest
import torch
from helpers import assert_matches, from_file, real_part, tensors_of
from models import VOCABULARY, tokens
from torch import nn
from torch.nn import functional as F

import graphopt
from graphopt.ir import run
from graphopt.ir.ops import ACTIVATIONS


class Layer(nn.Module):
    def __init__(self, width, is_causal, chance):
        super().__init__()
        self.key_heads, group, self.size = chance.choice([2, 3]), chance.choice([1, 2]), chance.choice([5, 8, 18])
        self.widths = [self.key_heads * self.size * n for n in (group, 1, 1)]
        self.reach = chance.choice([None, 6]), 0 if is_causal else chance.choice([None, 3])
        self.is_gated, self.is_normed_first, hidden = (
            chance.random() < 0.5,
            chance.random() < 0.5,
            chance.randint(40, 90),
        )
        self.activation, has_bias = ACTIVATIONS[chance.choice(["relu", "gelu", "silu"])], chance.random() < 0.5
        self.norms = nn.ModuleList(chance.choice([nn.LayerNorm, nn.RMSNorm])(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, sum(self.widths), has_bias), nn.Linear(self.widths[0], width)
        self.up, self.down = nn.Linear(width, hidden * (1 + self.is_gated), has_bias), nn.Linear(hidden, width)

    def attend(self, x, real):
        parts = (y.unflatten(-1, (-1, self.size)).transpose(1, 2) for y in self.qkv(x).split(self.widths, -1))
        offset, seen = torch.arange(x.shape[1]) - torch.arange(x.shape[1])[:, None], real[:, None, None]
        for reach, sign in zip(self.reach, (-1, 1)):
            seen = seen if reach is None else seen & (sign * offset <= reach)
        return self.out(F.scaled_dot_product_attention(*parts, seen, enable_gqa=True).transpose(1, 2).flatten(2))

    def feed_forward(self, x, real):
        gate, *up = self.up(x).chunk(1 + self.is_gated, -1)
        return self.down(self.activation(gate) * up[0] if up else self.activation(gate))

    def forward(self, x, real):
        for norm, branch in zip(self.norms, (self.attend, self.feed_forward)):
            x = x + branch(norm(x), real) if self.is_normed_first else norm(x + branch(x, real))
        return x


class Random(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        chance, self.result = random.Random(seed), ("next", "mean", "tokens", "first")[seed % 4]
        width = chance.randint(17, 50)
        self.words, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(99, width)
        self.layers = nn.ModuleList(Layer(width, self.result == "next", chance) for _ in range(2))
        self.head = nn.Linear(width, VOCABULARY if self.result == "next" else chance.randint(3, 20))

    def forward(self, input_ids, attention_mask):
        x, real = self.words(input_ids) + self.positions(torch.arange(input_ids.shape[1])), attention_mask.bool()
        for layer in self.layers:
            x = layer(x, real)
        if self.result == "mean":
            x = (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        return self.head(x[:, 0] if self.result == "first" else x)


def calls(seed, count):
    chance = random.Random(seed)
    return [
        tokens([chance.randint(1, 70) for _ in range(chance.randint(1, 6))], seed=chance.randrange(10**6))
        for _ in range(count)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_the_exact_passes_keep_results_on_each_back_end_and_as_a_file(seed, tmp_path):
    model, backend = Random(seed).eval(), ("tvm", "onnxruntime")[seed // 2]
    fast = graphopt.optimize(model, calls(seed, 6), [], backend=backend)
    assert fast.report.layers["packed attention"] == [2, 2]
    fast.export_onnx(tmp_path / "model.onnx")
    for call in calls(seed + 100, 8):
        for compiled in fast, from_file(tmp_path / "model.onnx"), lambda **x: run(fast.graph, x):
            assert_matches(compiled, model, call)
    if model.result == "next":
        written = fast.generate(**tokens([9]), max_new_tokens=30)
        assert torch.equal(written[:, 9:], model(written, torch.ones_like(written)).argmax(2)[:, 8:-1])


@pytest.mark.parametrize(
    ("seed", "passes"),
    [
        (4, ["heads:keep=0.5", "experts:keep=0.5:count=3"]),
        (5, ["replace:layers=layers.0*:by=branches", "prune:keep=0.5", "int8"]),
        (6, ["experts:keep=0.5:top_k=2", "distil:steps=2"]),
        (7, ["heads:keep=0.6", "int8:ranges=fixed:steps=20"]),
    ],
)
def test_a_rewritten_graph_runs_as_the_interpreter_says_and_its_folder_round_trips(seed, passes, tmp_path):
    fast = graphopt.optimize(Random(seed).eval(), calls(seed, 70), passes, max_drop=None, backend="tvm")
    fast.save(tmp_path)
    loaded, is_rounded = graphopt.load(tmp_path, threads=3), passes[-1].startswith("int8")
    assert str(loaded.graph) == str(fast.graph) and loaded.report == fast.report
    for call in calls(seed + 100, 8):
        found, wanted = (real_part(x[0], call) for x in (tensors_of(loaded(**call)), run(loaded.graph, call)))
        assert torch.equal(loaded(**call), fast(**call))
        assert (found - wanted).abs().median() < (0.02 if is_rounded else 1e-5)  # a near tie may choose another expert
