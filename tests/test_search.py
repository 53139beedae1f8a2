"""The search, and the passes that only it needs."""

import functools
import json
import math
import os
import runpy
import signal
from pathlib import Path

import pytest
import torch
import transformers as hf
from helpers import answer, assert_matches, from_file, real_part, tensors_of
from models import WIDE, make, tokens, with_targets

import graphopt
from graphopt import Distil, FolderError, Heads, OptionError, Replace
from graphopt.passes.replace import PARTS
from graphopt.passes.sublayers import sublayers
from graphopt.searching import cluster, journal, thinning
from graphopt.searching.evolution import Estimate, Evolution, Method
from graphopt.searching.seeds import with_fewer_heads
from graphopt.searching.sketches import Sketcher

SAMPLES = [tokens([17, 9, 30, 22, 13, 26], seed=seed) for seed in range(90)]


def error(fast, model, batch):
    found, wanted = (real_part(x[0], batch) for x in (tensors_of(fast(**batch)), answer(model, **batch)))
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("name", ["bert-eager", "qwen3-grouped", "mpnet"])
def test_heads_that_do_nothing_are_the_ones_that_go(name):
    model = make(name.removesuffix("-grouped"))[0]
    if name == "qwen3-grouped":
        model.config.num_key_value_heads = 2
        model = type(model)(model.config).eval()
    for path, layer in model.named_modules():
        if path.endswith(("attention.output.dense", "o_proj", "attn.o")):
            layer.weight.data[:, : layer.in_features // 2] = 0
    fast = graphopt.optimize(model, SAMPLES, [Heads(0.5)], max_drop=None)
    assert {node.attrs["heads"] for node in fast.graph.find("attention")} == {2}
    assert error(fast, model, tokens([5, 40, 11], seed=999)) < 2e-3


def test_each_part_fits_a_layer_and_runs_natively_and_as_onnx(tmp_path):
    model, batch = make("bert")[0], tokens([5, 40, 11], seed=999)
    model.encoder.layer.extend([*make("bert")[0].encoder.layer[:1]])
    names = list(sublayers(graphopt.trace(model, SAMPLES)))
    parts = graphopt.optimize(model, SAMPLES, [Replace(names, PARTS)], max_drop=None, backend="tvm")
    means = graphopt.optimize(model, SAMPLES, [Replace("*")], max_drop=None)
    assert not parts.graph.find("attention") and len(parts.graph.find("windows")) == 2
    assert error(parts, model, batch) < 0.8 * error(means, model, batch)
    alone = {name: x[:1, :5] for name, x in batch.items()}
    torch.testing.assert_close(parts(**alone)[0], parts(**batch)[0][:1, :5])
    parts.export_onnx(tmp_path / "model.onnx")
    torch.testing.assert_close(from_file(tmp_path / "model.onnx")(**batch)[0], parts(**batch)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (["heads:keep=0"], "share"),
        (["replace:layers=nothing"], "no layer"),
        (["replace:layers=*:by=lstm"], "one of"),
        (["replace:layers=*:by=conv"], "but not conv"),
    ],
)
def test_bad_options_are_refused(passes, message):
    with pytest.raises(OptionError, match=message):
        graphopt.optimize(make("gpt2")[0], SAMPLES, passes)


def test_the_evolved_transformer_compiles_with_its_convolutions_on_our_kernels():
    example = runpy.run_path(Path(__file__).parent.parent / "examples" / "evolved.py")
    torch.manual_seed(0)
    model = example["Translator"](*example["MODELS"]["Evolved"], width=32).eval()
    fast = graphopt.optimize(model, [with_targets([7, 3, 11, 19], seed=seed) for seed in range(4)], [])
    assert fast.backend == "tvm" and fast.report.layers["packed attention"] == [5, 5]
    assert not any("tuned" in note for note in fast.report.notes)
    assert_matches(fast, model, with_targets([25, 2, 14], seed=9))


def toy(genomes, stage, seen=None):
    """Each step at site n saves as much, and costs n + 1."""
    (seen if seen is not None else []).extend((genome, stage) for genome in genomes)
    harms = (sum((n + 1) * x * x for n, x in enumerate(genome)) for genome in genomes)
    return [None if genome[:2] == (3, 3) else Estimate(40 - sum(genome), harm) for genome, harm in zip(genomes, harms)]


def evolved(seed, method=Method(), seen=None):  # noqa: B008
    sites = {("pass", str(n)): range(4) for n in range(12)}
    evolution = Evolution(sites, functools.partial(toy, seen=seen), 2, 60, seed, method)
    evolution.begin([(0,) * 12])
    for _ in range(150):
        evolution.round(4)
    return evolution


def test_evolution_beats_chance_and_hurdles_spare_the_weak():
    seen = []
    best, chance = (x.ranked()[0].latest for x in (evolved(0, seen=seen), evolved(0, Method(False, False, False))))
    assert best.cost <= 30 and best.error <= 66 < chance.error + 10 * (chance.cost - 30)
    first, second = ([genome for genome, stage in seen if stage == n] for n in (0, 1))
    assert len(set(first)) == len(first) > 2 * len(second) > 0
    assert list(evolved(1).members) == list(evolved(1).members) != list(evolved(2).members)


@pytest.mark.parametrize(
    ("overdrafts", "counts", "kept"),
    [
        ([0.5, 0.9, 2], [6, 4, 2], 4),
        ([1.2, 0.9, 3], [6, 6, 4], 6),
        ([3, 2, 0.7], [6, 8, 10], 10),
        ([3, 0.7], [6, 8], 8),
        ([9], [6], 12),
    ],
)
def test_thinning_follows_the_budget(overdrafts, counts, kept, monkeypatch):
    monkeypatch.setattr(thinning, "blocks", range)
    asked = []

    def attempt(start, count):
        asked.append(count)
        return thinning.Thinned((), count, overdrafts[len(asked) - 1])

    assert thinning.thinnest(12, attempt).graph == kept and asked == counts


def test_training_makes_up_for_blocks_that_are_left_out():
    torch.manual_seed(0)
    model, batch = (
        hf.BertModel(hf.BertConfig(**WIDE | {"num_hidden_layers": 4}, initializer_range=0.1)),
        tokens([5, 30]),
    )
    thinner = thinning.leaving(2, graphopt.trace(model.eval(), SAMPLES))
    assert {name.split(".")[2] for name in thinner.layers} == {"1", "2"}
    cut, trained = (
        graphopt.optimize(model, SAMPLES, [thinner, *more], max_drop=None)
        for more in ([], [Distil(steps=40, rate=0.03, weights="layers")])
    )
    assert error(trained, model, batch) < 0.9 * error(cut, model, batch)
    assert torch.equal(*(x.graph.find("embedding")[0].args[0].tensor for x in (cut, trained)))


def test_a_model_that_is_thinned_twice_is_trained_once_for_each(monkeypatch, steady_clock):
    model, trainings = hf.BertModel(hf.BertConfig(**WIDE | {"num_hidden_layers": 6})).eval(), []
    monkeypatch.setattr(Distil, "train", lambda self, student, *rest: trainings.append(student) or student)
    monkeypatch.setattr("graphopt.searching.schedule.Schedule.warm_start", lambda self: self._optimized())
    monkeypatch.setattr("graphopt.searching.schedule.Schedule.run", lambda *args: None)
    monkeypatch.setattr("graphopt.searching.schedule.with_fewer_heads", lambda *args: [])
    monkeypatch.setattr("graphopt.searching.finalists.Finalists._speedup", lambda self, model: len(self.points) + 0.5)
    fast = graphopt.search(model, SAMPLES, 0.5)
    assert [len(graph.find("ffn")) for graph in trainings] == [3, 2, 1] and len(fast.graph.find("attention")) == 1
    rebuilt = graphopt.optimize(model, SAMPLES, fast.report.recipe, max_drop=None)
    assert rebuilt.report.bytes == pytest.approx(fast.report.bytes, rel=0.05)


def test_seeds_cut_the_heads_that_cost_least_first():
    sites = {("heads", "dear"): range(4), ("heads", "cheap"): range(4), ("experts", "any"): range(2)}

    def screen(genomes, stage):
        return [Estimate(20 - dear - cheap, 10 * dear**2 + cheap**2) for dear, cheap, _ in genomes]

    assert with_fewer_heads((0, 0, 1), sites, screen)[:4] == [(0, 1, 1), (0, 2, 1), (0, 3, 1), (1, 3, 1)]


def test_a_journal_gives_up_on_a_task_that_keeps_killing_the_process(tmp_path):
    def killed():
        raise KeyboardInterrupt

    assert journal.Journal(tmp_path, "job", 0).recall("first", lambda: (1, 2)) == [1, 2]
    for _ in range(2):
        with open(tmp_path / journal.FILE, "a") as file:
            file.write('["half a li')
        with pytest.raises(KeyboardInterrupt):
            journal.Journal(tmp_path, "job", 0).recall("second", killed)
    again = journal.Journal(tmp_path, "job", 0)
    assert again.recall("first", killed) == [1, 2] and again.recall("second", killed) is None
    with pytest.raises(FolderError, match="another model"):
        journal.Journal(tmp_path, "other job", 0)
    with pytest.raises(FolderError, match="other files"):
        journal.Journal(tmp_path.parent, "job", 0)


def slack_model():
    """Its second layer does almost nothing, which a search should find."""
    model = make("bert")[0]
    for layer in model.encoder.layer[1].attention.output.dense, model.encoder.layer[1].output.dense:
        layer.weight.data *= 1e-3
    return model


@pytest.fixture
def steady_clock(monkeypatch):
    """Each task takes a second, so that a busy machine changes nothing."""
    ticks = iter(range(10**9))
    monkeypatch.setattr(journal, "time", type("Clock", (), {"monotonic": lambda: next(ticks)}))
    monkeypatch.setattr("graphopt.searching.api.time", journal.time)
    monkeypatch.setattr("graphopt.passes.base.Context.check_time", lambda self: None)
    monkeypatch.setattr("graphopt.searching.schedule.Distil", lambda *args, **rest: Distil(*args, steps=6, **rest))
    monkeypatch.setattr("graphopt.searching.schedule._LATER_EVOLUTION", 0.3)
    monkeypatch.setattr("graphopt.searching.finalists.Finalists._speedup", lambda self, model: 1e6 / weights(model))


def weights(model):
    return sum(math.prod(node.args[1].shape) for node in model.graph.find("linear")) * 40


def test_a_killed_search_resumes_survives_crashes_and_gives_a_front_that_rebuilds(tmp_path, monkeypatch, steady_clock):
    model, sketched, sketch = slack_model(), [], Sketcher._work

    def unreliable(self, graph, samples):
        sketched.append(graph)
        if len(sketched) in (9, 30):
            raise MemoryError if len(sketched) == 9 else KeyboardInterrupt
        return sketch(self, graph, samples)

    monkeypatch.setattr(Sketcher, "_work", unreliable)
    search = functools.partial(graphopt.search, model, SAMPLES, 0.01, time_limit=600, checkpoint=tmp_path / "search")
    with pytest.raises(KeyboardInterrupt):
        search()
    fast = search()
    view, entries = fast.report.views["search"], map(json.loads, (tmp_path / "search" / journal.FILE).open())
    finished = [entry[0] for entry in entries if isinstance(entry, list) and entry[1:] and entry[0].startswith("[")]
    assert view["crashes"] == ["MemoryError: "] and len(finished) == len(set(finished)) == len(sketched) - 1
    assert view["seconds"] <= 600 and max(fast.report.quality.drop, view["confirmed"]["drop"]) <= 0.01
    assert weights(fast) < 0.7 * weights(graphopt.optimize(model, SAMPLES)) and "(chosen)" in str(fast.report)
    count, repeated = len(sketched), search()
    assert len(sketched) == count and repeated.report.views["search"]["front"] == view["front"]
    for point in view["front"]:
        rebuilt = graphopt.optimize(model, SAMPLES, point["recipe"], max_drop=None)
        assert (
            rebuilt.report.bytes == pytest.approx(point["bytes"], rel=0.05)
            and rebuilt.report.quality.drop < 2 * point["drop"] + 1e-3
        )
    graphopt.compare({"found": fast}, SAMPLES[:4], seconds=0.05).save_html(tmp_path / "page.html")
    assert "(chosen)" in (tmp_path / "page.html").read_text()


def test_a_search_with_no_time_gives_the_default(tmp_path):
    fast = graphopt.search(slack_model(), SAMPLES, time_limit=1e-3)
    assert [step["pass"] for step in fast.report.recipe] == ["int8"] and fast.report.quality.drop <= 0.01
    for options in {"time_limit": 0}, {"max_drop": None}, {"seed": 0.5}:
        with pytest.raises(OptionError, match=next(iter(options))):
            graphopt.search(slack_model(), SAMPLES, **options)


def test_a_search_on_ray_outlives_a_worker(monkeypatch, steady_clock):
    ray = pytest.importorskip("ray")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=2**27)
    sketch_all, processes = cluster.Cluster.sketch_all, []

    def killing(self, tasks, seconds):
        if tasks:
            processes.append(ray.get(self.workers[0].__ray_call__.remote(lambda worker: os.getpid())))
            if len(processes) == 3:
                os.kill(processes[-1], signal.SIGKILL)
        return sketch_all(self, tasks, 300)

    monkeypatch.setattr(cluster.Cluster, "sketch_all", killing)
    try:
        view = graphopt.search(slack_model(), SAMPLES, time_limit=150, ray="auto").report.views["search"]
    finally:
        ray.shutdown()
    assert len(set(processes)) == 2 and view["candidates"] > 10 and not view["crashes"]
