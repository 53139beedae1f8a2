"""Real jobs to race on: a pretrained model, unlabelled samples, and scored batches."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf

Batch = dict[str, np.ndarray]
Row = dict[str, Any]


@dataclass
class Scored:
    batches: list[Batch]
    score: Callable[[list[np.ndarray]], float]


@dataclass
class Workload:
    checkpoint: str
    model: torch.nn.Module
    metric: str
    samples: list[Batch]  # unlabelled inputs for an optimiser
    test: Scored  # timed and judged; no optimiser sees it
    validation: Scored | None = None  # labelled inputs for an optimiser
    generation: dict[str, Any] = field(default_factory=dict)  # if set, the job is `generate` with these options


class Head(torch.nn.Module):
    """Reduces a Hugging Face model to the one tensor that the job needs."""

    def __init__(self, model: torch.nn.Module, output: str) -> None:
        super().__init__()
        self.model, self.output = model, output

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        result = self.model(input_ids=input_ids, attention_mask=attention_mask, **types)
        if self.output != "mean":
            return result[self.output]
        mask = attention_mask.unsqueeze(-1).to(result.last_hidden_state.dtype)
        return torch.nn.functional.normalize((result.last_hidden_state * mask).sum(1) / mask.sum(1), dim=-1)


def read(data: Path, name: str) -> list[Row]:
    return [json.loads(line) for line in (data / f"{name}.jsonl").read_bytes().splitlines()]


def shuffled(rows: list[Row]) -> list[Row]:
    return [rows[i] for i in np.random.default_rng(0).permutation(len(rows))]


def encode(checkpoint: str, rows: Sequence[Row], size: int) -> list[Batch]:
    """Batches of `size` rows in the order given, each padded to its longest row."""
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint)
    batches = []
    for start in range(0, len(rows), size):
        chunk = rows[start : start + size]
        columns = [[row[key] for row in chunk] for key in ("text", "text_pair") if key in chunk[0]]
        batches.append(dict(tokenizer(*columns, padding=True, truncation=True, max_length=512, return_tensors="np")))
    return batches


def classify(data: Path, checkpoint: str, size: int) -> Workload:
    """Sentiment of SST-2 sentences, in arrival order as a server sees them."""

    def scored(rows: list[Row], size: int) -> Scored:
        labels = [row["label"] for row in rows]
        return Scored(
            encode(checkpoint, rows, size), lambda out: float(np.mean(np.concatenate(out).argmax(-1) == labels))
        )

    model = Head(hf.AutoModelForSequenceClassification.from_pretrained(checkpoint), "logits")
    samples = encode(checkpoint, shuffled(read(data, "sst2/train")), size)
    validation = scored(read(data, "sst2/valid"), 32)
    test = scored(shuffled(read(data, "sst2/eval")), size)
    return Workload(checkpoint, model, "accuracy", samples, test, validation)


def embed(data: Path, checkpoint: str) -> Workload:
    """STS-B sentences, sorted by length first as sentence-transformers does, so padding is slight."""
    from scipy.stats import spearmanr

    def sentences(pairs: list[Row]) -> list[Row]:
        return [{"text": pair[key]} for pair in pairs for key in ("text", "text_pair")]

    def scored(pairs: list[Row]) -> Scored:
        rows = sentences(pairs)
        order = np.argsort([len(row["text"]) for row in rows], kind="stable")

        def score(outputs: list[np.ndarray]) -> float:
            vectors = np.concatenate(outputs)[np.argsort(order)]
            return float(
                spearmanr((vectors[0::2] * vectors[1::2]).sum(-1), [pair["label"] for pair in pairs]).statistic
            )

        return Scored(encode(checkpoint, [rows[i] for i in order], 32), score)

    model = Head(hf.AutoModel.from_pretrained(checkpoint), "mean")
    train = shuffled(read(data, "stsb/train"))
    samples = encode(checkpoint, sentences(train[1000:]), 32)
    return Workload(checkpoint, model, "spearman", samples, scored(read(data, "stsb/eval")), scored(train[:1000]))


def rerank(data: Path, checkpoint: str) -> Workload:
    """One call per question: its own SQuAD paragraph first, then seven neighbouring paragraphs."""

    def scored(rows: list[Row], questions: int) -> Scored:
        paragraphs = list(dict.fromkeys(row["text_pair"] for row in rows))
        pairs = [
            {
                "text": row["text"],
                "text_pair": paragraphs[(paragraphs.index(row["text_pair"]) + step) % len(paragraphs)],
            }
            for row in rows[:: len(rows) // questions][:questions]
            for step in (0, -3, -2, -1, 1, 2, 3, 4)
        ]
        return Scored(encode(checkpoint, pairs, 8), lambda out: float(np.mean([1 / (s >= s[0]).sum() for s in out])))

    model = Head(hf.AutoModelForSequenceClassification.from_pretrained(checkpoint), "logits")
    train = read(data, "squad/train")
    samples = scored(train[200:], 200).batches
    return Workload(checkpoint, model, "MRR", samples, scored(read(data, "squad/eval"), 100), scored(train[:200], 100))


def fill(data: Path, checkpoint: str, length: int) -> Workload:
    """Hidden states of full, unpadded WikiText windows, scored by the float masked-LM head (not timed)."""
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint)
    lm = hf.AutoModelForMaskedLM.from_pretrained(checkpoint).eval()
    head = torch.nn.Sequential(*(part for part in lm.children() if part is not lm.base_model))
    rng = np.random.default_rng(0)

    def scored(articles: list[Row], tokens: int) -> Scored:
        ids = tokenizer("\n".join(row["text"] for row in articles), add_special_tokens=False, verbose=False).input_ids
        starts = np.linspace(0, len(ids) - length, tokens // length, dtype=int)
        truth = np.array(
            [[tokenizer.cls_token_id, *ids[at : at + length - 2], tokenizer.sep_token_id] for at in starts]
        )
        hidden = (rng.random(truth.shape) < 0.15) & ~np.isin(truth, tokenizer.all_special_ids)
        masked = np.where(hidden, tokenizer.mask_token_id, truth)

        @torch.no_grad()
        def score(outputs: list[np.ndarray]) -> float:
            return float(
                np.mean(head(torch.from_numpy(np.concatenate(outputs)[hidden])).argmax(-1).numpy() == truth[hidden])
            )

        return Scored([{"input_ids": row, "attention_mask": np.ones_like(row)} for row in masked[:, None]], score)

    model = Head(lm.base_model, "last_hidden_state")
    train, test = read(data, "wikitext2/train"), read(data, "wikitext2/eval")
    samples = scored(train[8:], 2**16).batches
    return Workload(checkpoint, model, "masked accuracy", samples, scored(test, 2**14), scored(train[:8], 2**14))


LANGUAGES = {"en_de": "English to German", "en_fr": "English to French"}


def prompts(checkpoint: str, rows: Sequence[Row], pair: str, size: int) -> list[Batch]:
    return encode(checkpoint, [{"text": f"translate {LANGUAGES[pair]}: {row['text']}"} for row in rows], size)


def teacher_forced(checkpoint: str, model: Any, rows: Sequence[Row], pair: str, size: int) -> list[Batch]:
    targets = (x["input_ids"] for x in encode(checkpoint, [{"text": row["target"]} for row in rows], size))
    shifted = (model.prepare_decoder_input_ids_from_labels(torch.from_numpy(ids)).numpy() for ids in targets)
    return [x | {"decoder_input_ids": ids} for x, ids in zip(prompts(checkpoint, rows, pair, size), shifted)]


def translate(data: Path, checkpoint: str, size: int, sentences: int) -> Workload:
    """Greedy English to German on WMT news, in arrival order."""
    import sacrebleu

    tokenizer, model = (
        hf.AutoTokenizer.from_pretrained(checkpoint),
        hf.AutoModelForSeq2SeqLM.from_pretrained(checkpoint),
    )

    def scored(rows: list[Row], size: int) -> Scored:
        def score(outputs: list[np.ndarray]) -> float:
            texts = [text for ids in outputs for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
            return sacrebleu.corpus_bleu(texts, [[row["target"] for row in rows]]).score

        return Scored(prompts(checkpoint, rows, "en_de", size), score)

    train, test = shuffled(read(data, "wmt_en_de/train")), shuffled(read(data, "wmt_en_de/eval"))
    samples, options = (
        teacher_forced(checkpoint, model, train[320:], "en_de", 32),
        {"max_new_tokens": 128, "num_beams": 1},
    )
    return Workload(
        checkpoint, model, "BLEU", samples, scored(test[:sentences], size), scored(train[:320], 32), options
    )


SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WORKLOADS: dict[str, Callable[..., Workload]] = {
    "classify-1": partial(classify, checkpoint=SST2, size=1),
    "classify-32": partial(classify, checkpoint=SST2, size=32),
    "embed": partial(embed, checkpoint="sentence-transformers/all-MiniLM-L6-v2"),
    "rerank": partial(rerank, checkpoint="cross-encoder/ms-marco-MiniLM-L6-v2"),
    "full-128": partial(fill, checkpoint="google-bert/bert-base-uncased", length=128),
    "long-4096": partial(fill, checkpoint="answerdotai/ModernBERT-base", length=4096),
    "long-8192": partial(fill, checkpoint="answerdotai/ModernBERT-base", length=8192),
    "translate-1": partial(translate, checkpoint="google-t5/t5-small", size=1, sentences=320),
    "translate-32": partial(translate, checkpoint="google-t5/t5-small", size=32, sentences=960),
}
