"""Block-sparse attention: its kernels, the pass, its presets, and Hugging Face's checkpoints."""

import copy
import dataclasses
import functools
import itertools

import onnx_ir
import onnxruntime
import pytest
import torch
import transformers as hf
from helpers import answer, assert_matches, from_file, real_part, tensors_of
from models import SPECIAL, WIDE, make, tokens
from patterns import CASES, sparse_graph, sparse_inputs
from test_kernels import isa, native  # noqa: F401

import graphopt
from graphopt import BigBird, OptionError
from graphopt.backends.lowering import lower
from graphopt.backends.onnx.form import Form
from graphopt.backends.onnx.translate import translate
from graphopt.ir import evaluate, run
from graphopt.ir.blocks import EVERY
from graphopt.ir.interpreter import bind
from graphopt.ir.sizes import compute, product, symbol
from graphopt.passes import Context, Fuse, Int8, parse


def long_rows(count=4):
    return [tokens([150, 30, 131], seed=seed) for seed in range(count)]


@functools.cache
def traced(name):
    model, _ = make(name)
    graph, samples = graphopt.trace(model, long_rows(1)), long_rows(7)
    return model, graph, Context(samples[0], samples[1:], judging=samples[:1])


def sparse(name, **options):
    _, graph, context = traced(name)
    return BigBird(block=4, **options).apply(graph, context)


def test_the_definition_is_the_published_pattern():
    graph = sparse_graph("bigbird")
    inputs = sparse_inputs(graph)
    (node,) = graph.find("attention")
    (found,), (liked,) = run(graph, inputs), evaluate(node.args[6:], *bind(graph, inputs))
    for row, (head, extras) in itertools.product((0, 1, 3, 4), enumerate((2, 0, EVERY, 1))):
        real = inputs["real"][row]
        own = torch.arange(int(real.sum())) // 20
        last = int(own[-1])
        seen = torch.ones(last + 1, last + 1, dtype=torch.bool)
        for block in range(2, last) if len(own) > 130 else ():
            others = [other for other in range(2, last) if abs(other - block) > 1]
            seen[block, sorted(others, key=(-liked[0, head, block]).tolist().__getitem__)[extras:]] = False
        parts = (
            inputs[name][row, real].unflatten(1, (-1, size))[None, :, number]
            for name, size, number in (("q", 24, head), ("k", 24, head // 2), ("v", 40, head // 2))
        )
        wanted = torch.nn.functional.scaled_dot_product_attention(*parts, seen[own][:, own])[0]
        torch.testing.assert_close(found[row, real].unflatten(1, (4, 40))[:, head], wanted)


@pytest.mark.parametrize("integer", [False, True])
def test_cpu_kernels(isa, integer):  # noqa: F811
    """The newest instruction set gets every case."""
    names = [name for name in CASES if integer or name not in ("band", "wide")]
    for name in names if isa.has_bfloat16 else [["checkpoint", "bigbird"][integer]]:
        graph = sparse_graph(name, integer=integer)
        inputs = sparse_inputs(graph)
        found, (wanted,) = native(graph, isa, inputs), run(graph, inputs)
        torch.testing.assert_close(found, wanted, atol=0.1 if integer else 2e-5, rtol=0)
        assert (found - wanted).abs().mean() < 7e-3
        alone = native(graph, isa, {key: x[3:4] for key, x in inputs.items()}, threads=1)
        assert torch.equal(alone[0], found[3])


@pytest.mark.parametrize("form", [Form(), Form("cpu", standard_ops=True), Form("cuda"), Form("tensorrt")])
@pytest.mark.parametrize("name", ["bigbird", "causal", "checkpoint"])
def test_onnx_forms(name, form):
    graph = sparse_graph(name)
    session = onnxruntime.InferenceSession(onnx_ir.to_proto(translate(graph, ["y"], form)[0]).SerializeToString())
    for length in (333, 31):
        inputs = sparse_inputs(graph, length)
        (found,) = session.run(None, {key: x.numpy() for key, x in inputs.items()})
        rows = inputs["real"].any(1) | (length > 130)  # a GPU's dense operator takes no row without keys
        torch.testing.assert_close(torch.from_numpy(found)[rows], run(graph, inputs)[0][rows], atol=2e-5, rtol=0)


@pytest.fixture(scope="module")
def within_budget():
    model = traced("modernbert")[0]
    loose = graphopt.optimize(model, long_rows(), ["bigbird:block=4"], max_drop=None)
    budget = loose.report.quality.drop / 3
    return loose, graphopt.optimize(model, long_rows(), ["bigbird:block=4"], budget, backend="onnxruntime")


def test_heads_get_more_blocks_until_the_budget_holds(within_budget):
    loose, tight = (fast.report for fast in within_budget)
    assert 0 < tight.quality.drop < loose.quality.drop / 3
    (before,), (after,) = (report.views["bigbird"]["layers"] for report in (loose, tight))  # the other has a window
    assert before["work"] < after["work"] < 1 and before["mass"] < after["mass"] < 1
    assert None not in before["extras"]
    assert "rows of up to 64 tokens stay dense; 6 of the 9" in str(loose) and "|################|" in str(loose)
    _, graph, context = traced("modernbert")
    rebuilt = parse(tight.recipe[0]).apply(graph, context)
    assert rebuilt.find("attention")[0].attrs == within_budget[1].graph.find("attention")[0].attrs


def test_a_row_follows_its_own_length_natively_and_as_onnx(within_budget, tmp_path):
    fast, model, lengths = within_budget[0], traced("modernbert")[0], [301, 64, 65, 2]
    fast.export_onnx(tmp_path / "model.onnx")
    batch = tokens(lengths, width=310)
    (together,), (exported,) = tensors_of(fast(**batch)), from_file(tmp_path / "model.onnx")(**batch)
    torch.testing.assert_close(exported, together, atol=1e-4, rtol=0)
    for row, length in enumerate(lengths):
        inputs = {name: x[row : row + 1, :length] for name, x in batch.items()}
        assert torch.equal(tensors_of(fast(**inputs))[0][0], together[row, :length])
        assert torch.allclose(answer(model, **inputs)[0], together[row, :length], atol=1e-4) == (length <= 64)


@pytest.mark.parametrize("choice", ["random", "content"])
def test_no_buffer_grows_with_the_square_of_the_length(choice):
    _, graph, context = traced("modernbert")
    graph = BigBird(extra=3, choice=choice, dense_up_to=1024).apply(graph, context)
    sizes = {symbol(name): size for name, size in {"batch": 1, "length": 32768, "tokens": 32768}.items()}
    written = [node for step in lower(graph).steps for node in step.writes]
    assert max(compute(product(node.shape), sizes) for node in written) <= 32768 * 3 * 48


@pytest.mark.parametrize("choice", ["random", "content"])
def test_a_causal_token_never_depends_on_a_later_one(choice):
    graph, whole = sparse("llama", choice=choice, extra=2), tokens([150])
    (start,), (longer,) = run(graph, {name: x[:, :101] for name, x in whole.items()}), run(graph, whole)
    torch.testing.assert_close(start, longer[:, :101])
    (dense,) = run(traced("llama")[1], whole)
    assert torch.allclose(longer[:, :56], dense[:, :56], atol=1e-5) and not torch.allclose(longer, dense, atol=1e-2)


def test_presets():
    itc, other, longformer = (
        sparse("llama", **options).find("attention")[0]
        for options in ({"preset": "itc"}, {"preset": "itc", "seed": 1}, {"preset": "longformer"})
    )
    assert (itc.attrs["pattern"][1], longformer.attrs["pattern"][1], longformer.args[6:]) == ((3,) * 4, (0,) * 4, ())
    first, second = (evaluate(x.args[6:], {}, {symbol("length"): 1024})[0].topk(3).indices for x in (itc, other))
    assert (first != second).float().mean() > 0.9 and first.flatten().bincount().max() < 40  # 12 on average


def test_added_global_tokens_are_trained_and_leave_short_rows_alone():
    model, graph, _ = traced("distilbert")
    short, long = tokens([40, 3, 17], side="left"), tokens([150, 30, 131], seed=9)
    fresh, trained = (sparse("distilbert", preset="etc", **limit) for limit in ({"seconds": 1e-9}, {"steps": 6}))
    torch.testing.assert_close(run(trained, short), answer(model, **short))
    before, after = ((run(x, long)[0] - run(graph, long)[0]).abs().sum() for x in (fresh, trained))
    assert 0 < after < before
    padded = tokens([150, 30, 131], seed=9)
    padded = {name: torch.nn.functional.pad(x, (0, 7)) for name, x in padded.items()}
    torch.testing.assert_close(run(trained, padded), run(trained, long))


def test_an_encoder_is_extended_past_its_positions():
    model, _ = make("roberta")  # it keeps two positions for itself
    samples = [tokens([400], seed=seed) for seed in range(14)]
    fast = graphopt.optimize(model, samples, ["bigbird:positions=500:block=16:steps=2"], None, backend="onnxruntime")
    assert_matches(fast, model, tokens([160, 7]))
    assert tensors_of(fast(**tokens([500])))[0].isfinite().all()
    assert "extended to 500 positions" in str(fast.report) and 0 < fast.report.quality.drop < 0.5
    with pytest.raises(graphopt.InputError, match="500"):
        fast(**tokens([501]))


def checkpoint(kind, config):
    torch.manual_seed(0)
    model = kind(config(**WIDE, **SPECIAL, block_size=6, num_random_blocks=2, max_position_embeddings=300)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def test_hugging_faces_checkpoints_match_at_any_length(tmp_path):
    model = checkpoint(hf.BigBirdModel, functools.partial(hf.BigBirdConfig, sep_token_id=2))
    modules = list(model.modules())
    fast = graphopt.optimize(model, [tokens([9, 20]), tokens([100, 31])], passes=[])
    assert model.attention_type == "block_sparse" and list(model.modules()) == modules
    assert fast.report.layers["block-sparse attention"] == [2, 2] and fast.graph.find("token_layout")
    fast.export_onnx(tmp_path / "model.onnx")
    exported = from_file(tmp_path / "model.onnx")
    for lengths, side in ([54, 3], "right"), ([55, 54], "left"), ([300], "right"), ([203, 20, 199], "right"):
        inputs = tokens(lengths, side)
        assert_matches(fast, copy.deepcopy(model), inputs)
        for found, wanted in zip(exported(**inputs), tensors_of(fast(**inputs))):
            torch.testing.assert_close(real_part(found, inputs), real_part(wanted, inputs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {}, "only rows of more than 1024 tokens, and the longest that would judge it has 150"),
        ("llama", {"block": 4, "extra": 40, "dense_up_to": 0}, "only rows of more than 180 tokens"),
        ("llama", {"block": 4, "preset": "etc"}, "need an encoder"),
        ("llama", {"block": 4, "keep_dense": "nothing"}, "no layer 'nothing'"),
        ("llama", {"block": 4, "layers": {"model.layers.0.self_attn": [1]}}, "has 4 heads"),
        ("llama", {"window": 2}, "odd"),
        ("llama", {"extra": 1.5}, "whole numbers from 0"),
        ("llama", {"preset": "reformer"}, "itc, etc, longformer"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(OptionError, match=message):
        BigBird(**options).apply(*traced(name)[1:])


def test_every_pattern_is_calibrated_once_and_alike():
    _, graph, context = traced("llama")
    context, counts = dataclasses.replace(context, original=graph), (0, 2)
    graphs = [Fuse().apply(BigBird(block=4, extra=x, choice="content").apply(graph, context), context) for x in counts]
    first, second = ([x.args[1] for x in Int8(smoothing=0.5).apply(x, context).find("linear")] for x in graphs)
    rounded = [x for x in first if x.op == "dequantize_weight"]
    assert len(rounded) > 8 and set(rounded) <= set(second)
