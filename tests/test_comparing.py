"""`compare` and its reports. No test here depends on a measured time."""

import dataclasses
import itertools
import json
import math
import random
import shutil

import numpy as np
import onnx
import pytest
import torch
from helpers import Function, python, write
from models import tokens
from playwright.sync_api import sync_playwright

import graphopt
from graphopt.comparing import timing
from graphopt.comparing.api import compare
from graphopt.comparing.gains import gains
from graphopt.comparing.intervals import ROUNDS, speedup
from graphopt.comparing.results import Comparison

HOSTILE = '<img src=x onerror="document.title=1">[red]\x1b{{ 7 * 7 }}' + "w" * 90
QUICKLY = {"seconds": 0, "threads": 1}
SAMPLES = [tokens([9, 4, 13], seed=seed) for seed in range(3)]


@pytest.fixture(scope="module", autouse=True)
def no_waiting():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "_MOST_NAPS", 0)
        yield


@pytest.fixture(scope="module")
def comparison(compiled, tmp_path_factory):
    model, _, fast = compiled("distilbert", exact=False)
    fast.save(folder := tmp_path_factory.mktemp("secret-place"))
    return compare({"before": model, HOSTILE: fast, "saved": folder}, SAMPLES, each_pass=True, **QUICKLY)


def test_models_take_turns_and_a_drifting_machine_slows_both(monkeypatch):
    now, order = [0.0], []

    def run(name, seconds):
        def call():
            order.append(name)
            now[0] += seconds * (1 + now[0] / 100)

        return call

    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    costs = [0.001] * 16 + [0.01] * 3 + [0.1]
    slow, quick = timing.race([[run(name, x * factor) for x in costs] for name, factor in (("a", 3), ("b", 1))], 1)
    gain = speedup(slow.rounds, quick.rounds)
    assert gain.ratio == pytest.approx(3, rel=0.005) and gain.low < 3 < gain.high and gain.verdict == "faster"
    assert quick.percentiles(50, 90, 99) == pytest.approx([0.001, 0.01, 0.1], rel=0.04)
    assert len(list(itertools.groupby(order))) == ROUNDS + 1


def test_equal_models_show_no_difference_and_unequal_ones_do():
    noise = random.Random(0)

    def verdicts(factor, spread):
        for _ in range(500):
            work = [noise.uniform(1, 3) for _ in range(ROUNDS)]
            before, after = ([x * f * math.exp(noise.gauss(0, spread)) for x in work] for f in (factor, 1))
            yield speedup(before, after).verdict

    assert list(verdicts(1, 0.2)).count("no difference") >= 490
    assert set(verdicts(1.01, 0.001)) == {"no difference"}
    assert set(verdicts(1.15, 0.03)) == {"faster"} and set(verdicts(0.85, 0.03)) == {"slower"}


def test_every_figure_is_there(comparison, compiled):
    model, _, fast = compiled("distilbert", exact=False)
    (workload,) = comparison.workloads
    first, second, saved, exact = workload.results
    assert (workload.rows, workload.calls, workload.lengths) == (9, 3, [13, 13])
    old, new = (torch.cat([m(**x).logits for x in SAMPLES]).detach().log_softmax(1) for m in (model, fast))
    divergence = float((old.exp() * (old - new)).sum(1).mean())
    assert second.outputs["logits"]["KL divergence"] == pytest.approx(divergence, rel=0.05, abs=1e-7)
    assert first.speedup is first.drop is None and second.drop == saved.drop and exact.drop < 1e-6
    assert second.speedup.ratio == pytest.approx(second.rows_per_second / first.rows_per_second)
    assert [entry.load_seconds is None for entry in comparison.models] == [True, True, False, True]
    assert comparison.models[0].bytes == fast.report.original_bytes > comparison.models[1].bytes
    assert [(gain.passes, gain.before.name) for gain in gains(comparison)] == [
        (["exact rewrites"], "before"),
        *[(["int8"], "exact rewrites")] * 2,
    ]
    ops = comparison.models[2].ops
    assert {"int8 matmul", "attention"} <= {op.kind for op in ops}
    rounded = {op.origin for op in ops if op.kind == "norms and elementwise"}
    assert any(op.origin in rounded for op in ops if op.kind == "int8 matmul" and op.origin.endswith("out_lin"))
    assert all((op.ceiling_seconds is not None) == op.kind.endswith("matmul") for op in ops)


def test_timing_each_step_changes_no_result_and_counts_only_real_tokens(classifier):
    engine, call = classifier.runner.timed_engine(), classifier.signature.check(SAMPLES[0])
    np.testing.assert_array_equal(engine.run(*call)[0], classifier.runner.run(*call)[0])
    first = next(watch for watch in engine.stopwatches if watch.kernel == "matmul")
    assert (first.rows, first.multiplications) == (9 + 4 + 13, 3 * 48 * 48)


def test_anyones_onnx_file_on_a_grid_and_without_padding(tmp_path):
    """It has its weights beside it, narrower ids, an input that the samples lack, and its own values at the padding."""
    words = torch.nn.Embedding(100, 300)
    file = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        theirs (int32[n, m] input_ids, int32[n, m] token_type_ids) => (float[n, m, 300] states) {
            ids = Add(input_ids, token_type_ids)
            states = Gather(table, ids)
        }""")
    table = words.weight.detach().index_fill(0, torch.tensor(0), 50).numpy()
    file.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(file, path := tmp_path / "theirs.onnx", save_as_external_data=True, location="weights")

    class Ours(torch.nn.Module):
        def forward(self, input_ids, attention_mask=None, token_type_ids=None):
            assert not self.training
            return words(input_ids)

    models, threads = {"ours": Ours(), "theirs": path}, torch.get_num_threads()
    found = compare(models, SAMPLES, **QUICKLY)
    assert found.workloads[0].results[1].drop == 0 and found.models[1].bytes > table.nbytes
    assert models["ours"].training and torch.get_num_threads() == threads
    grid = compare(models, SAMPLES, batch_sizes=[2, 5], lengths=[30], **QUICKLY).workloads
    assert [(x.name, x.rows // x.calls, x.lengths, x.results[1].drop) for x in grid] == [
        (f"batch {size}, length 30", size, [30, 30], 0) for size in (2, 5)
    ]
    found = compare(models, batch_sizes=[3], **QUICKLY)  # random ids reach the word that differs
    assert found.workloads[1].name == "batch 3, length 128" and len(found.failures(max_drop=0.01)) == 2


def test_a_drop_that_cannot_be_measured_misses_the_limit():
    functions = {
        "x": lambda x: x,
        "double": lambda x: 2 * x,
        "narrow": lambda x: x[:, :2],
        "nan": lambda x: x * math.nan,
    }
    models, x = {name: Function(function) for name, function in functions.items()}, torch.tensor([[1.0, -1, 1, -1]])
    found = compare(models, [x], **QUICKLY)
    assert [result.drop for result in found.workloads[0].results] == [None, 0.5, None, None]
    assert [failure.split()[0] for failure in found.failures(max_drop=0.6)] == ["narrow", "nan"]
    assert "NaN" not in json.dumps(found.to_json())
    scored = compare(models, [x], metric=lambda model: model(x).abs().sum(), **QUICKLY)
    assert [result.drop for result in scored.workloads[0].results] == [None, -1, 0.5, None]


def test_mistakes_name_their_cause(classifier, tmp_path):
    broken = Function(lambda x: x @ x)
    for models, samples, options, message in [
        ([classifier], SAMPLES, {}, "maps names"),
        ({"a": 3}, SAMPLES, {}, "a: a model is"),
        ({"a": tmp_path / "none"}, SAMPLES, {}, "no such folder"),
        ({"a": write(tmp_path / "a.onnx", "text")}, SAMPLES, {}, "a: ONNX Runtime cannot"),
        ({"a": classifier}, [], {}, "no samples"),
        ({"a": classifier}, ["text"], {}, "tokenise"),
        ({"a": classifier}, SAMPLES, {"batch_sizes": [0]}, "whole numbers"),
        ({"a": classifier}, None, {"batch_sizes": [10**9]}, "over the limit"),
        ({"a": classifier}, SAMPLES, {"each_pass": True}, "PyTorch model first"),
        ({"a": broken}, None, {}, "give some samples"),
        ({"a": broken}, [torch.ones(2, 3)], {}, "a fails on these inputs"),
    ]:
        with pytest.raises(graphopt.GraphoptError, match=message):
            compare(models, samples, **options)


def test_a_saved_report_is_whole_holds_no_path_and_needs_no_torch(comparison, tmp_path):
    comparison.save_json(path := tmp_path / "report.json")
    assert str(Comparison.load(path)) == str(comparison) and "\x1b" not in str(comparison)
    assert "secret-place" not in path.read_text() + comparison.to_html()
    assert {"graphopt", "torch", "onnxruntime"} <= json.loads(path.read_text())["machine"]["versions"].keys()
    code = (
        "import sys; from graphopt.cli.main import main; main(['compare', sys.argv[1]]); print('torch' in sys.modules)"
    )
    assert python(code, path).endswith("False")
    text = path.read_text()
    for content, message in [
        (text.replace('"format": 1', '"format": 2'), "upgrade"),
        (text.replace('"p50"', '"p5"'), "p50"),
        (text[:-9], "cut short"),
    ]:
        with pytest.raises(graphopt.DataError, match=message):
            Comparison.load(write(path, content))


def test_two_reports_show_a_regression(comparison):
    (workload,) = comparison.workloads
    results = [
        dataclasses.replace(x, rounds=[2 * seconds for seconds in x.rounds]) if x.model == "saved" else x
        for x in workload.results
    ]
    newer = dataclasses.replace(comparison, workloads=[dataclasses.replace(workload, results=results)])
    joined = newer.against(comparison)
    assert joined.failures(min_speedup=0.95) == ["new: saved (samples) is 0.500x old: saved, under 0.95x"]
    assert "slower" in joined.to_html()
    other = dataclasses.replace(comparison, workloads=[dataclasses.replace(workload, fingerprint="other")])
    with pytest.raises(graphopt.OptionError, match="same data"):
        other.against(comparison)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_in_a_browser(comparison, tmp_path):
    routed = {
        "name": HOSTILE,
        "width": 16,
        "top_k": 1,
        "loads": [0.5, 0.25, 0.25],
        "work_saved": 0.6,
        "weights_added": 9,
    }
    sparse = {"name": HOSTILE, "extras": [1], "mass": 0.9, "work": 0.4, "picture": np.eye(5).tolist()}
    views = {
        "experts": {"layers": [routed], "control": {"drop": 0.02}},
        "bigbird": {"block": 8, "dense_up_to": 9, "rows": [2, 3], "layers": [sparse, {**sparse, "picture": None}]},
    }
    first, second, *others = comparison.models
    second = dataclasses.replace(second, build=dataclasses.replace(second.build, views=views))
    dataclasses.replace(comparison, models=[first, second, *others]).save_html(path := tmp_path / "page.html")
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True), []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(path.as_uri())
        assert events == [path.as_uri()] and page.locator("h2").count() == 7
        assert HOSTILE in page.locator("#latency bdi").all_text_contents()
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [5]
        assert page.locator(".experts rect").count() == 3 and page.locator("#quality .point").count() == 4
        for width in 1200, 360:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            bars = [bar.bounding_box()["width"] for bar in page.locator("#latency .solid").all()]
            scale = max(bars) / max(result.p50 for result in comparison.workloads[0].results)
            assert bars == pytest.approx([scale * x.p50 for x in comparison.workloads[0].results], abs=1.5)
            assert page.locator("#latency .track").first.bounding_box()["width"] > 300
