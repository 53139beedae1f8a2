"""ONNX Runtime as a back end, and the ops that send a model to it or to PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Function, answer, assert_matches, from_file, python, tensors_of
from models import make, tokens
from torch import nn
from torch.nn import functional as F

import graphopt
from graphopt.quality import Judge
from graphopt.runtime.onnx import is_available

SAMPLES = [torch.randn(3, 6, 12, generator=torch.Generator().manual_seed(seed)) for seed in range(2)]


@torch.library.custom_op("tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


triple.register_fake(torch.empty_like)


class ComplexRotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(40, 6), torch.randn(40, 6)))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (6, 2))) * self.turns[: x.shape[1]])


FOR_ONNX_RUNTIME = {
    "topk": Function(lambda x: x.topk(3, largest=False)),
    "nonzero": Function(lambda x: ((x > 1).nonzero(), x * (x > 0).sum().item())),
    "cond": Function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
    "upsample": Function(lambda x: F.interpolate(x[:, None], scale_factor=2, mode="bilinear")),
    "view_as_complex|view_as_real": ComplexRotary(),
}


def check(fast, model):
    for shape in (5, 9, 12), (1, 4, 12):
        x = torch.randn(shape)
        torch.testing.assert_close(tensors_of(fast(x)), answer(model, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("op", FOR_ONNX_RUNTIME)
def test_an_op_without_a_kernel_sends_the_model_to_onnx_runtime(op, tmp_path):
    graphopt.optimize(model := FOR_ONNX_RUNTIME[op], SAMPLES, passes=[]).save(tmp_path / "model")
    fast = graphopt.load(tmp_path / "model")
    assert fast.backend == "onnxruntime" and any(name in fast.report.notes[0] for name in op.split("|"))
    check(fast, model)
    fast.export_onnx(tmp_path / "model.onnx")
    check(from_file(tmp_path / "model.onnx"), model)
    assert not any(b"site-packages" in file.read_bytes() for file in tmp_path.rglob("*.*"))


def test_the_highest_few_of_a_short_axis_need_no_other_runtime(tmp_path):
    fast = graphopt.optimize(model := Function(lambda x: x.topk(3)), SAMPLES, passes=[])
    assert fast.backend == "tvm"
    fast.export_onnx(tmp_path / "model.onnx")
    check(fast, model), check(from_file(tmp_path / "model.onnx"), model)


def test_the_rest_of_such_a_model_is_still_optimised():
    encoder, inputs = make("distilbert")
    model = Function(lambda ids, mask, encoder: encoder(ids, mask).logits.sort().values, encoder=encoder)
    fast = graphopt.optimize(model, [tuple(inputs([7, 3, 11], seed=seed).values()) for seed in range(4)])
    assert fast.report.layers["packed attention"] == [2, 2] and fast.report.layers["int8 linear"][0] > 8
    batch = tuple(inputs([30, 4]).values())
    torch.testing.assert_close(fast(*batch), answer(model, *batch)[0], atol=0.03, rtol=0)


def test_an_op_that_only_pytorch_has_runs_there(tmp_path):
    model = Function(lambda x, layer: triple(layer(x)).cummax(1).values, layer=nn.Linear(12, 20))
    graphopt.optimize(model, SAMPLES).save(tmp_path / "model")
    fast = graphopt.load(tmp_path / "model")
    assert fast.backend == "pytorch" and "tests::triple" in fast.report.notes[0]
    check(fast, model)
    with pytest.raises(graphopt.UnsupportedError, match="triple"):
        fast.export_onnx(tmp_path / "model.onnx")
    with pytest.raises(graphopt.UnsupportedError, match="PyTorch"):
        graphopt.package(tmp_path / "model", "wheel", tmp_path)


def test_a_wrong_onnx_form_of_an_op_is_found_out(monkeypatch):
    from graphopt.tracing import foreign

    right = foreign._to_onnx
    monkeypatch.setattr(foreign, "_to_onnx", lambda _, examples: right(torch.fx.symbolic_trace(nn.Tanh()), examples))
    fast = graphopt.optimize(model := Function(torch.atan), SAMPLES)
    assert fast.backend == "pytorch"
    check(fast, model)


def test_a_back_end_that_was_asked_for_is_never_swapped():
    for backend, function in ("tvm", lambda x: x.sort()[0]), ("onnxruntime", torch.lgamma):
        with pytest.raises(graphopt.UnsupportedError, match=r"sort|lgamma"):
            graphopt.optimize(Function(function), SAMPLES, backend=backend)


@pytest.mark.parametrize("faster", ["tvm", "onnxruntime"])
def test_auto_times_both_where_no_tuned_kernel_does_the_work(faster, monkeypatch):
    monkeypatch.setattr(Judge, "times", lambda _, *models: [1.0 if x.backend == faster else 2.0 for x in models])
    fast = graphopt.optimize(model := Function(lambda x: x @ x.mT), SAMPLES)
    assert fast.backend == faster and "both back ends were timed" in fast.report.notes[0]
    check(fast, model)


def test_auto_builds_only_tvm_for_a_transformer(compiled):
    assert compiled("bert")[2].backend == "tvm" and not compiled("bert")[2].report.notes


@pytest.fixture(scope="module")
def on_onnxruntime(tmp_path_factory):
    model, inputs = make("gpt2")
    samples, folder = [inputs([7, 3, 11, 19], seed=seed) for seed in range(4)], tmp_path_factory.mktemp("onnxruntime")
    (fast := graphopt.optimize(model, samples, backend="onnxruntime")).save(folder)
    return model, fast, folder


def test_a_folder_round_trips_and_serves_threads(on_onnxruntime, tmp_path):
    model, fast, folder = on_onnxruntime
    graphopt.load(folder).save(tmp_path)
    loaded, batches = graphopt.load(tmp_path, threads=2), [tokens([3 + 7 * n, 50], seed=n) for n in range(8)]
    assert loaded.report == fast.report and str(loaded.graph) == str(fast.graph) and loaded.backend == "onnxruntime"
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: loaded(**batch).logits, batches))
    assert all(torch.equal(x, fast(**batch).logits) for x, batch in zip(found, batches))
    assert_matches(loaded, model, batches[1], tolerance=0.2)
    with pytest.raises(graphopt.InputError, match="97"):
        loaded(torch.tensor([[97]]))


def test_it_serves_without_torch_and_in_a_forked_child(on_onnxruntime):
    code = """
        import os, sys, numpy, graphopt
        model, ids = graphopt.load(sys.argv[1], threads=2), numpy.full((8, 100), 7)
        wanted = model(ids).logits
        if (child := os.fork()) == 0:
            os._exit(int(not (model(ids).logits == wanted).all()))
        print(os.waitpid(child, 0)[1], sys.modules.keys() & {"torch", "tvm", "onnx"})
    """
    assert python(code, on_onnxruntime[2]) == "0 set()"


@pytest.mark.skipif(is_available("CUDAExecutionProvider"), reason="there is a CUDA provider")
def test_the_cuda_provider_is_never_swapped_for_the_cpu(tmp_path):
    model, samples = nn.Linear(12, 20), SAMPLES
    with pytest.raises(graphopt.UnsupportedError, match="onnxruntime-gpu"):
        graphopt.optimize(model, samples, target="cuda", backend="onnxruntime")
    fast = graphopt.optimize(model, samples, target="cuda:sm_90", backend="onnxruntime")
    assert fast.report.speed is None and any("CPU provider" in note for note in fast.report.notes)
    fast.save(tmp_path)
    with pytest.raises(graphopt.UnsupportedError, match="onnxruntime-gpu"):
        graphopt.load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_checkpoints(dtype):
    model = nn.Sequential(nn.Linear(12, 20), nn.LayerNorm(20)).to(dtype)
    fast = graphopt.optimize(model, [x.to(dtype) for x in SAMPLES], passes=[])
    assert model[0].weight.dtype == dtype
    check(fast, model.float())


def test_a_model_that_holds_at_one_size_only_is_captured_at_it():
    table = {6: torch.arange(6.0)[:, None]}
    model = Function(lambda x: torch.stack([row * n for n, row in enumerate(x)]) + table[x.shape[1]])
    fast = graphopt.optimize(model, SAMPLES)
    torch.testing.assert_close(fast(SAMPLES[0]), model(SAMPLES[0]))
    with pytest.raises(graphopt.InputError, match="must be"):
        fast(torch.randn(4, 6, 12))
