"""One routed layer on every back end, against a loop over its tokens."""

import functools

import onnx_ir
import onnxruntime
import pytest
import torch
from gpus import AMPERE, HOPPER, REAL, Built, capability_of, merged, named, needs_compilers, using
from test_kernels import BATCH, isa, native  # noqa: F401

from graphopt import InputError
from graphopt.backends.cpu.compiler import host_isa
from graphopt.backends.onnx.form import Form
from graphopt.backends.onnx.retreats import versions
from graphopt.backends.onnx.translate import translate
from graphopt.ir import Graph, Node, build, ops, routing, run
from graphopt.passes import Context, Fuse, Int8

PLAIN, GATED, WIDE = (21, 37, 3, 1, "gelu", False), (70, 19, 5, 2, "silu", True), (208, 197, 4, 1, "relu", False)


def layer(depth, width, count, k, activation, gated):
    """The scores are an input, so that no rounding changes a choice. The last expert is never chosen."""
    torch.manual_seed(depth)
    x, scores = (build.placeholder(name, (BATCH, n), torch.float32) for name, n in (("x", depth), ("scores", count)))
    shapes = (count * width * (1 + gated), depth), (count * depth, width)
    weights = [part for shape in shapes for part in (torch.randn(shape) / shape[1] ** 0.5, torch.randn(shape[0]))]
    choices = routing.choose(scores, k)
    args = x, *map(build.constant, weights), choices, routing.chosen(scores, choices) if gated else None
    attrs = {"count": count, "activation": activation, "gated": gated}

    def inputs(rows):
        lean = torch.arange(count, 0.0, -1).index_fill(0, torch.tensor(count - 1), -99)
        loud = torch.ones(depth).index_fill(0, torch.tensor(3), 30)
        return {"x": torch.randn(rows, depth) * loud, "scores": (2 * torch.randn(rows, count) + lean).round()}

    return Graph((x, scores), (Node("experts", args, x.shape, x.dtype, attrs, "up > down"),)), inputs


def compiled(case, bits=None):
    graph, inputs = layer(*case)
    context = Context(inputs(2), [inputs(300)])
    graph = Fuse().apply(graph, context)
    return Int8(bits=bits).apply(graph, context) if bits else graph, inputs


def error(found, wanted):
    return (found - wanted).norm() / wanted.norm()


@pytest.mark.parametrize("case", [PLAIN, GATED], ids=str)
def test_a_layer_means_each_token_through_its_own_experts(case):
    (graph, inputs), (*_, count, k, activation, gated) = layer(*case), case
    stacks, call = [x.tensor.chunk(count) for x in graph.outputs[0].args[1:5]], inputs(40)
    wanted = []
    for x, scores in zip(*call.values()):
        best = sorted(range(count), key=lambda expert: -scores[expert])[:k]  # of equal ones, the first
        parts = (ops.ffn(x, *(stack[n] for stack in stacks), activation, gated) * scores[n] ** gated for n in best)
        wanted.append(sum(parts))
    for form in graph, compiled(case)[0]:
        assert error(run(form, call)[0], torch.stack(wanted)) < 1e-6


def test_cpu_kernels(isa):  # noqa: F811
    graph, inputs = compiled(GATED, 8)
    for rows in 1, 7, 211:
        found = native(graph, isa, call := inputs(rows))
        assert error(found, run(graph, call)[0]) < 1.5e-2  # the hidden rows are kept in bfloat16, which moves codes


@pytest.mark.parametrize(("case", "bits"), [(GATED, None), (WIDE, 7)], ids=str)
def test_a_row_has_the_same_bits_in_any_company_and_on_any_threads(case, bits):
    (graph, inputs), host = compiled(case, bits), host_isa()
    tile = (host.paired_tiles * (bits == 7) or host.tiles)[0] if bits else None
    together = native(graph, host, call := inputs(431), tile)
    assert error(together, run(graph, call)[0]) < (1e-2 if bits else 1e-6)
    for rows, threads in (slice(430, 431), 1), (slice(5, 40), 3), (slice(None), 1):
        assert torch.equal(native(graph, host, {n: x[rows] for n, x in call.items()}, tile, threads), together[rows])


def test_a_choice_of_no_expert_is_refused():
    graph, inputs = layer(*PLAIN)
    choices = build.placeholder("choices", (BATCH, 1), torch.int64)
    graph = Graph((graph.inputs[0], choices), graph.replace({graph.outputs[0].args[5]: choices}).outputs)
    with pytest.raises(InputError):
        native(Fuse().apply(graph, None), host_isa(), {"x": inputs(2)["x"], "choices": torch.tensor([[1], [3]])})


@functools.cache
def on_gpu(capability):
    graphs, makers = zip(compiled(WIDE, 8), compiled(GATED))
    return Built(merged(graphs), capability), lambda rows: named([make(rows) for make in makers])


@needs_compilers
@pytest.mark.parametrize("gpu", [AMPERE, HOPPER, REAL])
def test_gpu_kernels(gpu):
    built, inputs = on_gpu(capability_of(gpu))
    with using(gpu):
        for call, results in ((x, built.run_every_variant(x)) for x in map(inputs, (1, 293))):
            for found, wanted, slack in zip(results, run(built.graph, call), (5e-3, 1e-5)):
                assert error(found, wanted) < slack


@pytest.mark.parametrize("form", [Form(), Form("cpu", True), Form("cuda"), Form("tensorrt")], ids=Form.describe)
@pytest.mark.parametrize(("case", "bits"), [(GATED, None), (GATED, 8), (WIDE, 7)], ids=str)
def test_every_onnx_version_multiplies_only_the_chosen_rows(form, case, bits):
    graph, inputs = compiled(case, bits)
    for version in versions(graph, form, [inputs(1200)], is_synthetic=False):
        model = translate(version.graph, ["y"], version.form)[0]
        assert sum(node.op_type == "Split" and not node.inputs[1].is_initializer() for node in model.graph) >= 2
        session = onnxruntime.InferenceSession(onnx_ir.to_proto(model).SerializeToString())
        for call in map(inputs, (1, 53)):
            found = torch.from_numpy(session.run(None, {name: x.numpy() for name, x in call.items()})[0])
            assert error(found, run(graph, call)[0]) < (0.08 if bits else 2e-3)
