"""Saving and loading."""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import python
from models import tokens
from safetensors.numpy import load_file

import graphopt
from graphopt.ir import run
from graphopt.runtime import folder, processor
from graphopt.runtime.engine import open_library

CALL = "graphopt.load(sys.argv[1])(numpy.array([[5, 9, 33, 0]]), numpy.array([[1, 1, 1, 0]])).logits"


def contents(path):
    return {
        file.relative_to(path): hashlib.sha256(file.read_bytes()).digest() for file in path.rglob("*") if file.is_file()
    }


def test_a_folder_round_trips_whole(classifier, saved, tmp_path, batch):
    loaded = graphopt.load(saved)
    assert torch.equal(loaded(**batch).logits, classifier(**batch).logits)
    assert loaded.report == classifier.report and str(loaded.graph) == str(classifier.graph)
    torch.testing.assert_close(run(loaded.graph, batch)[0], loaded(**batch).logits, atol=0.02, rtol=0)
    before = contents(saved)
    assert len(load_file(saved / "weights.safetensors")) > 20
    assert len({file.stat().st_mode for file in saved.rglob("*.*")}) == 1
    shutil.rmtree(saved)
    loaded.save(tmp_path / "deeper" / "copy")
    assert contents(tmp_path / "deeper" / "copy") == before


@pytest.mark.skipif("avx2" not in processor.family(), reason="the folder holds x86-64 kernels")
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_folder_of_an_earlier_format_opens_whole(version, tmp_path):
    old = graphopt.load(Path(__file__).parent / "folders" / f"format-{version}")
    old.save(tmp_path)
    batch, wanted = tokens([5, 2]), torch.tensor([[0.4536, -0.9220, -0.4578], [0.5650, -0.0179, 0.5866]])
    for model in old, graphopt.load(tmp_path):
        for found in model(**batch).logits, run(model.graph, batch)[0]:
            torch.testing.assert_close(found, wanted, atol=0.02, rtol=0)
        assert model.report.layers["int8 linear"] == [6, 7] and "labels.json" in model.files


def test_serving_imports_neither_torch_nor_tvm(saved):
    code = f"import sys, numpy, graphopt; {CALL}; print(sys.modules.keys() & {{'torch', 'tvm', 'tvm_ffi', 'sympy'}})"
    assert python(code, saved) == "set()"


def test_saving_again_replaces_the_model_but_not_one_that_is_loaded(compiled, classifier, saved, batch):
    old, other = graphopt.load(saved), compiled("bert-eager")[2]
    other.save(saved)
    assert torch.equal(graphopt.load(saved)(**batch).logits, other(**batch).logits)
    assert torch.equal(old(**batch).logits, classifier(**batch).logits)
    assert [path.name for path in saved.parent.iterdir()] == ["model"]


def test_a_folder_holds_no_path_and_no_sample(saved):
    for file in saved.rglob("*.*"):
        content = file.read_bytes()
        assert not any(mark in content for mark in (b"site-packages", b".py", os.fsencode(saved.parent.parent)))
        assert tokens([7, 3, 11, 19])["input_ids"][3].numpy().tobytes() not in content


def test_what_graphopt_did_not_write_is_never_replaced(classifier, saved, tmp_path):
    (tmp_path / "mine").mkdir()
    for file in (tmp_path / "mine" / "thesis.txt", tmp_path / "file", saved / "kernels" / "notes.txt"):
        file.write_text("precious")
    before = contents(tmp_path)
    for destination in (tmp_path / "mine", tmp_path / "file", tmp_path / "file" / "below", saved, tmp_path):
        with pytest.raises(graphopt.FolderError):
            classifier.save(destination)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("after", [0, 7, 12])
def test_a_failed_save_leaves_the_old_folder_whole(compiled, saved, monkeypatch, failure, after):
    before, calls = contents(saved.parent), iter(range(after))

    def fail_later(descriptor):
        if next(calls, None) is None:
            raise failure

    monkeypatch.setattr(os, "fsync", fail_later)
    with pytest.raises(graphopt.FolderError if isinstance(failure, OSError) else KeyboardInterrupt):
        compiled("bert-eager")[2].save(saved)
    assert contents(saved.parent) == before


def test_a_killed_save_leaves_the_old_folder_whole(saved):
    before = contents(saved)
    code = "import os, sys, graphopt; os.fsync = lambda _: os.kill(os.getpid(), 9); p = sys.argv[1]; "
    code += "graphopt.load(p).save(p)"
    assert subprocess.run([sys.executable, "-P", "-c", code, saved]).returncode == -signal.SIGKILL
    assert contents(saved) == before


def test_running_out_of_room_in_the_weights_is_a_folder_error(saved):
    code = """
        import resource, sys, graphopt
        model = graphopt.load(sys.argv[1])
        model.files, model.runner._libraries, model.runner._program = {}, {}, b""
        resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))
        try:
            model.save(sys.argv[1])
        except graphopt.FolderError as error:
            print(error)
    """
    before = contents(saved.parent)
    assert "unchanged" in python(code, saved)
    assert contents(saved.parent) == before


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:90] + bytes([data[90] ^ 1]) + data[91:], None],
    ids=["cut short", "one bit", "missing"],
)
def test_any_damaged_file_is_refused_by_name(saved, damage):
    for file in [file for file in saved.rglob("*.*") if file.stat().st_size > 90]:
        whole = file.read_bytes()
        file.write_bytes(damage(whole)) if damage else file.unlink()
        with pytest.raises(graphopt.FolderError, match=file.name):
            graphopt.load(saved)
        file.write_bytes(whole)


def test_a_newer_format_and_a_stranger_are_refused(saved, tmp_path):
    (saved / folder.MANIFEST).write_text(json.dumps({"format": folder.FORMAT + 1}))
    for path, message in (saved, "upgrade"), (tmp_path, "did not save it"), (tmp_path / "nothing", "not a folder"):
        with pytest.raises(graphopt.FolderError, match=message):
            graphopt.load(path)


def test_a_folder_runs_on_every_older_instruction_set(classifier, saved, batch, monkeypatch):
    for name in processor.runnable(open_library((saved / "kernels" / f"{processor.family()[-1]}.so").read_bytes())):
        monkeypatch.setenv("GRAPHOPT_ISA", name)
        loaded = graphopt.load(saved)
        assert loaded.instruction_set == name
        torch.testing.assert_close(loaded(**batch).logits, classifier(**batch).logits, atol=0.02, rtol=0)


@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or "avx2" not in processor.family(), reason="needs qemu-user on x86"
)
@pytest.mark.parametrize(("cpu", "name"), [("Haswell", "avx2"), ("Nehalem", "x86-64")])
def test_a_folder_runs_on_an_emulated_older_processor(saved, cpu, name, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # it would hold NumPy to the host's instructions
    code = f"import sys, numpy, graphopt; print(graphopt.load(sys.argv[1]).instruction_set, *{CALL}[0])"
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-P", "-c", code, saved]
    found, *logits = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert found == name
    assert list(map(float, logits)) == pytest.approx(list(map(float, python(code, saved).split()[1:])), abs=0.02)


def test_a_damaged_or_unwritable_cache_only_slows_a_build(tmp_path, monkeypatch):
    model, x = torch.nn.Linear(5, 3), torch.ones(2, 5)
    monkeypatch.setenv("GRAPHOPT_CACHE", str(tmp_path))
    wanted = graphopt.optimize(model, [x])(x)
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert torch.equal(graphopt.optimize(model, [x])(x), wanted)
    monkeypatch.setenv("GRAPHOPT_CACHE", str(file))
    assert torch.equal(graphopt.optimize(model, [x])(x), wanted)


def test_a_second_build_compiles_and_times_nothing(monkeypatch):
    model, x = torch.nn.Linear(300, 210), torch.randn(9, 300)
    wanted = graphopt.optimize(model, [x])(x)
    monkeypatch.delattr("graphopt.backends.cpu.library.compile_module")
    monkeypatch.delattr("graphopt.backends.cpu.tuning.time_tiles")
    assert torch.equal(graphopt.optimize(model, [x])(x), wanted)
