"""Whole models on a GPU: building with none, loading, calling, and tuning."""

import ctypes
import dataclasses
import functools
import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import emulator
import numpy as np
import pytest
import torch
from gpus import AMPERE, HOPPER, REAL, capability_of, machine_code, needs_compilers, real_capability, using
from helpers import Function, answer, assert_matches, python, real_part, tensors_of
from models import make, tokens
from test_long_tail import noise
from torch import nn

import graphopt
from graphopt.runtime.cuda import driver, engine
from graphopt.runtime.cuda.runner import CudaRunner

pytestmark = needs_compilers
without_a_gpu = pytest.mark.skipif(bool(real_capability()), reason="this machine has a GPU")


@functools.cache
def built(name, capability, exact=False):
    model, inputs = make(name)
    samples = [inputs([7, 3, 11, 19], seed=seed) for seed in range(4)]
    return (
        model,
        inputs,
        graphopt.optimize(model, samples, passes=[] if exact else None, target=f"cuda:sm_{capability}"),
    )


def reopened(fast, **changes):
    """As if it had been loaded just now."""
    return graphopt.Model(fast.files, CudaRunner(dataclasses.replace(fast.runner.package, **changes), 1))


@pytest.fixture(params=[HOPPER, REAL])
def gpu(request):
    return request.param


@pytest.fixture
def bert(gpu):
    fast = built("bert", capability_of(gpu))[2]
    with using(gpu):
        yield reopened(fast)


emulated = pytest.mark.parametrize("gpu", [HOPPER])


@pytest.mark.parametrize("gpu", [AMPERE, REAL])
@pytest.mark.parametrize("name", ["llama", "deberta"])
def test_the_exact_path_matches_float32(gpu, name):
    model, inputs, fast = built(name, capability_of(gpu), exact=True)
    with using(gpu):
        fast = reopened(fast)
        for lengths, side in [([1], "right"), ([70, 9, 1, 33], "right"), ([5, 29, 2], "left")]:
            assert_matches(fast, model, inputs(lengths, side, seed=9))
        assert not tensors_of(fast(**tokens([0, 0], width=3)))[0].any()


def test_int8_stays_close_and_a_row_does_not_depend_on_its_batch(gpu, bert):
    batch = tokens([37, 80, 5, 64], "left", seed=9)
    for new, old in zip(tensors_of(bert(**batch)), answer(built("bert", capability_of(gpu))[0], **batch)):
        assert 0 < (real_part(new, batch) - real_part(old, batch)).norm() / real_part(old, batch).norm() < 0.03
    batch = tokens([37, 80, 5, 64])
    together, alone = (tensors_of(bert(**x)) for x in (batch, {key: x[:1, :37] for key, x in batch.items()}))
    assert torch.equal(together[0][:1, :37], alone[0]) and torch.equal(together[1][:1], alone[1])


@pytest.mark.parametrize("gpu", [AMPERE, REAL])
def test_a_tensor_too_large_for_float16_is_not_held_in_it(gpu):
    """As in T5, whose feed-forward layers and residual stream pass 65,504."""
    torch.manual_seed(0)
    layers = {"norm": nn.RMSNorm(48), "up": nn.Linear(48, 80), "down": nn.Linear(80, 48), "head": nn.Linear(48, 20)}
    layers["up"].weight.data *= 2e5
    model = Function(lambda x, norm, up, down, head: head(norm(x + down(up(norm(x)).relu()))), **layers).eval()
    steps = [graphopt.Int8(keep_float="*down")]
    fast = graphopt.optimize(model, [noise(40, 48)], steps, target=f"cuda:sm_{capability_of(gpu)}")
    source, x = "".join(module.source for module in fast.runner.package.modules), noise(9, 48, seed=1)
    with using(gpu):
        assert (reopened(fast)(x) - model(x)).norm() < 0.03 * model(x).norm()
    assert "f32.bf16.bf16" in source and "cvt.rn.f16x2" in source


def test_no_kernel_of_a_model_spills():
    code = machine_code(built("bert", 90)[2].runner.package.modules)
    assert len(code) > 15 and not [name for name, text in code.items() if re.search(r"\b(STL|LDL)\b", text)]


@without_a_gpu
def test_a_folder_built_with_no_gpu_runs_with_only_numpy(tmp_path):
    fast, batch = built("bert", 90)[2], tokens([9, 4])
    assert fast.report.speed is None and "compiled but not run" in fast.report.notes[-1]
    fast.save(tmp_path / "model")
    assert not [path for path in tmp_path.rglob("*.*") if b"/tmp" in path.read_bytes()]
    np.savez(tmp_path / "batch.npz", **batch)
    code = """
        import sys, numpy as np, graphopt
        sys.path.append(sys.argv[1])
        import emulator
        with emulator.emulated(90):
            np.save("result.npy", graphopt.load("model")(**np.load("batch.npz")).pooler_output)
        print(sorted({"torch", "tvm", "sympy", "safetensors"} & set(sys.modules)))
    """
    assert python(code, emulator.HERE.parent, folder=tmp_path) == "[]"
    with using(HOPPER):
        assert torch.equal(torch.from_numpy(np.load(tmp_path / "result.npy")), reopened(fast)(**batch).pooler_output)
        assert str(graphopt.load(tmp_path / "model").graph) == str(fast.graph)


def test_with_a_gpu_quality_and_speed_are_measured_on_it(gpu):
    with using(gpu):
        fast = graphopt.optimize(nn.Linear(20, 24), [noise(9, 20)], target="cuda")
        assert fast.report.speed.instruction_set == f"sm_{capability_of(gpu)}" and fast.report.notes == []
        assert 0 < fast.report.quality.drop < 1e-3


def test_a_gpu_that_gives_other_results_is_refused():
    fast = built("bert", 90)[2]
    faulty = using(HOPPER, edit=lambda source: source.replace('"ex2.approx', '"rcp.approx'))
    with (
        faulty,
        pytest.raises(graphopt.UnsupportedError, match=r"kernel cudaattention\w+ of encoder\.layer\.0.*refused"),
    ):
        reopened(fast)(**tokens([3]))


def test_what_is_missing_is_named(monkeypatch, tmp_path):
    def optimize(target):
        return graphopt.optimize(nn.Linear(2, 3), [], target=target)

    built("bert", 90)[2].save(tmp_path / "model")
    for target in ("cuda:sm_75", "cuda:hopper", "cuda:sm_99"):
        with pytest.raises(graphopt.OptionError, match="sm_80"):
            optimize(target)
    with using(AMPERE), pytest.raises(graphopt.UnsupportedError, match=r"built for sm_90.*cuda:sm_80"):
        graphopt.load(tmp_path / "model")
    with emulator.emulated(75), pytest.raises(graphopt.UnsupportedError, match="sm_80 or later"):
        optimize("cuda")
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "libcuda.so.1"))
    with pytest.raises(graphopt.UnsupportedError, match="no NVIDIA driver"):
        graphopt.load(tmp_path / "model")
    with pytest.raises(graphopt.UnsupportedError, match=r"no NVIDIA driver.*cuda:sm_90"):
        optimize("cuda")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(graphopt.UnsupportedError, match="needs nvcc"):
        optimize("cuda:sm_90")


class Resident(torch.Tensor):
    """Says that it is on the GPU. The emulator reads it where it lies."""

    is_cuda = True

    def get_device(self):
        return 0


@pytest.fixture
def on_gpu(gpu, bert, monkeypatch):
    """Puts tensors on the GPU, where a stream of the caller's has yet to zero `cleared`."""
    if gpu == REAL:
        if not torch.cuda.is_available():
            pytest.skip("this torch has no CUDA")
        with torch.cuda.stream(torch.cuda.Stream()):
            yield SimpleNamespace(put=lambda x: x.cuda(), clear=lambda x: (torch.cuda._sleep(10**8), x.zero_()))
        return
    library, device = emulator.library(), bert.runner.open().gpu
    with device:
        stream = device.stream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=stream.handle))

    def lend(x):
        library.emulator_lend(ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(x.nbytes))
        return x

    def clear(x):
        with device:
            device.driver.cuMemsetD8Async(x.data_ptr(), 0, x.nbytes, stream.handle)

    for maker in ("new_empty", "new_full", "new_tensor"):
        monkeypatch.setattr(
            Resident,
            maker,
            lambda *args, name=maker, **options: lend(getattr(torch.Tensor, name)(*args, **options)),
            raising=False,
        )
    yield SimpleNamespace(put=lambda x: lend(x.clone().as_subclass(Resident)), clear=clear)
    library.emulator_take_back()


def test_tensors_on_the_gpu_are_read_in_place_and_in_their_streams_order(gpu, bert, on_gpu):
    batch = tokens([9, 4, 13])
    wanted = [bert(**batch).pooler_output, bert(**batch | {"input_ids": 0 * batch["input_ids"]}).pooler_output]
    resident = {name: on_gpu.put(x) for name, x in batch.items()}
    before = {name: emulator.count(name) for name in ("launches", "copies", "waits", "graphs")}
    first = bert(**resident).pooler_output
    assert gpu == REAL or [emulator.count(name) - count for name, count in before.items()] == [2, 0, 1, 0]
    strided = on_gpu.put(batch["input_ids"].int().repeat_interleave(2, 1))[:, ::2]
    others = [
        bert(input_ids=strided, attention_mask=mask).pooler_output
        for mask in (batch["attention_mask"], resident["attention_mask"].float())
    ]
    on_gpu.clear(resident["input_ids"])
    second = bert(**resident).pooler_output
    assert first.is_cuda and all(torch.equal(x.cpu(), wanted[0]) for x in (first, *others))
    assert torch.equal(second.cpu(), wanted[1])


@pytest.mark.parametrize("place", [(0, 2), (1, 8)], ids=["token", "padding"])
def test_a_bad_id_on_the_gpu_is_refused_and_harms_no_later_call(bert, on_gpu, place):
    good, bad = tokens([9, 4]), tokens([9, 4])
    bad["input_ids"][place] = 10**6
    with pytest.raises(graphopt.InputError, match="input_ids holds 1000000"):
        bert(**{name: on_gpu.put(x) for name, x in bad.items()})
    assert torch.equal(bert(**{name: on_gpu.put(x) for name, x in good.items()})[1].cpu(), bert(**good)[1])


def test_a_computed_index_is_checked(gpu):
    model = Function(lambda x: x.gather(1, (x[:, :1] * 2).long().abs()))
    fast = graphopt.optimize(model, [noise(4, 9)], passes=[], target=f"cuda:sm_{capability_of(gpu)}")
    with using(gpu), pytest.raises(graphopt.InputError, match="past the end of a table"):
        reopened(fast)(noise(4, 9) + 50)


def test_threads_share_one_model(bert):
    batches = [tokens([3 + 2 * n, 2], seed=n) for n in range(6)]
    start = threading.Barrier(len(batches))

    def call(batch):
        start.wait()
        return [bert(**batch).pooler_output for _ in range(2)]

    with ThreadPoolExecutor(len(batches)) as pool:
        for batch, results in zip(batches, pool.map(call, batches)):
            assert all(torch.equal(result, bert(**batch).pooler_output) for result in results)


@emulated
def test_a_bucket_shares_a_graph_and_memory_stays_level(bert, monkeypatch):
    monkeypatch.setattr(engine, "_MOST_GRAPHS", 3)

    def used_after(lengths):
        for length in lengths:
            bert(**tokens([length]))
        return emulator.count("allocated"), emulator.count("handles")

    bert(**tokens([24]))
    graphs = emulator.count("graphs")
    used_after([17, 20, 23])
    assert emulator.count("graphs") == graphs
    assert used_after([1, 2, 3]) == used_after([4, 6, 8, 12, 16])


def test_a_call_too_large_is_refused_and_a_dropped_model_gives_all_back():
    gc.collect()
    before = emulator.count("allocated"), emulator.count("handles")
    with using(HOPPER, memory=2**21):
        fast = reopened(built("bert", 90)[2])
        with pytest.raises(graphopt.InputError, match="split the batch"):
            fast(**tokens([100] * 90))
        assert fast(**tokens([3])).pooler_output.isfinite().all()
    del fast
    gc.collect()
    assert (emulator.count("allocated"), emulator.count("handles")) == before


@emulated
def test_variants_are_timed_once_and_the_winner_is_kept(bert, tmp_path, monkeypatch):
    """One kernel gets a second variant, with many more blocks than there is work for."""
    monkeypatch.setenv("GRAPHOPT_CACHE", str(tmp_path))
    program, batch = bert.runner.package.program, tokens([3])
    name, (quick,) = next(
        (name, found) for name, found in program["kernels"].items() if name.startswith("cudaattention")
    )
    slow = {**quick, "function": f"{quick['function']}_slow", "blocks": "128"}
    program = {**program, "kernels": {**program["kernels"], name: [slow, quick]}}

    def twice(source):
        found = re.search(rf'extern "C" [^\n]* {quick["function"]}\([^;]*?\{{.*?\n\}}\n', source, re.DOTALL)
        return source + (found[0].replace(quick["function"], slow["function"]) if found else "")

    def graphs_made(**options):
        with using(HOPPER, rounds=5, edit=twice, **options):
            (fast := reopened(bert, program=program)).runner.open()
            before = emulator.count("graphs")
            assert torch.equal(fast(**batch).pooler_output, wanted)
            (timings,) = fast.runner.open().tuner.timings.values()
            assert min(timings, key=timings.get) == quick["function"]
            return emulator.count("graphs") - before

    wanted = bert(**batch).pooler_output
    assert [graphs_made(), graphs_made(), graphs_made(processors=3)] == [3, 1, 3]
