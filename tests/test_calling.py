"""Samples in, calls in, results out."""

import collections
import copy
import itertools

import numpy as np
import pytest
import torch
from helpers import Function, assert_matches
from models import VOCABULARY, make, tokens
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import graphopt


def test_outputs_follow_the_inputs_kind_and_are_the_callers_to_keep(classifier, batch):
    output = classifier(**batch)
    kept = output.logits.clone()
    arrays = classifier(batch["input_ids"].numpy(), batch["attention_mask"].numpy())
    classifier(**tokens([9, 4, 13], seed=5))
    assert isinstance(arrays.logits, np.ndarray) and np.array_equal(arrays["logits"], kept)
    assert output[0] is output.logits and torch.equal(output.logits, kept)


def test_inputs_may_have_any_layout_or_lossless_type(classifier, batch):
    wanted, (ids, mask) = classifier(**batch).logits, batch.values()
    assert torch.equal(classifier(ids.int().T.contiguous().T, mask.bool()).logits, wanted)
    assert torch.equal(classifier(ids, mask.float()).logits, wanted)
    assert np.array_equal(classifier(ids.tolist(), mask.numpy().astype(">i2")).logits, wanted)


def test_what_the_model_ignores_or_defaults_is_accepted(classifier, compiled, batch):
    ids = batch["input_ids"]
    assert torch.equal(classifier(**batch, token_type_ids=ids * 0, return_dict=True).logits, classifier(**batch).logits)
    assert torch.equal(classifier(ids).logits, classifier(ids, torch.ones_like(ids)).logits)
    with pytest.raises(graphopt.InputError, match="without token_type_ids"):
        compiled("bert")[2](**batch, token_type_ids=ids * 0 + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"input_ids": x["input_ids"] + VOCABULARY - 3}, "takes 0 to 96"),
        (lambda x: {"input_ids": -x["input_ids"]}, "holds -"),
        (lambda x: {"input_ids": x["input_ids"] + 0.5}, "must be int64"),
        (lambda x: {"input_ids": x["input_ids"][0]}, "must have the shape"),
        (lambda x: {"input_ids": x["input_ids"][:0]}, "empty"),
        (lambda x: {"input_ids": [["a"]]}, "numbers"),
        (lambda x: {"input_ids": [[1], [2, 3]]}, "not a tensor"),
        (lambda x: {"input_ids": None}, "missing"),
        (lambda x: {"attention_mask": x["attention_mask"][:2]}, "attention_mask has the shape"),
        (lambda x: {"attention_mask": x["attention_mask"][:, :5]}, "attention_mask has the shape"),
        (lambda x: tokens([513]), "length is 513"),
        (lambda x: {"output_hidden_states": True}, "cannot change"),
        (lambda x: {"attention_maks": x["attention_mask"]}, "attention_maks"),
    ],
)
def test_bad_calls_are_refused_by_name(classifier, batch, change, message):
    with pytest.raises(graphopt.InputError, match=message):
        classifier(**batch | change(batch))


@pytest.mark.parametrize(("name", "limit"), [("bert", 160), ("roberta", 160), ("gpt2", 160), ("hand-written", 90)])
def test_the_models_own_limit_is_found(compiled, name, limit):
    model, inputs, fast = compiled(name)
    assert_matches(fast, model, inputs([limit, 3]))
    with pytest.raises(graphopt.InputError, match=f"takes 1 to {limit}"):
        fast(**inputs([limit + 1]))


def test_max_length():
    model, inputs = make("gpt2")
    with pytest.raises(graphopt.InputError, match="1 to 20"):
        graphopt.optimize(model, [inputs([7, 3])], max_length=20)(**inputs([21]))
    with pytest.raises(graphopt.OptionError, match="160"):
        graphopt.trace(model, [inputs([7, 3])], max_length=161)


def test_indices_that_the_model_computes_cannot_read_out_of_bounds():
    model = Function(lambda x, y, table: table(x * 3 // y), table=nn.Embedding(10, 4))
    ones = torch.ones(2, 3, dtype=torch.long)
    fast = graphopt.optimize(model, [(ones, ones)], passes=[])
    for x, y in [(ones * 4, ones), (ones * 2**61, ones), (-ones, ones), (ones, ones * 0), (ones * -(2**63), -ones)]:
        with pytest.raises(graphopt.InputError, match="past the end"):
            fast(x, y)
    assert torch.equal(fast(ones * 3, ones), model(ones * 3, ones))


def test_a_call_that_cannot_fit_in_memory_is_refused():
    fast = graphopt.optimize(Function(lambda x: x[:, :, None] * x[:, None]), [torch.randn(2, 3)], passes=[])
    with pytest.raises(graphopt.InputError, match="split the batch"):
        fast(torch.zeros(100, 100_000))


def test_a_branch_on_size_is_never_taken_wrongly():
    odd = graphopt.optimize(Function(lambda x: x + 1 if x.shape[1] % 2 else x * 2), [torch.ones(3, 5)], passes=[])
    single = graphopt.optimize(Function(lambda x: x + 1 if x.shape[0] > 1 else x * 3), [torch.ones(3, 5)], passes=[])
    assert odd(torch.zeros(2, 7)).eq(1).all()
    for fast, x in (odd, torch.ones(2, 6)), (single, torch.ones(1, 5)):
        with pytest.raises(graphopt.InputError, match="pad"):
            fast(x)


def test_one_sample_of_one_token_leaves_both_sizes_free():
    model, inputs = make("distilbert")
    assert_matches(graphopt.optimize(model, [inputs([1])], passes=[]), model, inputs([30, 8, 17]))


def test_a_decoders_length_is_its_own():
    model, inputs = make("t5")
    sample = {**tokens([7, 3]), "decoder_input_ids": tokens([7, 7])["input_ids"]}
    assert_matches(graphopt.optimize(model, [sample], passes=[]), model, inputs([30, 8, 17]))


def test_queries_are_not_masked_as_keys_because_the_samples_had_one_length():
    torch.manual_seed(0)
    attend = nn.MultiheadAttention(24, 4, batch_first=True)
    model = Function(lambda q, k, padded, attend: attend(q, k, k, padded, need_weights=False)[0], attend=attend).eval()

    def call(queries, keys):
        return torch.randn(3, queries, 24), torch.randn(3, keys, 24), torch.arange(keys) > torch.tensor([[2], [9], [4]])

    fast = graphopt.optimize(model, [call(7, 7)], passes=[])
    for args in call(7, 7), call(5, 13):
        torch.testing.assert_close(fast(*args), model(*args), atol=1e-4, rtol=1e-4)


def test_length_may_come_before_batch():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(24, 4, 40).eval(), torch.randn(13, 5, 24)
    fast = graphopt.optimize(model, [torch.randn(7, 3, 24)], passes=[])
    torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)


def test_structures_are_kept():
    pair = collections.namedtuple("Pair", "low high")
    model = Function(
        lambda parts: (pair(parts["a"] - 1, parts["b"][0] + 1), [parts["a"] * 2, None], {"x": -parts["a"]})
    )
    call = {"a": torch.randn(2, 3), "b": [torch.randn(2, 5)]}
    found, wanted = graphopt.optimize(model, [(call,)], passes=[])(call), model(call)
    assert type(found) is tuple and type(found[1]) is list and found[1][1] is None
    assert torch.equal(found[0].high, wanted[0].high) and torch.equal(found[2].x, wanted[2]["x"])


def test_samples_may_be_a_loader_with_labels_or_endless():
    model, x = nn.Linear(30, 20), torch.randn(50, 30)
    for samples in (
        DataLoader(TensorDataset(x, torch.zeros(50)), 8),
        itertools.repeat(x),
        x,
        [{"input": x, "labels": x}],
    ):
        assert graphopt.optimize(model, samples)(x).shape == (50, 20)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        (["a sentence"], "tokenise"),
        (None, "iterable"),
        ([{"input_ids": [[1, 2]]}], "return_tensors"),
        ([{"input_ids": torch.tensor([[1, 200]])}], "fails on its first sample"),
        ([tokens([3, 4]), {"input_ids": torch.ones(2, 3).long()}], "attention_mask"),
    ],
)
def test_bad_samples_are_refused_by_name(samples, message):
    with pytest.raises(graphopt.InputError, match=message):
        graphopt.optimize(make("distilbert")[0], samples)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_is_left_as_it_was_found_and_is_not_needed_afterwards(dtype, batch):
    model = make("distilbert")[0].to(dtype).train()
    model.classifier.eval()
    before = copy.deepcopy(model)
    fast = graphopt.optimize(model, [batch], passes=[])
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    for now, then in zip(model.parameters(), before.parameters()):
        assert torch.equal(now, then) and now.dtype == dtype and now.requires_grad and now.grad is None
        now.data.zero_()
    assert_matches(fast, before.float().eval(), batch)


def test_optimize_works_under_inference_mode(batch):
    model = make("distilbert")[0]
    with torch.inference_mode():
        assert graphopt.optimize(model, [batch] * 3, max_drop=1e-9).report.quality.drop < 1e-6
