"""Pretrained models, downloaded from Hugging Face, on the built-in texts."""

import json
from importlib.resources import files

import torch
import transformers as hf

import graphopt
from graphopt.cli.main import main

TEXTS = (files("graphopt.cli") / "texts.txt").read_text().splitlines()
FITTED, UNSEEN = TEXTS[::2], TEXTS[1::2]


def test_a_sentiment_classifier_keeps_its_answers_at_a_quarter_of_the_size(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = (
        hf.AutoModelForSequenceClassification.from_pretrained(name),
        hf.AutoTokenizer.from_pretrained(name),
    )
    graphopt.optimize(model, [tokenizer(text, return_tensors="pt") for text in FITTED], tokenizer=tokenizer).save(
        tmp_path
    )
    fast, batch = graphopt.load(tmp_path), tokenizer(UNSEEN, padding=True, return_tensors="pt")
    assert (fast(**batch).logits.softmax(1) - model(**batch).logits.softmax(1)).abs().mean() < 0.01
    assert fast.report.layers["int8 linear"] == [26, 27]
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 0.28 * fast.report.original_bytes


def test_a_sentence_encoder_keeps_its_vectors_through_the_command_line(tmp_path, capfd):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    for file, texts in ("fitted.txt", FITTED), ("unseen.txt", UNSEEN):
        (tmp_path / file).write_text("\n".join(texts))
    assert main(["optimize", name, "--data", str(tmp_path / "fitted.txt"), "-o", str(tmp_path / "fast")]) == 0
    capfd.readouterr()
    assert main(["run", str(tmp_path / "fast"), "--data", str(tmp_path / "unseen.txt")]) == 0
    found = torch.tensor([json.loads(line)["sentence_embedding"] for line in capfd.readouterr().out.splitlines()])
    batch = hf.AutoTokenizer.from_pretrained(name)(UNSEEN, padding=True, return_tensors="pt")
    pooled = (hf.AutoModel.from_pretrained(name)(**batch)[0] * batch["attention_mask"][..., None]).sum(1)
    assert (found * torch.nn.functional.normalize(pooled)).sum(1).mean() > 0.998
