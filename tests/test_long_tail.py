"""Single ops against torch, at sizes that they were not traced at."""

import itertools
import tempfile

import onnx
import pytest
import torch
from helpers import Function, from_file, tensors_of
from torch import nn
from torch.nn import functional as F

import graphopt


def written(x):
    y = x.clone()
    y[:, 1::2, :3] = 7.0
    y[:, 0] = x[:, -1]
    y[y < -1] = 0.25
    return y


def whole(x):
    return (x * 9).long()


CASES = {
    "unary": lambda x: [
        f(x)
        for f in (
            torch.exp,
            torch.erf,
            torch.tanh,
            torch.sigmoid,
            torch.sin,
            torch.cos,
            torch.expm1,
            torch.sign,
            torch.floor,
            torch.ceil,
            torch.round,
            torch.trunc,
            torch.neg,
        )
    ],
    "positive": lambda x: [
        f(x.abs() + 0.1)
        for f in (torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal)
    ],
    "activations": lambda x: [
        f(3 * x) for f in (F.gelu, F.silu, F.relu6, F.elu, F.leaky_relu, F.softplus, F.mish, F.hardswish, F.logsigmoid)
    ],
    "arithmetic": lambda x: [
        1 - x,
        2 / (x + 9),
        x**2,
        x.abs() ** 1.7,
        2**x,
        torch.add(x, x[:1], alpha=3),
        x % 0.7,
        x // 0.7,
        x.fmod(0.7),
        x / x.shape[1],
        x.clamp(-0.5, x.shape[0]),
        torch.max(x, x[:, :1]),
    ],
    "integers": lambda x: [
        whole(x) // 4,
        whole(x) % -3,
        whole(x).div(4, rounding_mode="trunc"),
        whole(x) / 4,
        whole(x) ** 2,
        whole(x).abs(),
        whole(x) & 5,
        ~whole(x),
        whole(x).int() * 3 + 1,
        whole(x).to(torch.int8) - 2,
        whole(x) * 0.5,
    ],
    "logic": lambda x: [
        (x > 0) & (x < 1),
        (x > 0) | (x < -1),
        (x > 0) ^ (x > 1),
        ~(x > 0),
        (x > 0) == (x < 1),
        x.where(x > 0, -2.0),
        x.masked_fill(x[:, :1] > 0, 3),
        x.log().isnan(),
        (1 / whole(x)).isinf(),
        x.log().nan_to_num(),
        whole(x) > 0.5,
    ],
    "reductions": lambda x: [
        x.sum(),
        x.sum((0, 2)),
        x.mean(1),
        x.amax(-1),
        x.amin(1, keepdim=True),
        x.var(-1),
        x.std(1, correction=0),
        x[..., :3].prod(-1),
        (x > 1).any(1),
        (x > -2).all(-1),
        (x > 0).sum(1),
        x.norm(dim=-1),
        x.norm(p=1, dim=1),
        x.logsumexp(-1),
    ],
    "positions": lambda x: [
        x.argmax(-1),
        x.argmin(1),
        x.argmax(),
        *x.max(1),
        *x.min(-1),
        x.cumsum(1),
        (x > 0).cumsum(-1),
    ],
    "softmax": lambda x: [
        x.softmax(-1),
        x.softmax(1),
        x.log_softmax(0),
        F.normalize(x, dim=-1),
        F.layer_norm(x, (70,)),
        F.rms_norm(x, (70,)),
    ],
    "views": lambda x: [
        x.transpose(0, 2),
        x.permute(1, 0, 2).reshape(-1, 35),
        x[:, -1],
        x[:, 1:, ::3],
        *x.split([30, 40], -1),
        *x.unflatten(-1, (2, 35)).unbind(2),
        x.flip(1, 2),
        x.repeat(2, 1, 3),
        x.roll(2, -1),
        x.flatten(1),
        x[..., None].expand(-1, -1, -1, 2),
        x,
        x,
    ],
    "joins": lambda x: [
        torch.cat([x, x[:, :1] * 2], 1),
        torch.cat([-x, x[..., :3]], -1),
        torch.stack([x, x + 1], -1),
        F.pad(x, (2, -3, 1, 0), value=4.0),
        x.tril(),
        x.diff(dim=1),
        written(x),
    ],
    "lookups": lambda x: [
        x.gather(2, x.argmax(-1, keepdim=True)),
        x[:, :, [3, -1, 3]],
        x[torch.arange(x.shape[0]), x[..., 0].argmax(1)],
        x.index_select(2, whole(x[0, 0, :5]).abs()),
        F.one_hot(whole(x[..., 0]).abs(), 60),
        torch.tensor([2.5])[-(x > 0).long()],
        F.embedding((x > 99).long(), torch.tensor([[1.5]])),
    ],
    "sources": lambda x: [
        torch.arange(2, x.shape[1] + 9, 3),
        torch.ones_like(x),
        x.new_full((x.shape[0], 3), 1.5),
        x + torch.linspace(0, 1, 70),
        torch.tensor([1.0, 2.0]),
    ],
    "pooling and sets": lambda x: [
        F.adaptive_avg_pool2d(x[:, None], (3, 8)),
        F.adaptive_avg_pool1d(x.mT, 1),
        F.group_norm(x.mT, 7),
        torch.isin(whole(x), torch.tensor([0, 3])),
        F.scaled_dot_product_attention(*[x.unflatten(-1, (2, 5, 7)).permute(0, 2, 3, 1, 4)] * 3),
    ],
    "products": lambda x: [
        x @ x.mT,
        x.mT @ x,
        x @ x[0, 0],
        torch.einsum("bld,bmd->blm", x, x.sin()),
        torch.baddbmm(x[..., :1], x, x.mT, alpha=0.3),
        F.linear(x, x[0]),
    ],
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def check(model, sample, *others):
    """On graphopt's kernels, and as ONNX."""
    fast = graphopt.optimize(model.eval(), [sample], passes=[], backend="tvm")
    with tempfile.TemporaryDirectory() as folder:
        file = from_file(path := fast.export_onnx(f"{folder}/model.onnx").path)
        operators = [node.op_type for node in onnx.load(path).graph.node]
    for x, compiled in itertools.product(others, (fast, file)):
        for number, (new, old) in enumerate(zip(tensors_of(compiled(x)), tensors_of(model(x)), strict=True)):
            torch.testing.assert_close(
                new, old, atol=1e-4, rtol=1e-4, equal_nan=True, msg=lambda m, n=number: f"{n}: {m}"
            )
    return operators


@pytest.mark.parametrize("name", CASES)
def test_op(name):
    check(Function(CASES[name]), noise(3, 6, 70), noise(5, 77, 70, seed=1), noise(2, 4, 70, seed=2))


def test_convolutions_pools_and_norms():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(4, 18, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
        nn.BatchNorm2d(18),
        nn.Conv2d(18, 18, 3, padding=1, groups=18),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(18, 12, 2, padding=1, groups=3, bias=False),
        nn.GroupNorm(4, 12),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        nn.Flatten(2),
        nn.Conv1d(12, 7, 5, padding=2),
        nn.AdaptiveAvgPool1d(1),
    ]
    layers[1].running_mean.normal_(), layers[1].running_var.uniform_(0.5, 2)
    operators = check(nn.Sequential(*layers), noise(2, 4, 13, 11), noise(5, 4, 13, 11), noise(1, 4, 13, 11))
    assert operators.count("Conv") == 4 and {"MaxPool", "AveragePool"} <= set(operators)


def test_wide_groups_of_a_convolution_become_linears():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(6, 14, 3, 2), nn.GroupNorm(14, 14), nn.GELU(), nn.Conv1d(14, 34, 4, 1, 2, groups=2))
    nn.init.normal_(model[1].weight), nn.init.normal_(model[1].bias)
    check(model, noise(2, 6, 41), noise(3, 6, 41), noise(1, 6, 41))
    assert [x.shape[-1] for x in graphopt.trace(model, [noise(2, 6, 41)]).find("linear")] == [14, 17, 17]


@pytest.mark.parametrize(("order", "permutes"), [((0, 3, 1, 2), 0), ((0, 3, 2, 1), 2)])
def test_pixels_become_tokens_without_moving_if_they_keep_their_order(order, permutes):
    model = Function(lambda x: x.permute(order).flatten(2).mT + 1)
    check(model, noise(2, 5, 6, 7), noise(3, 5, 6, 7), noise(1, 5, 6, 7))
    assert len(graphopt.trace(model, [noise(2, 5, 6, 7)]).find("permute")) == permutes


def test_joined_channels_stay_last():
    torch.manual_seed(0)
    layers = {"left": nn.Conv2d(4, 5, 1), "right": nn.Conv2d(4, 6, 3, padding=1), "last": nn.Conv2d(11, 7, 3)}
    model = Function(lambda x, left, right, last: last(torch.cat([left(x), right(x)], 1)), **layers)
    check(model, noise(2, 4, 9, 8), noise(3, 4, 9, 8))
    assert [x.attrs["dim"] for x in graphopt.trace(model, [noise(2, 4, 9, 8)]).find("cat")] == [3]


def test_a_branch_on_data_points_at_the_users_line():
    with pytest.raises(graphopt.CaptureError, match=r"test_long_tail\.py:\d+"):
        graphopt.optimize(Function(lambda x: x if x.sum() > 0 else -x), [noise(3, 5)])
