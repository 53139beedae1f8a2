"""The kernels of every instruction set against the interpreter, at awkward sizes."""

import dataclasses
import functools
import random

import numpy as np
import pytest
import torch

from graphopt.backends.cpu.attention_keys import with_key_blocks
from graphopt.backends.cpu.isa import ISAS, Tile
from graphopt.backends.cpu.library import build_library, compile_module
from graphopt.backends.cpu.product import Product
from graphopt.backends.lowering import lower
from graphopt.backends.plan import plan
from graphopt.backends.steps import RelativeAttention
from graphopt.ir import Graph, Node, ancestry, build, caching, run
from graphopt.ir.interpreter import bind
from graphopt.ir.serial import Constants
from graphopt.ir.sizes import symbol
from graphopt.passes import Context, Int8
from graphopt.runtime import processor
from graphopt.runtime.engine import Engine, open_library
from graphopt.runtime.weights import Weights

BATCH, LENGTH = symbol("batch"), symbol("length")


@functools.cache
def runnable():
    return processor.runnable(open_library(build_library(ISAS[processor.family()[-1]], {}, {})))


@pytest.fixture(params=processor.family())
def isa(request):
    if request.param in runnable():
        return ISAS[request.param]
    if request.param == "avx-vnni" and "avx512-vnni" in runnable():  # the same kernels, in AVX-512's encoding
        return dataclasses.replace(ISAS["avx-vnni"], target=ISAS["avx512-vnni"].target)
    pytest.skip(f"this processor cannot run {request.param}")


def native(graph, isa, inputs, tile=None, threads=2):
    lowered, constants = with_key_blocks(lower(graph)), Constants()
    program, kernels = plan(lowered, constants), {step.kernel.name: step.kernel for step in lowered.steps}
    library = open_library(build_library(isa, kernels, dict.fromkeys(kernels, tile or isa.tiles[0])))
    engine = Engine(program, library, Weights.for_program(program, constants.arrays()), threads)
    sizes = {str(name): size for name, size in bind(graph, inputs)[1].items()}
    return torch.from_numpy(engine.run({name: x.numpy() for name, x in inputs.items()}, sizes)[0])


def linear_graph(depth, width, activation=None, gated=False, bits=None, ranges="token"):
    torch.manual_seed(depth)
    x, extra = (
        build.placeholder(name, (BATCH, size), torch.float32) for name, size in (("x", depth), ("extra", width))
    )
    weight, bias = torch.randn(width * (1 + gated), depth) / depth**0.5, torch.randn(width * (1 + gated))
    y = build.linear(x, build.constant(weight), build.constant(bias), activation, gated)
    graph = Graph((x, extra), (y.but(args=(*y.args[:3], extra), origin="layer"),))

    def inputs(rows):
        loud = torch.ones(depth).index_fill(0, torch.tensor([depth // 2]), 30)
        return {"x": torch.randn(rows, depth) * loud + 0.5, "extra": torch.randn(rows, width)}

    return Int8(ranges, bits=bits).apply(graph, Context(inputs(2), [inputs(200)])) if bits else graph, inputs


@pytest.mark.parametrize(
    "case",
    [
        (1, 1),
        (1100, 37, "gelu"),
        (7, 67, "silu", True),
        (5, 17, None, False, 8),
        (333, 70, "relu", False, 8, "fixed"),
        (203, 210, "gelu", True, 7),
    ],
    ids=str,
)
def test_linear(isa, case):
    graph, inputs = linear_graph(*case)
    for rows in (1, 7, 211):
        x = inputs(rows)
        wanted = run(graph, x)[0]
        # A value half way between two codes may round either way, which moves a row by a step.
        assert ((native(graph, isa, x) - wanted).norm(dim=1) <= 1e-5 * wanted.norm(dim=1) + 1e-5).float().mean() > 0.85
        assert (native(graph, isa, x) - wanted).norm() < 2e-3 * wanted.norm()


@pytest.mark.parametrize(("bits", "limit"), [(7, 63), (7, 33), (7, 32), (8, 127)])
def test_integer_sums_are_exact_at_their_extremes(isa, bits, limit):
    """16-bit sums saturate here on a processor without VNNI, and pairing overflows a byte, unless both are right.

    Weights of 32 are the largest that allow long chains, and 33 forbids them in only some columns.
    """
    depth, top = 412, 2**bits - 1
    rng = np.random.default_rng(0)
    weights = torch.tensor(rng.choice([-limit, limit], (35, depth)), dtype=torch.int8)
    values = torch.tensor(rng.choice([0.0, top], (13, depth)), dtype=torch.float32)
    weights[16:32] //= 2
    weights[0], weights[33], values[0], values[1] = limit, -limit, top, 0
    x, bounds = build.placeholder("x", (BATCH, depth), torch.float32), build.constant(torch.tensor([0.0, top]))
    codes = Node("quantize", (x, bounds), x.shape, torch.uint8, {"bits": bits})
    weight = Node("dequantize_weight", (build.constant(weights), build.constant(torch.ones(35))), (35, depth), x.dtype)
    graph = Graph(
        (x,), (build.linear(Node("dequantize", (codes, bounds), x.shape, x.dtype, {"bits": bits}), weight, None),)
    )
    for tile in isa.tiles + isa.paired_tiles * (bits == 7):
        assert torch.equal(native(graph, isa, {"x": values}, tile), values @ weights.float().T)


@pytest.mark.parametrize("bits", [None, 7])
def test_tiles_and_threads_change_no_bit(isa, bits):
    graph, inputs = linear_graph(1030, 200, "gelu", bits=bits)
    x, tiles = inputs(397), [*isa.tiles[:2], Tile(3, 1, 96)]
    tiles += [Tile(8, 2, 96, paired=True), *isa.paired_tiles[:1]] if bits and isa.paired_tiles else []
    results = [native(graph, isa, x, tile, threads) for tile, threads in zip(tiles, (1, 2, 5, 9, 3))]
    assert all(torch.equal(result, results[0]) for result in results)


def attention_graph(heads, key_heads, depth, value_depth, has_bias, **attrs):
    widths = {"q": heads * depth, "k": key_heads * depth, "v": key_heads * value_depth}
    parts = [build.placeholder(name, (BATCH, LENGTH, width), torch.float32) for name, width in widths.items()]
    real, bias = (
        build.placeholder("real", (BATCH, LENGTH), torch.bool),
        build.placeholder("bias", (1, heads, LENGTH, LENGTH), torch.float32),
    )
    layout = build.token_layout(real, None, symbol("tokens"))
    args = (*(build.pack(part, layout) for part in parts), bias if has_bias else None, layout, layout)
    attrs |= {"heads": heads, "key_heads": key_heads, "scale": depth**-0.5}
    result = Node("attention", args, (symbol("tokens"), heads * value_depth), torch.float32, attrs)
    return Graph((*parts, real, bias), (build.unpack(result, layout, 0.0),)), widths


@pytest.mark.parametrize("seed", range(4))
def test_attention(isa, seed):
    choose = random.Random(seed).choice
    band = [{}, {"right": 0}, {"left": 70, "right": 9}, {"left": 0}][seed]
    is_half, heads, length = seed % 2 == 0, choose([2, 6]), 601
    graph, widths = attention_graph(
        heads, choose([1, 2]), [33, 64, 1, 80][seed], [7, 64, 50, 16][seed], seed > 1, half=is_half, **band
    )
    torch.manual_seed(seed)
    real = torch.arange(length) < torch.tensor([[length], [1], [0], [257], [length]])
    real[4] = torch.rand(length) < 0.7
    inputs = {name: (torch.randn(5, length, width) * 1.5).bfloat16().float() for name, width in widths.items()}
    inputs |= {"real": real, "bias": torch.randn(1, heads, length, length)}
    torch.testing.assert_close(
        native(graph, isa, inputs), run(graph, inputs)[0], atol=0.02 if is_half else 2e-5, rtol=0
    )


@pytest.mark.parametrize("is_half", [False, True])
def test_attention_over_distances(isa, is_half):
    plain, widths = attention_graph(3, 3, 24, 24, has_bias=False, half=is_half)
    tables = [build.placeholder(name, (2 * LENGTH, 72), torch.float32) for name in ("forward", "backward")]
    scores = Node(
        "relative_scores", (*plain.inputs[:2], *tables), (BATCH, 3, LENGTH, LENGTH), torch.float32, {"heads": 3}
    )
    (old,) = plain.find("attention")
    outputs = plain.replace({old: old.but(args=(*old.args[:3], scores, *old.args[4:]))}).outputs
    graph = Graph((*plain.inputs[:4], *tables), outputs)
    assert any(isinstance(step.kernel, RelativeAttention) for step in lower(graph).steps)
    torch.manual_seed(0)
    inputs = {name: torch.randn(3, 131, width).bfloat16().float() for name, width in widths.items()}
    inputs |= {name: (torch.randn(262, 72) / 8).bfloat16().float() for name in ("forward", "backward")}
    inputs["real"] = torch.stack([torch.arange(131) < 131, torch.arange(131) >= 100, torch.rand(131) < 0.7])
    torch.testing.assert_close(
        native(graph, isa, inputs), run(graph, inputs)[0], atol=0.03 if is_half else 2e-5, rtol=0
    )


def test_a_nan_spoils_its_own_row_and_no_other(isa):
    graph, inputs = linear_graph(333, 70, "relu", False, 8)
    x = inputs(3)
    x["x"][1, 5] = torch.nan
    assert native(graph, isa, x).isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("avx512-bf16", "vpdpbusd"),
        ("avx-vnni", "{vex}"),
        ("avx2", "vpmaddubsw"),
        ("x86-64", "pmullw"),
        ("arm-dot", "sdot"),
        ("aarch64", ".8h"),
    ],
)
def test_every_instruction_set_compiles_to_vector_code(compiled, name, instruction):
    isa = ISAS[name]
    product = Product(8, isa.tiles[0].rows, isa.tiles[0].panels, paired=False)
    assert instruction in compile_module(isa, product.functions(isa)).inspect_source("asm")
    kernels = {step.kernel.name: step.kernel for step in lower(compiled("llama", exact=False)[2].graph).steps}
    assert build_library(isa, kernels, {}).startswith(b"\x7fELF")


@pytest.mark.parametrize(("depth", "width"), [(37, 19), (300, 333)])
def test_a_sparse_input_gives_the_dense_kernels_results(isa, depth, width):
    dense, inputs = linear_graph(depth, width, "relu")

    def sparse_inputs(rows, zeros=0.9):
        return inputs(rows) | {"x": torch.rand(rows, depth) * (torch.rand(rows, depth) > zeros)}

    graph = Int8().apply(dense, Context(inputs(2), [sparse_inputs(200)]))
    (marked,) = graph.find("dequantize")
    plain = graph.replace({marked: marked.but(attrs={"bits": 8})})
    assert marked.attrs["sparse"]
    for call in sparse_inputs(1), sparse_inputs(130), sparse_inputs(3, zeros=1), inputs(5):
        torch.testing.assert_close(native(graph, isa, call), native(plain, isa, call), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("heads", "key_heads", "bits", "is_own", "left"),
    [(6, 2, 8, True, None), (5, 1, 32, True, 70), (3, 3, 8, False, None)],
)
def test_attention_over_a_cache(isa, heads, key_heads, bits, is_own, left):
    torch.manual_seed(0)
    counts, tensors = torch.tensor([0, 1, 63, 64, 149]), {}

    def given(tensor):
        tensors[name := f"x{len(tensors)}"] = tensor
        return build.placeholder(name, tuple(tensor.shape), tensor.dtype)

    def entries(count, size):
        x = given(torch.randn(count, key_heads, size))
        bounds = Node("minmax", (x,), (count, key_heads, 2), x.dtype)
        codes = Node("quantize", (x, bounds), x.shape, torch.uint8, {"bits": 8})
        return Node("dequantize", (codes, bounds), x.shape, x.dtype, {"bits": 8}) if bits == 8 else x

    own = [entries(5, size) if is_own else None for size in (22, 40)]
    tables = given(torch.randint(200, (5, 150), dtype=torch.int32)), given(counts)
    args = given(torch.randn(5, heads * 22)), entries(200, 22), entries(200, 40), *own, *tables
    attrs = {"heads": heads, "scale": 0.4, "left": left}
    node = Node("cached_attention", (*args, given(torch.randn(heads, 5, 150))), (5, heads * 40), torch.float32, attrs)
    graph = Graph(tuple(x for x in ancestry([node]) if x.op == "input"), (node,))
    torch.testing.assert_close(native(graph, isa, tensors), run(graph, tensors)[0], atol=2e-3, rtol=0)
    torch.testing.assert_close(run(graph.with_outputs([caching.opened(node)]), tensors), run(graph, tensors))
