"""The experts, prune and distil passes, training, and models that come with experts."""

import copy
import dataclasses
import functools
import json

import pytest
import torch
import transformers as hf
from helpers import assert_matches, from_file
from models import TINY, WIDE, make, tokens
from torch import nn

import graphopt
from graphopt import Distil, Experts, InputError, OptionError, Prune
from graphopt.ir import routing, run
from graphopt.passes import Context, parse

KINDS, WIDTH = 4, 24


class Block(nn.Module):
    """Rows come in four kinds, and each kind wakes its own quarter of the neurons."""

    def __init__(self, gated=False):
        super().__init__()
        torch.manual_seed(0)
        self.gated, self.up, self.down = gated, nn.Linear(WIDTH, 128 * (1 + gated)), nn.Linear(128, WIDTH)
        self.up.weight.data[:128, :KINDS] += torch.eye(KINDS).repeat_interleave(32, 0) * 2
        self.up.bias.data[:128] -= 4

    def forward(self, x):
        hidden = self.up(x)
        return x + 5 * self.down(hidden[..., :128].relu() * (hidden[..., 128:] if self.gated else 1))


def rows(batch=9, length=13, seed=0):
    random = torch.Generator().manual_seed(seed)
    kinds = torch.eye(WIDTH)[torch.randint(KINDS, (batch, length), generator=random)]
    return 3 * kinds + 0.1 * torch.randn(batch, length, WIDTH, generator=random) * (1 + torch.arange(WIDTH) // KINDS)


SAMPLES = [rows(seed=seed) for seed in range(60)]


@functools.cache
def traced(gated=False):
    return graphopt.trace(Block(gated), SAMPLES)


def rewritten(*steps, gated=False):
    graph = traced(gated)
    context = Context({"x": SAMPLES[0]}, [{"x": x} for x in SAMPLES], original=graph, batch=9)
    return functools.reduce(lambda graph, step: step.apply(graph, context), steps, graph)


def error(graph, gated=False):
    x = rows(40, seed=99)
    wanted = Block(gated)(x).detach()
    return float((run(graph, {"x": x})[0] - wanted).norm() / (wanted - x).norm())


def weights(graph):
    return sum(node.tensor.numel() for node in graph.find("constant"))


@pytest.mark.parametrize("gated", [False, True])
def test_routing_beats_pruning_to_the_same_width(gated):
    steps = Experts(0.25, count=8), Experts(0.25, count=8, gates=True), Prune(0.25)
    plain, with_gates, pruned = (error(rewritten(step, gated=gated), gated) for step in steps)
    assert max(plain, with_gates) < 0.6 * pruned < 0.6


def test_a_split_adds_no_weights_but_its_routers():
    graph = rewritten(Experts(0.5, top_k=2))
    assert len(graph.find("ffn")) == 1 and graph.find("experts")[0].args[5].shape[-1] == 2
    assert weights(graph) <= weights(traced()) + 2 * (WIDTH + 1) * graph.find("experts")[0].attrs["count"]
    assert error(graph) < error(rewritten(Prune(0.5)))


@pytest.mark.parametrize(("k", "slack"), [(1, 0.1), (2, 1e-5)])
def test_upcycling_starts_from_the_dense_layer(k, slack):
    assert error(rewritten(Experts(method="upcycle", top_k=k))) < slack


def test_a_token_that_overflows_keeps_only_its_residual():
    graph, x = rewritten(Experts(method="upcycle", count=4, capacity=1.25)), rows(2, 21)
    x[0] = x[0, 0]  # one expert for all of this row, with floor(21 * 1.25 / 4) slots
    y = run(graph, {"x": x})[0]
    assert (y[0] != x[0]).any(1).tolist() == [True] * 6 + [False] * 15
    torch.testing.assert_close(run(graph, {"x": x[1:]})[0], y[1:])


def test_distillation_brings_a_layer_closer_and_repeats():
    once, again = (rewritten(Prune(0.25), Distil(steps=60)) for _ in range(2))
    assert error(once) == error(again) < 0.9 * error(rewritten(Prune(0.25)))


def test_training_that_does_harm_is_undone():
    assert error(rewritten(Prune(0.25), Distil(steps=2, rate=1e3))) == error(rewritten(Prune(0.25)))


def test_the_balance_loss_runs_from_one_to_the_count_of_experts():
    assert routing.balance_loss(30 * torch.eye(5), 1) == pytest.approx(1)
    assert routing.balance_loss(30 * torch.eye(5)[[2] * 7], 1) == pytest.approx(5)


def test_a_model_is_trained_with_its_balance_loss_and_then_compiled():
    model = Block()
    before, module = copy.deepcopy(model.state_dict()), graphopt.trainable(model, SAMPLES, ["experts:method=upcycle"])
    assert not torch.equal(module(SAMPLES[0]), module(SAMPLES[0]))  # jitter
    optimizer, losses = torch.optim.Adam(module.parameters(), 3e-3), []
    for x in SAMPLES:
        optimizer.zero_grad()
        losses.append((module(x) - x).square().mean())
        assert 0.009 < module.auxiliary_loss < 0.08
        (losses[-1] + module.auxiliary_loss).backward()
        optimizer.step()
    assert losses[-1] < 0.2 * losses[0] and all(x.grad.any() for x in module.parameters())
    fast, x = graphopt.optimize(module, SAMPLES, passes=[]), rows(5, 17, seed=99)
    assert module.training and len(fast.report.views["experts"]["layers"][0]["loads"]) == 8
    torch.testing.assert_close(fast(x), module.eval()(x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_layers_that_start_equal_are_trained_apart():
    model = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
    assert len(list(graphopt.trainable(model, SAMPLES[:2]).parameters())) == 6


def test_layers_widen_until_the_budget_holds_and_the_recipe_repeats_them():
    fast = graphopt.optimize(Block(), SAMPLES, ["experts"], max_drop=0.002)
    (step,), (layer,) = fast.report.recipe, fast.report.views["experts"]["layers"]
    assert 1 / 16 < step["keep"][0] < 1 and fast.report.quality.drop <= 0.002
    assert layer["work_saved"] == pytest.approx(1 - step["keep"][0], abs=0.03) and sum(layer["loads"]) > 0.999
    assert fast.report.views["experts"]["control"]["drop"] > fast.report.quality.drop and not fast.report.warnings
    again = graphopt.optimize(Block(), SAMPLES, json.loads(json.dumps([step])), max_drop=None)
    assert torch.equal(again(SAMPLES[0]), fast(SAMPLES[0]))


def test_a_transformer_with_experts_is_saved_exported_and_keeps_rows_apart(tmp_path):
    model, samples = make("bert")[0], [tokens([27, 13, 31, 19], seed=seed) for seed in range(40)]
    fast = graphopt.optimize(model, samples, [Experts(0.05, count=3, capacity=1), "int8"], max_drop=None)
    assert "1 of 3 x 4 neurons" in str(fast.report) and "static pruning" in str(fast.report)
    assert "rebuild any index" in fast.report.warnings[0]
    assert {"top_k", "dispatch", "combine"} <= {node.op for node in fast.graph.nodes}
    fast.save(tmp_path / "model")
    loaded, batch = graphopt.load(tmp_path / "model", threads=1), tokens([37, 60, 5], seed=99)
    together, alone = fast(**batch)[0], loaded(**{name: x[:1, :37] for name, x in batch.items()})[0]
    assert torch.equal(together[:1, :37], alone) and loaded.report == fast.report
    loaded.export_onnx(tmp_path / "model.onnx", samples=samples)
    assert (from_file(tmp_path / "model.onnx")(**batch)[0] - together).norm() < 0.1 * together.norm()


SPARSE = {
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**WIDE, num_key_value_heads=2, num_local_experts=5)),
    "qwen2": lambda: hf.Qwen2MoeModel(
        hf.Qwen2MoeConfig(
            **TINY | {"num_hidden_layers": 1, "num_key_value_heads": 2},
            **{"num_experts": 7, "num_experts_per_tok": 3},
            **{"moe_intermediate_size": 20, "shared_expert_intermediate_size": 36},
        )
    ),
    "switch": lambda: hf.SwitchTransformersEncoderModel(
        hf.SwitchTransformersConfig(
            vocab_size=97,
            d_model=48,
            d_kv=10,
            d_ff=80,
            expert_capacity=4,
            num_layers=2,
            num_sparse_encoder_layers=1,
            num_experts=5,
        )
    ),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_model_gets_the_same_op_and_matches_its_original(name, tmp_path):
    torch.manual_seed(0)
    model = SPARSE[name]().eval()
    for parameter in model.parameters():
        parameter.data += 0.08 * torch.randn_like(parameter)
    fast = graphopt.optimize(model, [tokens([7, 3, 11, 19], seed=seed) for seed in range(4)], passes=[])
    assert fast.backend == "tvm" and fast.graph.find("dispatch") and fast.report.views["experts"]["layers"]
    assert len(routing.routers(fast.graph)) == len(fast.graph.find("dispatch"))
    assert not any({"forward", "to"} & vars(module).keys() for module in model.modules())
    fast.export_onnx(tmp_path / "model.onnx")
    for lengths, side in ([1], "right"), ([70, 9, 1, 33], "right"), ([5, 29, 2], "left"):
        for form in fast, from_file(tmp_path / "model.onnx"):
            assert_matches(form, model, tokens(lengths, side, seed=9))


def test_too_few_samples_is_an_error_that_says_how_many_are_needed():
    with pytest.raises(InputError, match=r"needs 1,024 tokens .* give 234\. .* 4,096 tokens or more"):
        Experts(count=8).settled(traced(), Context({"x": SAMPLES[0]}, [{"x": x} for x in SAMPLES[:2]]))


def test_samples_that_judge_are_never_fitted_to():
    seen = []

    @dataclasses.dataclass(frozen=True)
    class Spy(Prune):
        def fitted(self, graph, context):
            seen.extend(sample["x"][0, 0] for sample in context.plenty())
            return super().fitted(graph, context)

    judged = graphopt.optimize(Block(), SAMPLES, [Spy(0.5)], max_drop=None).evidence.judge.samples
    assert seen and not any(torch.equal(x, sample["x"][0, 0]) for x in seen for sample in judged)


@pytest.mark.parametrize(
    "spelling",
    [
        *("experts:keep=0", "experts:keep=1.5", "experts:count=2.5", "experts:count=9999", "experts:capacity=-1"),
        *("experts:method=narrow:top_k=2", "experts:method=upcycle:keep=0.5", "experts:top_k=3:count=3"),
        *("experts:method=other", "experts:gates=maybe", "prune:count=2", "distil:seconds=0", "distil:weights=old"),
    ],
)
def test_bad_options_are_refused(spelling):
    with pytest.raises(OptionError, match=spelling.partition(":")[0]):
        parse(spelling)


def test_passes_that_cannot_apply_say_why():
    with pytest.raises(OptionError, match="2 values, for 1 feed-forward"):
        rewritten(Experts((0.5, 0.5)))
    with pytest.raises(OptionError, match="no feed-forward layer"):
        graphopt.optimize(nn.Linear(WIDTH, 5), SAMPLES[:3], ["experts"])
