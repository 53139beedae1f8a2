"""What int8 costs models that generate, and how fast they decode. Nothing that is scored was fitted to."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from contenders import tensors
from sacrebleu import BLEU
from sacrebleu.significance import PairedTest
from workloads import LANGUAGES, prompts, read, teacher_forced

import graphopt
from graphopt.comparing.timing import race

RECIPES = {
    "float32": [],
    "per-token int8": None,
    "fixed ranges": ["int8:ranges=fixed"],
    "learnt ranges": ["int8:ranges=learnt"],
}


def translation(args: argparse.Namespace) -> None:
    """Greedy BLEU on the whole test set, with the p-value of a paired bootstrap against float32."""
    name = args.model or "google-t5/t5-small"
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    train, test = (read(args.data, f"wmt_{args.pair}/{part}") for part in ("train", "eval"))
    samples = [
        tensors(x) for x in teacher_forced(name, model, sorted(train, key=lambda x: len(x["text"])), args.pair, 8)
    ]
    test, systems = sorted(test, key=lambda row: len(row["text"])), []
    for label in dict.fromkeys(["float32", *(args.only or RECIPES)]):
        start = time.perf_counter()
        fast = graphopt.optimize(model, samples, RECIPES[label], 0.01 if label == "per-token int8" else None)
        built, batches = time.perf_counter() - start, prompts(name, test, args.pair, 64)
        written = [row for batch in batches for row in fast.generate(**batch, max_new_tokens=256)]
        systems.append((label, tokenizer.batch_decode(written, skip_special_tokens=True)))
        references = [[row["target"] for row in test]]
        result = PairedTest([systems[0], ("", systems[-1][1])], {"BLEU": BLEU()}, references, "bs")()[1]["BLEU"][1]
        size, kl = (
            fast.report.original_bytes / fast.report.bytes,
            fast.report.quality.outputs["logits"]["KL divergence"],
        )
        chance = f"p = {result.p_value:.2f}, " * (len(systems) > 1)
        print(
            f"{label:16}BLEU {result.score:.2f}, {chance}KL {kl:.4f}, {size:.2f}x smaller, built in {built:.0f} s",
            flush=True,
        )


def completion(args: argparse.Namespace) -> None:
    """Perplexity on WikiText-2, of a forward pass and through the cache, and tokens a second for one prompt."""
    import ctranslate2

    name = args.model or "distilbert/distilgpt2"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    texts = ("\n".join(row["text"] for row in read(args.data, f"wikitext2/{part}")) for part in ("train", "eval"))
    train, test = (torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, 256, 256) for text in texts)
    test = test[:: len(test) // 32][:32]
    with tempfile.TemporaryDirectory() as scratch:
        graphopt.optimize(model, [{"input_ids": row[None]} for row in train]).save(f"{scratch}/ours")
        ctranslate2.converters.TransformersConverter(name).convert(f"{scratch}/theirs", quantization="int8")
        fast, metric = graphopt.load(f"{scratch}/ours"), graphopt.perplexity({"input_ids": x[None]} for x in test)
        stepped = zip(fast.decoder.forced({"input_ids": test.numpy()}), test.T[1:])
        losses = [torch.nn.functional.cross_entropy(torch.from_numpy(scores), ids) for scores, ids in stepped]
        found = {"original": 1 / metric(model), "forward": 1 / metric(fast), "cache": float(np.exp(np.mean(losses)))}
        print(fast.report)
        print(*(f"{label} {x:.2f} ({x / found['original'] - 1:+.2%})" for label, x in found.items()), sep="; ")
        prompt, new = test[:1, :32].numpy(), 128
        for threads in 1, 2:
            ours = graphopt.load(f"{scratch}/ours", threads)
            theirs = ctranslate2.Generator(f"{scratch}/theirs", intra_threads=threads, compute_type="int8")
            words, limits = [tokenizer.convert_ids_to_tokens(prompt[0])], {"max_length": new, "min_length": new}
            own, peer = medians(
                lambda ours=ours: ours.generate(prompt, max_new_tokens=new, min_new_tokens=new, do_sample=False),
                lambda theirs=theirs, words=words, limits=limits: theirs.generate_batch(
                    words, include_prompt_in_result=False, **limits
                ),
            )
            stream, ceiling = ours.report.bytes * new / own / 1e9, bandwidth(ours.report.bytes, threads) / 1e9
            print(
                f"threads {threads}: {new / own:.0f} tokens/s, CTranslate2 {new / peer:.0f} ({peer / own:.2f}x);",
                end=" ",
            )
            print(f"weights at {stream:.1f} GB/s, {stream / ceiling:.0%} of a plain read's {ceiling:.1f}", flush=True)


def medians(*calls: Callable[[], Any]) -> list[float]:
    return [timings.percentiles(50)[0] for timings in race([[call] for call in calls], seconds=0)]


def bandwidth(size: int, threads: int) -> float:
    """Bytes a second, when so many are read again and again."""
    torch.set_num_threads(threads)
    values = torch.from_numpy(np.ones(size // 4, np.float32))  # NumPy's memory is on huge pages, as weights are
    return 20 * size / medians(lambda: [values.sum() for _ in range(20)])[0]


def main() -> None:
    studies = {study.__name__: study for study in (translation, completion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--model")
    parser.add_argument("--pair", choices=LANGUAGES, default="en_de", help="read from wmt_PAIR/train and eval")
    parser.add_argument("--only", nargs="*", choices=RECIPES)
    parser.add_argument("--data", type=Path, default=Path.home() / ".cache/graphopt-data")
    args = parser.parse_args()
    studies[args.study](args)


if __name__ == "__main__":
    main()
