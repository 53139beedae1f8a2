"""Whole models against their originals."""

import pytest
import torch
import transformers as hf
from helpers import Function, answer, assert_matches, real_part, tensors_of
from models import DISENTANGLED, MODELS, WIDE, tokens

import graphopt

TRANSFORMERS = [name for name in MODELS if name != "resnet"]
ON_TOKENS = [name for name, (_, inputs) in MODELS.items() if inputs is tokens]


@pytest.mark.parametrize("name", MODELS)
def test_exact_path_matches_float32_at_other_sizes_and_with_either_padding(compiled, name):
    model, inputs, fast = compiled(name)
    for lengths, side in [([1], "right"), ([1, 1, 1], "right"), ([70, 9, 1, 33, 86], "right"), ([5, 29, 2], "left")]:
        assert_matches(fast, model, inputs(lengths, side, seed=9))


@pytest.mark.parametrize("name", ["bert", "modernbert", "llama", "mpnet", "deberta", "torch-encoder"])
def test_masks_with_holes(compiled, name):
    model, inputs, fast = compiled(name)
    batch = inputs([83, 83, 83])
    batch["attention_mask"] = (torch.rand(3, 83, generator=torch.Generator().manual_seed(1)) < 0.6).long()
    assert_matches(fast, model, batch)


@pytest.mark.parametrize("name", ["modernbert", "llama", "t5", "deberta", "torch-encoder"])
def test_lengths_far_past_the_samples(compiled, name):
    model, inputs, fast = compiled(name)
    assert_matches(fast, model, inputs([811, 257, 390]))


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_every_layer_is_recognised_and_packed(compiled, name):
    fast = compiled(name)[2]
    layers = fast.report.layers
    assert layers["fused attention"][0] == layers["packed attention"][0] == layers["fused attention"][1] > 0
    assert layers["feed-forward"][0] > 0
    assert not fast.graph.find("softmax", "matmul", "mean", "erf", "rsqrt")
    assert fast.report.notes == []


@pytest.mark.parametrize("name", MODELS)
def test_int8_stays_close(compiled, name):
    model, inputs, fast = compiled(name, exact=False)
    batch = inputs([41, 6, 23], seed=9)
    assert fast.report.layers["int8 linear"][0] > 0
    for new, old in zip(tensors_of(fast(**batch)), answer(model, **batch)):
        assert 0 < (real_part(new, batch) - real_part(old, batch)).norm() / real_part(old, batch).norm() < 0.08


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("name", ON_TOKENS)
def test_a_row_does_not_depend_on_its_batch_mates_or_padding(compiled, name, exact):
    fast, batch = compiled(name, exact)[2], tokens([37, 80, 5, 64, 71, 80])
    alone = {key: value[:1, :37] for key, value in batch.items()}
    for together, single in zip(tensors_of(fast(**batch)), tensors_of(fast(**alone))):
        assert torch.equal(together[:1, :37] if together.shape[1] == 80 else together[:1], single)


def test_relative_positions_reach_a_classifiers_first_token():
    torch.manual_seed(0)
    config = hf.DebertaV2Config(**WIDE, **DISENTANGLED, pooler_hidden_size=48, initializer_range=0.2)
    model = hf.DebertaV2ForSequenceClassification(config).eval()
    fast = graphopt.optimize(model, [tokens([9, 4, 13])], passes=[])
    assert len(fast.graph.find("relative_scores")) == 2 and fast.report.notes == []
    assert_matches(fast, model, tokens([300, 1, 47], seed=9))
    with pytest.raises(graphopt.InputError, match="pad on the right"):
        fast(**tokens([5, 9], "left"))


def test_padding_is_zero_in_hidden_states_and_never_wins_among_positions(compiled):
    for side in ("left", "right"):
        batch = tokens([4, 15], side)
        padding = batch["attention_mask"] == 0
        assert not compiled("bert")[2](**batch).last_hidden_state[padding].any()
        for scores in compiled("bert-answers")[2](**batch).values():
            assert not scores.softmax(-1)[padding].any()


def test_a_row_that_is_all_padding_harms_no_other(compiled):
    fast, batch = compiled("distilbert", exact=False)[2], tokens([0, 6])
    logits = fast(**batch).logits
    assert logits.isfinite().all()
    assert torch.equal(logits[1:], fast(**{key: value[1:] for key, value in batch.items()}).logits)
    assert not compiled("llama")[2](**tokens([0, 0], width=3)).logits.any()


def test_a_feature_map_is_not_taken_for_tokens_that_are_as_many_as_its_rows():
    def forward(x, stem, spread, encoder):
        return encoder(spread(stem(x).relu()).flatten(2).mT)

    torch.manual_seed(0)
    layers = {"stem": torch.nn.Conv2d(3, 16, 1), "spread": torch.nn.Conv2d(16, 32, 4, 4)}
    model = Function(forward, **layers, encoder=torch.nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)).eval()
    fast = graphopt.optimize(model, [torch.randn(2, 3, 16, 16)], passes=[])
    assert {x.shape[1] for x in fast.graph.find("pack")} == {32}
    torch.testing.assert_close(fast(x := torch.randn(3, 3, 16, 16)), model(x), atol=1e-4, rtol=1e-4)
