"""What fixed widths of experts keep of three models, beside static pruning. Nothing that is scored was fitted to."""

import argparse
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from contenders import tensors
from workloads import WORKLOADS, Batch, read

import graphopt

Case = tuple[torch.nn.Module, list[Batch], Callable[[Any], str]]


def against_original(name: str, data: Path, measure: Callable[[np.ndarray, np.ndarray], str]) -> Case:
    work = WORKLOADS[name](data)

    @torch.no_grad()
    def outputs(model: Any) -> list[np.ndarray]:
        return [model(**tensors(batch)).numpy() for batch in work.test.batches]

    wanted = outputs(work.model.eval())

    def score(model: Any) -> str:
        found = outputs(model)
        scores = f"{work.metric} {work.test.score(found):.4f} (from {work.test.score(wanted):.4f})"
        return f"{measure(np.concatenate(found), np.concatenate(wanted))}, {scores}"

    return work.model, work.samples, score


def distilbert(data: Path) -> Case:
    return against_original("classify-32", data, lambda x, y: f"agrees on {np.mean(x.argmax(1) == y.argmax(1)):.1%}")


def minilm(data: Path) -> Case:
    return against_original("embed", data, lambda x, y: f"cosine {np.mean((x * y).sum(1)):.3f}")


def distilgpt2(data: Path) -> Case:
    name = "distilbert/distilgpt2"
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), hf.AutoModelForCausalLM.from_pretrained(name).eval()
    texts = ("\n".join(row["text"] for row in read(data, f"wikitext2/{part}")) for part in ("train", "eval"))
    train, test = (torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, 512, 512) for text in texts)

    @torch.no_grad()
    def perplexity(model: Any) -> float:
        rows = test[:: len(test) // 16][:16]
        losses = [torch.nn.functional.cross_entropy(model(input_ids=x[None]).logits[0, :-1], x[1:]) for x in rows]
        return float(torch.stack(losses).mean().exp())

    original = perplexity(model)

    def score(fast: Any) -> str:
        return f"perplexity {(found := perplexity(fast)):.1f} (from {original:.1f}: {found / original - 1:+.1%})"

    return model, [{"input_ids": row[None].numpy()} for row in train], score


CASES = {"distilbert": (distilbert, 0.25), "minilm": (minilm, 0.25), "distilgpt2": (distilgpt2, 0.5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CASES)
    parser.add_argument("--passes", nargs="+", default=["experts", "prune"], help="each is given the width, and int8")
    parser.add_argument("--data", type=Path, default=Path.home() / ".cache/graphopt-data")
    args = parser.parse_args()
    make, keep = CASES[args.model]
    model, samples, score = make(args.data)
    for names in args.passes:
        first, *others = names.split(",")
        start, passes = time.perf_counter(), [f"{first}:keep={keep}", *others, "int8"]
        fast = graphopt.optimize(model, [tensors(batch) for batch in samples], passes, max_drop=None)
        cost = f"{time.perf_counter() - start:.0f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
        print(f"{names}: {score(fast)}; {fast.report.bytes / 1e6:.0f} MB; built in {cost}", flush=True)


if __name__ == "__main__":
    main()
