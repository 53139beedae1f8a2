"""The int8 pass and the budget that holds it."""

import pytest
import torch
import transformers as hf
from helpers import Function
from models import TINY, VOCABULARY, make, tokens, with_targets
from torch import nn

import graphopt
from graphopt import Int8
from graphopt.passes.harm import Harm, cheapest_cures


def rows(count, width=64, seed=0):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def error(fast, model, x):
    return float((fast(x) - model(x).detach()).square().mean() / 2 / model(x).detach().var())


def touchy():
    """Four layers. The third reads a signal that rides on a large, shared wave, which it cancels."""
    torch.manual_seed(0)

    def forward(x, a, b, c, d):
        signal = b(a(x).tanh()).tanh()
        return d(c(signal + 300 * x[:, :1] * wave).tanh())

    wave, layers = rows(1, seed=1)[0], {name: nn.Linear(64, 64) for name in "abcd"}
    with torch.no_grad():
        layers["c"].weight -= (layers["c"].weight @ wave)[:, None] * wave / (wave @ wave)
    return Function(forward, **layers)


SAMPLES = [rows(40, seed=seed) for seed in range(12)]


def test_int8_has_explicit_nodes_and_per_channel_weights(compiled):
    graph = compiled("bert", exact=False)[2].graph
    linear = next(node for node in graph.find("linear") if node.args[1].op == "dequantize_weight")
    assert [linear.args[0].op, *(node.op for node in linear.args[0].args)] == ["dequantize", "quantize", "minmax"]
    codes, scale = linear.args[1].args
    assert codes.dtype == torch.int8 and scale.shape == codes.shape[:1]
    assert (codes.tensor.abs().amax(1) == 127).all()
    assert any(node.args[0].op == "dequantize_weight" for node in graph.find("embedding"))


def test_only_the_harmful_layer_steps_back_and_the_recipe_rebuilds_it():
    model = touchy()
    fast = graphopt.optimize(model, SAMPLES)
    assert fast.report.recipe[0]["keep_float"] == ["parts.c"]
    assert "parts.c: kept in float32" in str(fast.report)
    assert error(fast, model, rows(500, seed=99)) < 0.01
    again = graphopt.optimize(model, SAMPLES, passes=fast.report.recipe)
    assert torch.equal(again(rows(9)), fast(rows(9)))


def test_without_a_budget_the_drop_is_still_measured():
    model = touchy()
    fast = graphopt.optimize(model, SAMPLES, max_drop=None)
    assert fast.report.layers["int8 linear"] == [4, 4]
    assert fast.report.quality.drop == pytest.approx(error(fast, model, rows(500, seed=99)), rel=0.4)
    assert fast.report.quality.drop > 0.01


def test_a_budget_of_zero_gives_float32():
    fast = graphopt.optimize(touchy(), SAMPLES, max_drop=0)
    assert fast.report.layers["int8 linear"] == [0, 4] and fast.report.recipe == []


def test_a_metric_decides_in_place_of_the_label_free_measures():
    model, x = touchy(), rows(400, seed=50)
    labels = model(x).argmax(1)
    strict = graphopt.optimize(
        model, SAMPLES, metric=lambda m: (m.eval()(x).argmax(1) == labels).float().mean(), max_drop=0.05
    )
    assert strict.report.layers["int8 linear"][0] < 4
    assert strict.report.quality.metric[0] == 1 and strict.report.quality.metric[1] >= 0.95
    assert graphopt.optimize(model, SAMPLES, metric=lambda m: 1.0).report.layers["int8 linear"] == [4, 4]
    with pytest.raises(graphopt.QualityError, match="metric"):
        graphopt.optimize(model, SAMPLES, metric=lambda m: float("nan"))


def test_every_output_counts():
    first, second = nn.Linear(64, 64), touchy()
    fast = graphopt.optimize(Function(lambda x, a, b: {"big": a(x) * 1e4, "small": b(x)}, a=first, b=second), SAMPLES)
    assert set(fast.report.quality.outputs) == {"big", "small"}
    assert fast.report.layers["int8 linear"] == [4, 5]


def test_kinds_are_guessed_with_care_and_can_be_stated(compiled):
    assert "KL divergence" in compiled("distilbert", exact=False)[2].report.quality.outputs["logits"]
    model = nn.Linear(64, 20)
    assert "relative error" in graphopt.optimize(model, SAMPLES).report.quality.outputs["output"]
    assert "KL divergence" in graphopt.optimize(model, SAMPLES, output_kinds="scores").report.quality.outputs["output"]
    with pytest.raises(graphopt.OptionError, match="output_kinds"):
        graphopt.optimize(model, SAMPLES, output_kinds={"logits": "scores"})


def test_quality_is_measured_on_rows_that_nothing_was_fitted_to():
    seen = []

    class Spy(Int8):
        def apply(self, graph, context):
            seen.extend(context.samples)
            return super().apply(graph, context)

    report = graphopt.optimize(nn.Linear(64, 20), SAMPLES, passes=[Spy()]).report
    assert 0 < len({id(sample) for sample in seen}) * 40 == 480 - report.quality.rows


def test_smoothing_cures_outlier_channels():
    torch.manual_seed(0)
    model, loud = nn.Linear(256, 64), torch.ones(256)
    loud[[3, 77, 150, 201]] = torch.tensor([2000.0, 900, 40, 25])
    with torch.no_grad():
        model.weight /= loud
    samples, x = [rows(40, 256, seed) * loud for seed in range(9)], rows(99, 256, 50) * loud
    plain, smooth = (graphopt.optimize(model, samples, [Int8(smoothing=s)], max_drop=None) for s in (0, None))
    assert error(smooth, model, x) < 2e-4 < 0.05 < error(plain, model, x)


def test_quiet_rows_are_not_drowned_by_centring():
    torch.manual_seed(0)
    model, volume = nn.Linear(256, 64, bias=False), torch.tensor([1, 1, 1, 1e-3]).repeat(10)[:, None]
    fast = graphopt.optimize(model, [rows(40, 256, seed).abs() * volume for seed in range(9)], [Int8(smoothing=0.5)])
    assert error(fast, model, rows(99, 256, 50).abs() * 1e-3) < 0.02


def test_seven_bits_step_back_to_eight_before_any_layer_is_float():
    torch.manual_seed(0)
    model, samples = (
        nn.Sequential(nn.Linear(200, 260), nn.Tanh(), nn.Linear(260, 196)),
        [rows(60, 200, n) for n in range(9)],
    )
    narrow = graphopt.optimize(model, samples, ["int8:bits=7"])
    assert narrow.report.layers["at 7 bits"] == [2, 2]
    wide = graphopt.optimize(model, samples, ["int8:bits=7"], max_drop=narrow.report.quality.drop)
    assert wide.report.layers["at 7 bits"] == [0, 2] and wide.report.layers["int8 linear"] == [2, 2]


def test_fixed_ranges_are_constants_that_padding_and_masks_never_enter():
    model, _ = make("bert-eager")

    def bounds(width):
        samples = [tokens([7, 3, 11], seed=seed) for seed in range(6)]
        samples = [{name: nn.functional.pad(x, (0, width)) for name, x in sample.items()} for sample in samples]
        fast = graphopt.optimize(model, samples, [Int8(ranges="fixed", smoothing=0)], max_drop=None)
        assert not fast.graph.find("minmax") and fast.report.quality.drop < 0.01
        return torch.stack([node.args[1].tensor for node in fast.graph.find("quantize")])

    assert bounds(0).abs().max() < 100
    torch.testing.assert_close(bounds(0), bounds(40))


def test_a_range_that_is_not_finite_names_its_layer():
    with pytest.raises(graphopt.QualityError, match=r"parts\.last"):
        graphopt.optimize(Function(lambda x, last: last(1 / x.relu()), last=nn.Linear(64, 20)), SAMPLES)


def test_values_past_float16_do_not_overflow():
    torch.manual_seed(0)
    model = hf.T5Model(hf.T5Config(**TINY, d_kv=10, d_ff=80, num_decoder_layers=1)).eval()
    with torch.no_grad():
        model.encoder.block[0].layer[1].DenseReluDense.wi.weight *= 1e6
    fast = graphopt.optimize(model, [with_targets([7, 3, 11], seed=seed) for seed in range(4)], max_drop=None)
    assert fast.report.quality.drop < 0.01


@pytest.mark.parametrize(("name", "exact"), [("gpt2", True), ("gpt2", False), ("roberta", False)])
def test_tied_weights_are_stored_once(compiled, name, exact):
    assert (
        len([node for node in compiled(name, exact)[2].graph.find("constant") if node.shape == (VOCABULARY, 48)]) == 1
    )


def test_a_large_harmful_layer_steps_back_alone():
    harms = {"small": Harm(2, 1), "middling": Harm(3, 2), "large": Harm(95, 100)}
    assert list(cheapest_cures(harms)) == [["large"], ["small", "large"], ["small", "middling", "large"]]


def test_layers_that_share_weights_still_do(compiled):
    assert (
        len([node for node in compiled("albert", exact=False)[2].graph.find("constant") if node.shape == (144, 48)])
        == 1
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passes": ["int4"]}, "no pass named"),
        ({"passes": ["int8:rnages=fixed"]}, "no option"),
        ({"passes": ["int8:ranges=static"]}, "'fixed' or 'learnt'"),
        ({"passes": [Int8(keep_float=["nowhere"])]}, "no layer"),
        ({"passes": ["int8"]}, "changes nothing"),
        ({"max_drop": 5}, "max_drop"),
        ({"target": "tpu"}, "target"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(graphopt.OptionError, match=message):
        graphopt.optimize(nn.Linear(64, 2), SAMPLES, **options)
