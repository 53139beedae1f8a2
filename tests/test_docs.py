"""The manual's snippets, run where each name that they use is a tiny model or file. Time limits are cut."""

import contextlib
import glob
import json
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from gpus import HOPPER, REAL, needs_compilers, real_capability, using
from models import TINY, WIDE, make, tokens
from test_cli import TEXTS, WORDS

import graphopt
from graphopt.cli.main import main

ROOT = Path(__file__).parent.parent
SMALL = {**TINY, "num_hidden_layers": 1}
# These set up an environment, need NVIDIA's server, or are benchmarks, as all on the performance page are.
NOT_RUN = re.compile(r"python\S+ -m venv|tests/run|tritonserver|python \S+\.pyz?\b")


def snippets(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def classifier():
    return hf.BertForSequenceClassification(hf.BertConfig(**WIDE, max_position_embeddings=40))


def save_with_tokenizer(model, path, kind=hf.BertTokenizer):
    model.save_pretrained(path)
    kind({word: number for number, word in enumerate(WORDS)}).save_pretrained(path)


def write_rows(path, count, **columns):
    chance = random.Random(0)
    texts = (" ".join(chance.choices(WORDS[5:], k=chance.randint(3, 30))) for _ in range(count))
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(json.dumps({"text": text, **columns}) for text in texts))


def classifying():
    model, batch = classifier().eval(), tokens([9, 4, 13])
    for path in ("MODEL", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"):
        save_with_tokenizer(model, path)
    write_rows("rows.jsonl", 400), write_rows("examples/sentences.jsonl", 24)
    Path("rows.csv").write_text("\n".join(["text", *(f'"{text}"' for text in TEXTS)]))
    return {
        "model": model,
        "batch": batch,
        "samples": [tokens([17, 9, 30, 22, 13, 26], seed=seed) for seed in range(60)],
        "accuracy": lambda model: float(model(**batch).logits.softmax(1)[:, 0].mean()),
        "loader": [(batch, torch.tensor([0, 1, 1]))],
        "cross_entropy": torch.nn.functional.cross_entropy,
        "ids": batch["input_ids"],
        "mask": batch["attention_mask"],
    }


def already_built():
    names = classifying()
    assert main(["optimize", "MODEL", "--data", "rows.csv", "-o", "fast"]) == 0
    return names | {"fast": graphopt.load("fast")}


def comparing():
    names = already_built()
    names["fast"].export_onnx("model.onnx")
    assert main(["compare", "MODEL", "fast/", "--data", "rows.csv", "--json", "old.json"]) == 0
    return names | {"samples": names["samples"][:2]}


def writing():
    config = hf.T5Config(**SMALL, num_decoder_layers=1, d_kv=10, d_ff=80, decoder_start_token_id=4)
    save_with_tokenizer(hf.T5ForConditionalGeneration(config), "google-t5/t5-small", hf.DistilBertTokenizer)
    write_rows("pairs.jsonl", 24, target="a good film")
    Path("english.txt").write_text("\n".join(TEXTS))
    config = hf.GPT2Config(**SMALL, bos_token_id=1, eos_token_id=2, pad_token_id=0, n_positions=300)
    model, batch = hf.GPT2LMHeadModel(config).eval(), tokens([9, 4], "left")
    return {
        "model": model,
        "samples": [tokens([7, 3, 11, 19], seed=seed) for seed in range(4)],
        "batch": batch,
        "calls": [batch],
        "tokenizer": SimpleNamespace(decode=lambda ids, **options: TEXTS[0]),
        "references": TEXTS[:1] * 2,
        "train": lambda module: module.train()(**batch).logits.sum().backward(),
    }


def long():
    encoder = make("bert")[0]
    model = hf.BertModel(hf.BertConfig(**SMALL, intermediate_size=80, max_position_embeddings=1500)).eval()
    return {"model": model, "encoder": encoder, "long_samples": [tokens([1400], seed=seed) for seed in range(8)]}


SETTINGS = {
    "README": lambda: classifying() | writing(),
    "comparing": comparing,
    "deploying": already_built,
    "generation": writing,
    "long-inputs": long,
    "onnx": already_built,
}


def run_commands(text):
    for line in re.split(r"(?:&&)?\n", text.replace("\\\n", "").strip()):
        if NOT_RUN.match(line):
            continue
        program, *arguments = (name for word in shlex.split(line, comments=True) for name in glob.glob(word) or [word])
        if program == "pip":
            command = [sys.executable, "-m", "pip", *arguments, "--no-deps", "--target", "site"]
            subprocess.run(command, check=True, capture_output=True)
        else:
            assert program == "graphopt"
            assert main(arguments) in (0, *[3] * ("--min-speedup" in arguments)), line


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[needs_compilers] * (page.stem == "gpu"))
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        if snippets(page) and page.stem != "performance"
    ],
)
def test_every_snippet_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setitem(graphopt.compare.__kwdefaults__, "seconds", 0)
    monkeypatch.setattr("graphopt.passes.bigbird.Distil", lambda seconds, steps: graphopt.Distil(steps=1))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "cuda", lambda x: x)
    torch.manual_seed(0)
    names = {"graphopt": graphopt, "torch": torch, **SETTINGS.get(page.stem, classifying)()}
    with using(REAL if real_capability() else HOPPER) if page.stem == "gpu" else contextlib.nullcontext():
        for language, text in snippets(page):
            text = re.sub(r"(time.limit[= ])\d+", r"\g<1>1", text)
            exec(text, names) if language == "python" else run_commands(text)
