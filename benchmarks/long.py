"""Block-sparse attention: how it scales, and what it keeps of tasks that need a long reach."""

import argparse
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from workloads import Head, read

import graphopt

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TIMED = """
import sys, time, numpy
path, length = sys.argv[1], int(sys.argv[2])
if path.endswith(".onnx"):
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(sys.argv[3])
    session = onnxruntime.InferenceSession(path, options)
    model = lambda **inputs: session.run(None, inputs)
else:
    from graphopt import load
    model = load(path, int(sys.argv[3]))
def megabytes(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name)) / 1e3
def seconds(length):
    ids, start = numpy.random.default_rng(0).integers(5, 999, (1, length)), time.perf_counter()
    model(input_ids=ids, attention_mask=numpy.ones_like(ids))
    return time.perf_counter() - start
seconds(8)
open("/proc/self/clear_refs", "w").write("5")
before = megabytes("VmRSS")
print(1e3 * numpy.median([seconds(length) for _ in range(3 * 32768 // length // 2 + 2)]), megabytes("VmHWM") - before)
"""


def scaling(args: argparse.Namespace) -> None:
    """Four narrow layers with random weights, all of them sparse. The memory is what a call adds at its peak."""
    with tempfile.TemporaryDirectory() as scratch:
        for choice in ("random", "content"):
            folder = (args.folder or Path(scratch)) / choice
            if not folder.exists():
                build_for_scaling(choice, folder)
            for path in () if args.build_only else (folder, folder.with_suffix(".onnx")):
                commands = ([sys.executable, "-P", "-c", TIMED, path, x, str(args.threads)] for x in ("4096", "32768"))
                short, long = (np.array(subprocess.check_output(command).split(), float) for command in commands)
                cells = (f"{x:.0f} to {y:.0f} {unit} ({y / x:.1f}x)" for x, y, unit in zip(short, long, ("ms", "MB")))
                print(f"{path.name:14}", ", ".join(cells), flush=True)


def build_for_scaling(choice: str, folder: Path) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 576, "num_attention_heads": 6, "num_hidden_layers": 4}
    model = Head(hf.ModernBertModel(hf.ModernBertConfig(**sizes, global_attn_every_n_layers=1)), "last_hidden_state")
    samples = [(ids, torch.ones_like(ids)) for ids in torch.randint(5, 999, (3, 1, 1280))]
    fast = graphopt.optimize(model, samples, [f"bigbird:extra=3:choice={choice}", "int8"], max_drop=None)
    fast.save(folder)
    fast.export_onnx(folder.with_suffix(".onnx"))


class Answers(torch.nn.Module):
    """A masked language model's scores at some positions."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, places: torch.Tensor) -> dict[str, torch.Tensor]:
        states = self.model.model(input_ids=input_ids).last_hidden_state
        chosen = states.gather(1, places[..., None].expand(-1, -1, states.shape[-1]))
        return {"logits": self.model.decoder(self.model.head(chosen))}


def planted(args: argparse.Namespace) -> None:
    """A passage stands twice in another article, far apart and away from the global blocks. The second lacks words."""
    name, length, count, chance = "answerdotai/ModernBERT-base", 2048, 32, random.Random(0)
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), Answers(hf.AutoModelForMaskedLM.from_pretrained(name))

    def row(article: list[int], other: list[int]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        ids, passage = (
            torch.tensor([tokenizer.cls_token_id, *article[: length - 2], tokenizer.sep_token_id]),
            other[-900:][:256],
        )
        first, second = (chance.randrange(start, start + 384) for start in (128, 1216))
        ids[first : first + 256] = ids[second : second + 256] = torch.tensor(passage)
        rarest = sorted(range(2, 254, 3), key=lambda at: article.count(passage[at]))[:count]
        answers = ids[places := second + torch.tensor(rarest)]
        return {"input_ids": ids.index_fill(0, places, tokenizer.mask_token_id)[None], "places": places[None]}, answers

    def rows(part: str, most: int) -> list[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        texts = [x["text"] for x in read(args.data, f"wikitext2/{part}")]
        long = [
            ids for ids in tokenizer(texts, add_special_tokens=False, verbose=False).input_ids if len(ids) >= length
        ]
        return [*map(row, long[:most], long[1:])]

    train, test = rows("train", 4), rows("eval", 12)
    variants = {
        "dense": (["int8:bits=8"], None),
        "itc": (["bigbird:preset=itc", "int8:bits=8"], None),
        "budget": (["bigbird", "int8:bits=8"], args.max_drop),
    }
    for label in args.only or variants:
        fast = graphopt.optimize(model.eval(), [inputs for inputs, _ in train], *variants[label])
        right = torch.cat([fast(**inputs)["logits"][0].argmax(-1) == answers for inputs, answers in test])
        layers = fast.report.views.get("bigbird", {"layers": [{"work": 1}]})["layers"]
        work = np.mean([layer["work"] for layer in layers])
        print(f"{label:12}{right.float().mean():.1%} of {len(right)} right, {work:.0%} of the work;", end=" ")
        print(fast.report.quality, fast.report.quality.outputs, flush=True)


def articles(data: Path, part: str, length: int) -> list[dict[str, torch.Tensor]]:
    tokenizer = hf.AutoTokenizer.from_pretrained(MINILM)
    options = {"truncation": True, "max_length": length, "return_token_type_ids": False, "return_tensors": "pt"}
    return [dict(tokenizer(row["text"], **options)) for row in read(data, f"wikitext2/{part}")]


@torch.no_grad()
def extended(args: argparse.Namespace) -> None:
    """Finds the article that a sentence was taken out of, among all 60, with an encoder of 512 positions."""
    tokenizer, model = hf.AutoTokenizer.from_pretrained(MINILM), Head(hf.AutoModel.from_pretrained(MINILM), "mean")
    chance, documents, queries = random.Random(0), [], []
    for number, article in enumerate(read(args.data, "wikitext2/eval") + read(args.data, "wikitext2/train")):
        sentences = re.split(r"(?<=\.) ", article["text"][:17_000])
        long = [sentence for sentence in sentences if len(sentence) > 80]
        taken = chance.sample(long, min(len(long) // 4, 20)) if number < 24 else []
        queries += [(number, sentence) for sentence in taken]
        documents.append(" ".join(sentence for sentence in sentences if sentence not in taken))

    def embed(encoder: Any, texts: list[str], length: int) -> torch.Tensor:
        options = {"truncation": True, "max_length": length, "return_token_type_ids": False, "return_tensors": "pt"}
        return torch.cat([encoder(**tokenizer(text, **options)) for text in texts])

    def in_tiles(input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = torch.cat([model.model(tile).last_hidden_state for tile in input_ids.split(512, 1)], 1)
        return torch.nn.functional.normalize(states.mean(1))

    owners, asked = torch.tensor([number for number, _ in queries]), embed(model.eval(), [x for _, x in queries], 512)

    def show(label: str, encoder: Any, length: int, note: object = "") -> None:
        found = (asked @ embed(encoder, documents, length).T).argmax(1) == owners
        print(f"{label:28}{found.float().mean():.1%} of {len(found)} found first", note, flush=True)

    show("truncated", model, 512)
    show("each tile apart", in_tiles, 4096)
    for label, limit in ("joined", "seconds=0.000001"), ("joined and distilled", f"steps={args.steps}"):
        passes = [f"bigbird:positions=4096:{limit}", "int8:bits=8"]
        fast = graphopt.optimize(model, articles(args.data, "train", 4096), passes, max_drop=None)
        show(label, fast, 4096, fast.report.quality)


def main() -> None:
    studies = {study.__name__: study for study in (scaling, planted, extended)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--data", type=Path, default=Path.home() / ".cache/graphopt-data")
    parser.add_argument("--folder", type=Path, help="keeps the scaling study's builds, and reuses them")
    parser.add_argument("--build-only", action="store_true", help="leaves the scaling study untimed")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="*", help="the planted study's variants")
    parser.add_argument("--max-drop", type=float, default=0.05, help="the planted study's budget")
    parser.add_argument("--steps", type=int, default=24, help="of distillation")
    args = parser.parse_args()
    studies[args.study](args)


if __name__ == "__main__":
    main()
