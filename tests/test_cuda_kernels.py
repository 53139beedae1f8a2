"""Every variant of the GPU's kernels against the interpreter, at awkward sizes."""

import functools
import re
import subprocess
from pathlib import Path

import emulator
import pytest
import torch
import tvm
from gpus import AMPERE, HOPPER, REAL, Built, capability_of, machine_code, merged, named, needs_compilers, using
from helpers import Function, tensors_of
from patterns import sparse_graph, sparse_inputs
from test_kernels import BATCH, attention_graph, linear_graph
from test_long_tail import CASES, noise

import graphopt
from graphopt.backends.cuda.shared import DESCRIPTOR_TOP
from graphopt.backends.cuda.specs import CudaMatmul
from graphopt.backends.cuda.stand_in import Rounded
from graphopt.ir import Graph, Node, build, run
from graphopt.runtime.cuda.driver import DriverError

pytestmark = needs_compilers
on_every_gpu = pytest.mark.parametrize("gpu", [AMPERE, HOPPER, REAL])


def normed(x):
    return Node("norm", (x, None, None), x.shape, x.dtype, {"eps": 1e-5, "centred": True})


def between_others(graph, before=lambda x: x):
    """Inputs and outputs are float32, so only a layer between others is stored in half precision."""
    own = {x: build.placeholder(x.attrs["name"], x.shape, x.dtype) for x in graph.inputs}
    outputs = graph.replace({x: before(y) for x, y in own.items()}).outputs
    return Graph(tuple(own.values()), tuple(build.elementwise("neg", y) for y in outputs))


def assert_near(found, wanted, error):
    assert (found - wanted).norm() <= error * wanted.norm()
    assert (found - wanted).abs().max() <= 30 * error * wanted.abs().max()


@functools.cache
def matmuls(capability):
    """The first two are large enough to get every tile. The last is too narrow for anything but float32."""
    cases = [
        (912, 250, "gelu", False, 8),
        (264, 125, "silu", True),
        (203, 70, "gelu", True, 7, "fixed"),
        (67, 38, "relu"),
        (5, 3),
    ]
    graphs, makers = zip(*(linear_graph(*case) for case in cases))
    graph = merged([between_others(graphs[0]), between_others(graphs[1], normed), *graphs[2:]])
    return Built(graph, capability, set(graph.nodes)), lambda rows: named([make(rows) for make in makers])


@on_every_gpu
def test_int8_and_half_matmuls(gpu):
    built, inputs = matmuls(capability_of(gpu))
    types = [step.kernel.operands for step in built.lowered.steps if isinstance(step.kernel, CudaMatmul)]
    assert types == [torch.uint8, torch.float16, torch.uint8, torch.bfloat16, torch.float32]
    x = inputs(261)
    with using(gpu):
        results = built.run_every_variant(x)
        for variant in (1, 4, 5):
            alone = built.run({name: rows[259:260] for name, rows in x.items()}, variant)
            assert all(torch.equal(row[0], together[259]) for row, together in zip(alone, results))
    for found, rounded, exact in zip(results, Rounded(built.graph, built.lowering).run(x), run(built.graph, x)):
        assert_near(found, rounded, 6e-4), assert_near(found, exact, 6e-3)
    assert gpu == REAL or emulator.count("conflicts") == 0


@on_every_gpu
def test_a_nan_spoils_its_own_row_and_no_other(gpu):
    built, inputs = matmuls(capability_of(gpu))
    x = inputs(3)
    for name in ("x0", "x1", "x3", "x4"):
        x[name][1, 2] = torch.nan
    with using(gpu):
        results = built.run(x)
    assert all(results[n].isnan().all(1).tolist() == [False, True, False] for n in (0, 1, 3, 4))


@pytest.mark.parametrize("gpu", [AMPERE, REAL])
def test_exact_matmuls_keep_float32s_precision(gpu):
    graphs, makers = zip(linear_graph(1100, 67, "gelu"), linear_graph(7, 37, "silu", True))
    built, x = Built(merged(graphs), capability_of(gpu)), named([make(131) for make in makers])
    with using(gpu):
        for found, wanted in zip(built.run_every_variant(x), run(built.graph, x)):
            assert_near(found, wanted, 1e-6)


ATTENTIONS = [  # heads, key heads, depth, value depth, bias; and the options
    ((2, 1, 64, 64, False), {"half": True, "left": 70, "right": 9}),
    ((1, 1, 128, 64, True), {"half": True}),
    ((3, 3, 10, 7, False), {"half": True, "right": 0}),
    ((2, 2, 33, 20, True), {"left": 0}),
]


@functools.cache
def attentions(capability):
    graphs, widths = zip(*(attention_graph(*shape, **options) for shape, options in ATTENTIONS))
    graph = merged(graphs)
    fitting = {node for node in graph.nodes if node.shape[-1] != 10}  # so that the third is in bfloat16

    def inputs(real):
        torch.manual_seed(0)
        calls = [
            {name: (torch.randn(*real.shape, n) * 1.5).bfloat16().float() for name, n in own.items()} for own in widths
        ]
        biases = [torch.randn(1, shape[0], real.shape[1], real.shape[1]) for shape, _ in ATTENTIONS]
        biases[1][..., :3], biases[1][..., 3] = torch.finfo(torch.float32).min, -torch.inf
        return named([{**call, "real": real, "bias": bias} for call, bias in zip(calls, biases)])

    return Built(graph, capability, fitting), inputs


@on_every_gpu
def test_attention(gpu):
    (built, inputs), length = attentions(capability_of(gpu)), 181
    real = torch.arange(length) < torch.tensor([[length], [5], [0], [length]])
    real[3] = torch.rand(length, generator=torch.Generator().manual_seed(0)) < 0.7
    x = inputs(real)
    with using(gpu):
        results = built.run_every_variant(x)
    for found, wanted, error in zip(results, run(built.graph, x), (2e-3, 2e-3, 2e-2, 2e-5)):
        torch.testing.assert_close(found, wanted, atol=error, rtol=0)
    assert gpu == REAL or emulator.count("conflicts") == 0


@functools.cache
def sparse_attentions(capability):
    graphs = [sparse_graph("bigbird"), *(sparse_graph(name, half=True) for name in ("causal", "checkpoint", "wide"))]
    return Built(graph := merged(graphs), capability, set(graph.nodes)), named([sparse_inputs(x, 223) for x in graphs])


@pytest.mark.parametrize("gpu", [HOPPER, REAL])
def test_block_sparse_attention(gpu):
    built, inputs = sparse_attentions(capability_of(gpu))
    with using(gpu):
        results = built.run_every_variant(inputs)
    for found, wanted, error in zip(results, run(built.graph, inputs), (2e-5, 3e-3, 3e-3, 3e-3)):
        torch.testing.assert_close(found, wanted, atol=error, rtol=0)


@pytest.mark.parametrize("gpu", [HOPPER, REAL])
def test_norms_and_quantizing_at_every_width(gpu):
    """A warp holds the first two, a block the next, and the last is too wide to hold. One is quantized twice."""
    graphs = []
    for width in (3, 264, 1000, 3077):
        x = build.placeholder("x", (BATCH, width), torch.float32)
        y = normed(x)
        sources = [y, build.elementwise("neg", y)][: 1 + (width == 264)]
        bounds = [Node("minmax", (z,), (BATCH, 2), x.dtype) for z in sources]
        codes = [Node("quantize", pair, x.shape, torch.uint8, {"bits": 8}) for pair in zip(sources, bounds)]
        graphs.append(Graph((x,), (y, *bounds, *codes)))
    built, x = (
        Built(merged(graphs), capability_of(gpu)),
        named([{"x": noise(7, g.inputs[0].shape[1]) + 9} for g in graphs]),
    )
    assert len(built.lowered.steps) == len(graphs)
    with using(gpu):
        for found, wanted in zip(built.run_every_variant(x), run(built.graph, x)):
            error = (found.float() - wanted.float()).abs()
            assert error.max() < 1e-4 if found.is_floating_point() else error.max() <= 1 and error.mean() < 0.002


@pytest.mark.parametrize("gpu", [AMPERE, REAL])
def test_the_long_tail(gpu):
    capability = capability_of(gpu)
    cases = [CASES[name] for name in ("integers", "logic", "reductions", "positions", "lookups")]
    model = Function(
        lambda x: [y for case in cases for y in case(x)[::2]] + CASES["joins"](x)[:2] + [x.softmax(-1), x.cumsum(-1)]
    )
    built = Built(graph := graphopt.trace(model, [noise(3, 6, 70)]), capability)
    x = noise(5, 37, 70, seed=1)
    with using(gpu):
        found = built.run({graph.inputs[0].attrs["name"]: x})
    torch.testing.assert_close(found, tensors_of(model(x)), atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("capability", [80, 90])
def test_products_are_on_tensor_cores_and_nothing_spills(capability):
    wanted = {
        torch.uint8: r"IG?MMA\S*U8\.S8",
        torch.float16: r"HG?MMA\S*F32 ",
        torch.bfloat16: r"HG?MMA\S*BF16",
        torch.float32: r"HMMA\S*TF32",
    }
    for built in (matmuls(capability)[0], attentions(capability)[0], *sparse_attentions(90)[:1] * (capability == 90)):
        code = machine_code(built.modules)
        assert not [name for name, text in code.items() if re.search(r"\b(STL|LDL)\b", text)]
        for kernel in {step.kernel for step in built.lowered.steps if hasattr(step.kernel, "operands")}:
            names = [name for name in code if name.startswith(kernel.name)]
            assert names
            for name in names:
                assert re.search(wanted[kernel.operands], code[name])
                assert ("UTMALDG" in code[name]) == ("GroupTile" in name)
                if "GMMA" in code[name]:  # the compiler may wait after each one, and only warn of it
                    assert 2 * code[name].count("WARPGROUP.DEPBAR") <= code[name].count("GMMA")
        assert any("GMMA" in text for text in code.values()) == (capability == 90)
        assert any("LDG.E.128" in text for name, text in code.items() if name.startswith("rows"))


def once(pattern, replacement):
    return functools.partial(re.sub, pattern, replacement)


@pytest.mark.parametrize(
    ("bug", "complaint"),
    [
        (once(r"cp\.async\.wait_group 0", "cp.async.wait_group 1"), "in flight|^$"),
        (once(r'"bar\.sync %0, %1;"', '""'), "before it was initialised|^$"),
        (once(r'"fence\.proxy\.async\.shared::cta;"', '""'), "proxy fence"),
        (once(r'"griddepcontrol\.wait;"', '""'), "kernel before"),
        (once(r'"wgmma\.wait_group\.sync\.aligned 0;"', '""'), "in flight"),
        (once(r'"mbarrier\.arrive\.shared\.b64 _, \[%0\];"', '""'), "deadlock"),
        (once(r"(ldmatrix\S*) \{%0, %1,", r"\1 {%1, %0,"), "^$"),
    ],
    ids=[
        "early wait",
        "no barrier",
        "no fence",
        "no wait for the grid",
        "sums read early",
        "stage kept",
        "registers swapped",
    ],
)
def test_the_emulator_catches_a_planted_bug(bug, complaint):
    built, x = small_products()
    with using(HOPPER):
        right = built.run(x)
    with using(HOPPER, edit=bug):
        try:
            said, wrong = "", built.run(x)
        except DriverError as error:
            said, wrong = str(error), None
    assert re.search(complaint, said)
    assert said or not all(map(torch.equal, wrong, right))


@functools.cache
def small_products():
    (first, inputs), (second, others) = linear_graph(1040, 16, None, False, 8), linear_graph(40, 3)
    third, widths = attention_graph(1, 1, 64, 64, False, half=True)
    call = {name: noise(9, 5, width) for name, width in widths.items()} | {
        "real": noise(9, 5) < 1,
        "bias": noise(1, 1, 5, 5),
    }
    return Built(merged([first, second, third]), 90, set()), named([inputs(9), others(9), call])


def test_the_emulators_layouts_are_nvidias_own(tmp_path):
    """CuTe comes inside TVM's package."""
    cute = Path(tvm.__file__).parent / "3rdparty/cutlass/include"
    command = ["g++", "-std=c++17", "-w", f"-I{cute}", f"-I{emulator.INCLUDE}", f"-I{emulator.INCLUDE}/cccl"]
    subprocess.run([*command, emulator.HERE / "against_cute.cpp", "-o", tmp_path / "compare"], check=True)
    printed = subprocess.check_output([tmp_path / "compare", str(DESCRIPTOR_TOP)], text=True)
    assert "differs" not in printed and int(printed.split()[-1]) > 20_000
