"""Exported files, run in stock ONNX Runtime and OpenVINO."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers as hf
from helpers import Function, answer, assert_matches, from_file, real_part, tensors_of
from models import MODELS, TINY, VOCABULARY, make, tokens, with_targets
from torch import nn

import graphopt
from graphopt import exporting
from graphopt.backends.onnx import int8

FORMS = [("cpu", False), ("cpu", True), ("cuda", False), ("cuda", True), ("tensorrt", False)]
UNSEEN = [([1], "right"), ([23, 23], "right"), ([70, 9, 1, 33, 86], "right"), ([5, 29, 2], "left")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def nodes_of(graph):
    inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return [*graph.node, *(node for part in inner for node in nodes_of(part))]


def operators(path):
    return [node.op_type for node in nodes_of(onnx.load(path).graph)]


def relative_errors(file, model, batch):
    pairs = ([real_part(x, batch) for x in pair] for pair in zip(file(**batch), answer(model, **batch), strict=True))
    return [(new - old).norm() / old.norm() for new, old in pairs]


@pytest.mark.parametrize("name", MODELS)
def test_every_form_of_an_exact_model_matches_at_other_sizes(compiled, name, path, capfd):
    model, inputs, fast = compiled(name)
    for provider, standard_ops in FORMS:
        assert not fast.export_onnx(path, provider, standard_ops=standard_ops).notes[:-1]
        onnx.checker.check_model(path, full_check=True)
        file = from_file(path)
        for lengths, side in UNSEEN:
            assert_matches(file, model, inputs(lengths, side, seed=9), 3e-2 if provider == "cuda" else 1e-4)
        if standard_ops or provider == "tensorrt":
            assert {node.domain for node in nodes_of(onnx.load(path).graph)} == {""}
    assert "onnxruntime" not in capfd.readouterr().err


@pytest.mark.parametrize("name", MODELS)
def test_every_form_of_an_int8_model_stays_close(compiled, name, path):
    model, inputs, fast = compiled(name, exact=False)
    for provider, standard_ops in FORMS:
        written = fast.export_onnx(path, provider, standard_ops=standard_ops)
        assert 0 < written.quality.drop <= 0.01 and written.against == "the original"
        assert max(relative_errors(from_file(path, provider), model, inputs([41, 6, 23], seed=9))) < 0.2


@pytest.mark.parametrize("name", ["modernbert", "llama", "t5", "bert"])
@pytest.mark.parametrize(("provider", "standard_ops"), FORMS[:3])
def test_long_rows_holes_and_empty_rows(compiled, name, provider, standard_ops, path):
    model, inputs, fast = compiled(name)
    fast.export_onnx(path, provider, standard_ops=standard_ops)
    file, tolerance, holes = from_file(path), 3e-2 if provider == "cuda" else 1e-4, inputs([83, 83, 83])
    holes["attention_mask"] = (torch.rand(3, 83, generator=torch.Generator().manual_seed(1)) < 0.6).long()
    for batch in holes, inputs([150, 20] if name == "bert" else [611, 257]):
        assert_matches(file, model, batch, tolerance)
    for batch in tokens([0, 60]), tokens([0, 6]), tokens([0, 0], width=3), tokens([0], width=70):
        batch = inputs([3] * len(batch["input_ids"])) | batch
        rows = batch["attention_mask"].any(1) | (provider == "cpu")  # by lengths, an empty row gives any finite answer
        for new, old in zip(file(**batch), tensors_of(fast(**batch))):
            assert new.isfinite().all()
            torch.testing.assert_close(new[rows], old[rows], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", ["bert", "distilbert", "modernbert", "llama", "mpnet"])
def test_a_row_does_not_depend_on_its_batch_mates_or_padding(compiled, name, path):
    compiled(name, exact=False)[2].export_onnx(path)
    file = from_file(path)
    for lengths in [37, 80, 5, 64], [37, 40, 5]:
        batch = tokens(lengths)
        for together, single in zip(file(**batch), file(**{key: value[:1, :37] for key, value in batch.items()})):
            row = together[:1, :37] if together.shape[1] == max(lengths) else together[:1]
            torch.testing.assert_close(row, single, atol=1e-5, rtol=0)


def test_names_axes_and_what_a_file_never_holds(compiled, path):
    compiled("bert")[2].export_onnx(path)
    graph = onnx.load(path).graph
    shapes = {
        x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim]
        for x in (*graph.input, *graph.output)
    }
    assert shapes == {
        "input_ids": ["batch", "length"],
        "attention_mask": ["batch", "length"],
        "last_hidden_state": ["batch", "length", 48],
        "pooler_output": ["batch", 48],
    }
    assert not any(mark in path.read_bytes() for mark in (b"site-packages", b".py", os.fsencode(path.parent)))


def test_each_provider_gets_operators_that_it_runs_fast(compiled, path):
    fast = compiled("distilbert", exact=False)[2]
    fast.export_onnx(path)
    found = operators(path)
    assert found.count("MatMulIntegerToFloat") == fast.report.layers["int8 linear"][0] and "Attention" in found
    assert not {"DynamicQuantizeLinear", "Softmax"} & set(found)

    fast.export_onnx(path, "cuda")
    graph = onnx.load(path).graph
    kinds = {x.name: x.type.tensor_type.elem_type for x in graph.value_info}
    attention = [node for node in graph.node if node.op_type == "MultiHeadAttention"]
    assert [len(node.input) for node in attention] == [5, 5]  # lengths, and no mask
    assert {kinds[node.output[0]] for node in graph.node if node.op_type == "Gemm"} == {onnx.TensorProto.FLOAT16}
    assert "QuantizeLinear" not in operators(path)

    fast.export_onnx(path, "tensorrt")
    graph = onnx.load(path).graph
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    zeros = [constants[node.input[2]] for node in graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    assert zeros and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    assert operators(path).count("Attention") == 2 and "MatMulInteger" not in operators(path)


def test_what_would_overflow_float16_stays_in_float32(path):
    torch.manual_seed(0)
    model = hf.T5Model(hf.T5Config(**TINY, d_kv=10, d_ff=80, num_decoder_layers=1)).eval()
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    fast = graphopt.optimize(
        model, [with_targets([7, 3, 11], seed=seed) for seed in range(4)], [], backend="onnxruntime"
    )
    assert fast.export_onnx(path, "cuda").notes == ["run on the CPU provider, and not on a GPU"]
    graph = onnx.load(path).graph
    kinds = {x.name: x.type.tensor_type.elem_type for x in graph.value_info}
    wide = [
        node.name for node in graph.node if node.op_type == "Gemm" and kinds[node.output[0]] == onnx.TensorProto.FLOAT
    ]
    assert [name.partition("/")[0] for name in wide] == ["encoder.block.0.layer.1.DenseReluDense.wo"]


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("provider", ["cpu", "cuda", "tensorrt"])
def test_tied_weights_are_stored_once(compiled, exact, provider, path):
    compiled("gpt2", exact)[2].export_onnx(path, provider)
    assert sum(sorted(x.dims) == [48, VOCABULARY] for x in onnx.load(path).graph.initializer) == 1


def test_large_weights_go_to_external_data(compiled, path, monkeypatch):
    model, inputs, fast = compiled("bert")
    monkeypatch.setattr(exporting, "_LARGEST_FILE", 1000)
    for _ in range(2):
        written = fast.export_onnx(path)
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert written.bytes == sum(file.stat().st_size for file in path.parent.iterdir()) > 3 * path.stat().st_size
    assert_matches(from_file(path), model, inputs([9, 4]))


@pytest.fixture(scope="module")
def wide():
    """With a loud channel, and with samples enough to fix its ranges."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 320), nn.GELU(), nn.Linear(320, 64)).eval()
    model[0].weight.data[7] = 12
    return model, graphopt.optimize(model, [torch.randn(300, 256) for _ in range(12)], passes=["int8:bits=8"])


def test_ranges_are_fixed_only_from_real_samples(wide, path, tmp_path):
    (model, fast), x = wide, torch.randn(50, 256)
    assert "fixed ranges" in fast.export_onnx(path).notes[0]
    assert operators(path).count("ReduceMax") < 2 and max(relative_errors(from_file(path), model, {"input": x})) < 0.05
    fast.save(tmp_path / "folder")
    loaded = graphopt.load(tmp_path / "folder")
    written = loaded.export_onnx(path)
    assert written.against == "the saved model" and "random inputs" in written.notes[0]
    assert operators(path).count("ReduceMax") == 2
    with pytest.raises(graphopt.OptionError, match="real inputs"):
        loaded.export_onnx(path, "tensorrt")
    assert loaded.export_onnx(path, "tensorrt", samples=[x, x.flip(0), -x]).quality.drop < 0.01


def test_a_range_that_an_input_can_stretch_is_never_fixed(path):
    model, x = nn.Linear(256, 64), 50 * torch.randn(9, 256)
    graphopt.optimize(model, [torch.randn(300, 256) for _ in range(12)]).export_onnx(path)
    assert max(relative_errors(from_file(path), model, {"input": x})) < 0.05


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_a_file_fails_at_sizes_where_its_graph_would_be_wrong(path, provider):
    model = Function(lambda x: x + 1 if x.shape[1] % 4 == 0 and x.shape[1] <= 20 else x - 1)
    graphopt.optimize(model, [torch.zeros(2, 8)]).export_onnx(path, provider)
    assert from_file(path)(torch.zeros(3, 12))[0].eq(1).all()
    for length in 13, 24:
        with pytest.raises(Exception, match=r"the model needs .*length <= 20"):
            from_file(path)(torch.zeros(3, length))


def test_a_model_with_fixed_ranges_exports_them(path):
    model, inputs = make("bert")
    samples = [inputs([7, 3, 11, 19], seed=seed) for seed in range(4)]
    graphopt.optimize(model, samples, ["int8:ranges=fixed"], backend="onnxruntime").export_onnx(path)
    assert "ReduceMax" not in operators(path) and max(relative_errors(from_file(path), model, inputs([9, 30]))) < 0.1


def test_layers_step_back_until_the_file_holds_the_budget(wide, path):
    samples = [torch.randn(40, 256) for _ in range(6)]
    tight = 1.1 * graphopt.optimize(wide[0], samples, ["int8:bits=8"]).report.quality.drop
    written = graphopt.optimize(wide[0], samples, ["int8:bits=8"], max_drop=tight).export_onnx(path)
    assert written.quality.drop <= tight and "compute in float32" in written.notes[0]


def test_a_form_that_mixes_rows_is_never_written(classifier, path, monkeypatch):
    def for_the_whole_batch(b, x, node):
        return by_row(b, b.Add(x, b.Mul(b.ReduceMax(x), b.number(0.01))), node)

    by_row = int8._from_zero
    monkeypatch.setattr(int8, "_from_zero", for_the_whole_batch)
    classifier.export_onnx(path)
    assert "MatMulIntegerToFloat" not in operators(path)


def test_a_failed_export_leaves_the_old_file(classifier, path, monkeypatch):
    path.write_text("precious")
    with pytest.raises(graphopt.OptionError, match="provider"):
        classifier.export_onnx(path, "tpu")
    for wrong in path.parent, path / "below.onnx":
        with pytest.raises(graphopt.FolderError):
            classifier.export_onnx(wrong)
    monkeypatch.setattr(exporting.probes, "fault_at_other_sizes", lambda *_, **__: graphopt.GraphError("differs"))
    with pytest.raises(graphopt.GraphError, match="differs"):
        classifier.export_onnx(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["precious"]


def test_outputs_without_names_get_some(path):
    graphopt.optimize(Function(lambda x: (x, x + 1)), [torch.randn(3, 5)]).export_onnx(path)
    assert [x.name for x in onnxruntime.InferenceSession(path).get_outputs()] == ["output_0", "output_1"]


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("name", ["distilbert", "modernbert", "llama", "t5", "resnet"])
def test_standard_operators_run_in_openvino(compiled, name, exact, path, monkeypatch):
    monkeypatch.setenv("CI", "true")  # turns its telemetry off
    import openvino

    model, inputs, fast = compiled(name, exact)
    fast.export_onnx(path, standard_ops=True)
    network = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def file(**batch):
        return [torch.from_numpy(x) for x in network({key: x.numpy() for key, x in batch.items()}).values()]

    for lengths in [70, 9, 33], [4]:
        assert max(relative_errors(file, model, inputs(lengths, seed=9))) < (1e-4 if exact else 0.1)


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or os.uname().machine != "x86_64", reason="needs qemu-user on x86")
def test_int8_does_not_saturate_without_vnni(path):
    """Every weight and every input is at the top of its range, where 16-bit sums of 8-bit products overflow."""
    model, x = nn.Linear(64, 32, bias=False), torch.ones(4, 64).index_fill(1, torch.tensor([0]), 0)
    model.weight.data.fill_(1)
    graphopt.optimize(model, [x], ["int8:smoothing=0"]).export_onnx(path)
    assert "MatMulIntegerToFloat" in operators(path)
    code = "import sys, numpy as n, onnxruntime as o; x = n.ones((4, 64), 'f'); x[:, 0] = 0; "
    code += "print(o.InferenceSession(sys.argv[1]).run(None, {'input': x})[0].mean())"
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-P", "-c", code, path]
    assert float(subprocess.run(command, capture_output=True, check=True).stdout) == pytest.approx(63, abs=0.01)
