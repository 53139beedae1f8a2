"""What the exact passes make of a graph, and what they must leave alone."""

from dataclasses import dataclass

import pytest
import torch
import transformers as hf
from helpers import Function, assert_matches
from models import SPECIAL, VOCABULARY, WIDE, make, tokens
from torch import nn
from torch.nn import functional as F

import graphopt
from graphopt.ir import Graph, build, run, verify
from graphopt.ir.sizes import symbol
from graphopt.passes import Pass


def traced(name):
    model, inputs = make(name)
    return graphopt.trace(model, [inputs([7, 3, 11])])


class OneLayer(nn.Module):
    """Attention with any mask, and then any head."""

    def __init__(self, mask=None, head=None):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.qkv, self.conv = (
            nn.Embedding(VOCABULARY, 20),
            nn.Linear(20, 60),
            nn.Conv1d(20, 6, 3, padding=1),
        )
        self.mask, self.head = mask or (lambda q, k, real: real), head or (lambda self, x, real: x)

    def forward(self, input_ids, attention_mask):
        q, k, v = self.qkv(self.words(input_ids)).unflatten(-1, (3, 2, 10)).permute(2, 0, 3, 1, 4)
        positions, real = torch.arange(input_ids.shape[1]), attention_mask.bool()
        mask = self.mask(positions[:, None], positions[None], real[:, None, None])
        return self.head(
            self, F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), real[..., None]
        )


def compile_and_check(model, *lengths):
    fast = graphopt.optimize(model, [tokens([7, 3, 11])], passes=[])
    for side in ("left", "right"):
        assert_matches(fast, model, tokens(lengths or [50, 2, 19], side))
    return fast


def test_text_form():
    model = Function(lambda x, up: F.silu(up(x * 1)) + 2, up=nn.Linear(5, 3))
    assert str(graphopt.trace(model, [torch.ones(4, 5)])) == (
        "graph(%arg0: float32[batch, 5]):\n"
        "  %0: float32[batch, 3] = linear(%arg0, const float32[3, 5], const float32[3], None)  # parts.up\n"
        "  %1: float32[batch, 3] = silu(%0)  # (top)\n"
        "  %2: float32[batch, 3] = add(%1, 2)  # (top)\n"
        "  return %2"
    )


def test_the_verifier_refuses_wrong_shapes_types_and_strangers():
    x, stranger = (build.placeholder(name, (symbol("batch"), 5), torch.float32) for name in ("x", "y"))
    good = build.elementwise("exp", x)
    verify(Graph((x,), (good,)))
    for bad in (good.but(shape=(5, symbol("batch"))), good.but(dtype=torch.int64), good.but(op="nothing"), stranger):
        with pytest.raises(graphopt.GraphError):
            verify(Graph((x,), (bad,)))


def test_the_interpreter_has_the_models_gradients():
    model, _ = make("llama")
    batch, graph = tokens([9, 9]), traced("llama")
    table = graph.find("embedding")[0].args[0].tensor.requires_grad_()
    (found,) = torch.autograd.grad(run(graph, batch)[0].square().sum(), table)
    (wanted,) = torch.autograd.grad(model(**batch).logits.square().sum(), model.model.embed_tokens.weight)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-4)


def test_llama_becomes_few_high_level_ops():
    graph = traced("llama")
    assert [len(graph.find(op)) for op in ("norm", "rotary", "attention", "ffn", "linear")] == [5, 4, 2, 2, 5]
    assert all(node.attrs["gated"] for node in graph.find("ffn"))
    assert all(
        (node.attrs["key_heads"], node.attrs["right"], node.args[3]) == (2, 0, None) for node in graph.find("attention")
    )


@pytest.mark.parametrize("name", ["distilbert", "bert-eager", "gpt2-classifier", "vit"])
def test_a_classifier_computes_one_token_of_its_last_layer(name):
    graph = traced(name)
    for op in ("attention", "ffn"):
        assert [node.shape[0] == symbol("batch") for node in graph.find(op)] == [False, True]


def test_a_window_far_longer_than_the_samples_is_found():
    config = hf.ModernBertConfig(**WIDE, **SPECIAL, local_attention=3000, cls_token_id=1, sep_token_id=2)
    graph = graphopt.trace(hf.ModernBertModel(config), [tokens([7, 3])])
    assert [node.attrs.get("left") for node in graph.find("attention")] == [None, 1500]


@pytest.mark.parametrize(
    "pattern",
    [
        lambda q, k: q // 16 == k // 16,
        lambda q, k: ((q - k).abs() < 4) | (k == 0),
        lambda q, k: (q - k) % 2 == 0,
        lambda q, k: (q - k).abs() <= q.shape[0] // 2,
    ],
    ids=["blocks", "global", "dilated", "grows with length"],
)
def test_a_mask_that_is_no_band_stays_a_bias(pattern):
    fast = compile_and_check(OneLayer(lambda q, k, real: real & pattern(q, k)))
    (attention,) = fast.graph.find("attention")
    assert attention.args[3] is not None and "left" not in attention.attrs


@pytest.mark.parametrize(
    "head",
    [
        lambda self, x, real: x.mean(1),
        lambda self, x, real: self.conv(x.mT).mT,
        lambda self, x, real: (x * real + x).sum(1),
        lambda self, x, real: (x * ~real).sum(1),
        lambda self, x, real: x[..., 0].softmax(1),
        lambda self, x, real: x[:, :2].flatten(1),
    ],
    ids=["mean", "convolution", "half masked", "inverse mask", "softmax", "two tokens"],
)
def test_packing_is_refused_where_padding_reaches_an_output(head):
    fast = compile_and_check(OneLayer(head=head))
    assert fast.report.layers["packed attention"] == [0, 1]
    assert "reads padded positions" in fast.report.notes[0]


@pytest.mark.parametrize(
    "head",
    [
        lambda self, x, real: (x * real).sum(1) / real.sum(1),
        lambda self, x, real: x.masked_fill(~real, -1e9).amax(1),
        lambda self, x, real: self.conv((x * real).mT).mT,
        lambda self, x, real: (x[..., :1] + (~real) * -1e9).where(real, -torch.inf).softmax(1),
        lambda self, x, real: torch.cat([x[:, 0], x[:, -1], (x * real).sum(1)], -1),
        lambda self, x, real: x[torch.arange(x.shape[0]), real.sum((1, 2)) - 1],
    ],
    ids=["mean", "max", "convolution", "softmax", "first, last and sum", "by length"],
)
def test_packing_holds_where_padding_is_masked_or_selected(head):
    assert compile_and_check(OneLayer(head=head)).report.layers["packed attention"] == [1, 1]


def test_a_selected_position_past_the_end_is_refused():
    fast = compile_and_check(OneLayer(head=lambda self, x, real: x[torch.arange(x.shape[0]), (~real).sum((1, 2))]))
    with pytest.raises(graphopt.InputError, match="past the end"):
        fast(**tokens([0, 4]))


def test_what_only_resembles_an_idiom_is_left_alone():
    def near_misses(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (x.std(-1, keepdim=True) + 1e-6), F.gelu(x).clamp(max=50) * 1.0001, x.clamp(min=1e-9) / 1

    assert not graphopt.trace(Function(near_misses), [torch.randn(3, 4, 24)]).find("norm", "relu")


@dataclass(frozen=True)
class SwapActivation(Pass):
    activation: str = "gelu_tanh"

    def apply(self, graph, context):
        return graph.rewrite(
            lambda node: node.but(attrs={**node.attrs, "activation": self.activation}) if node.op == "ffn" else None
        )


def test_a_users_pass_runs_and_is_held_to_the_budget():
    model, inputs = make("bert")
    fast = graphopt.optimize(model, [inputs([7, 3, 11])], passes=[SwapActivation(), "int8"])
    assert {node.attrs.get("activation") for node in fast.graph.find("linear")} >= {"gelu_tanh"}
    with pytest.raises(graphopt.QualityError, match="cannot step back"):
        graphopt.optimize(model, [inputs([7, 3, 11])], passes=[SwapActivation("sigmoid")])


def test_a_pass_that_breaks_the_graph_is_named():
    @dataclass(frozen=True)
    class Careless(Pass):
        def apply(self, graph, context):
            return graph.with_outputs(node.but(shape=(1,)) for node in graph.outputs)

    with pytest.raises(graphopt.GraphError, match="after the careless pass"):
        graphopt.optimize(nn.Linear(4, 3), [torch.ones(2, 4)], passes=[Careless()])
