"""Tests the Switch Transformer's claim: at equal work for each token and equal steps, experts beat a dense model.

    python examples/switch.py TRAIN.jsonl TEST.jsonl

Each line of the files is {"text": ...}. Every model starts from the same random weights, sees the same batches, and is
compiled before it is scored.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer
from torch.nn import functional as F

import graphopt

VOCABULARY, LENGTH, BATCH, EXPERTS = 1024, 128, 8, 8


def windows(*paths: Path) -> list[torch.Tensor]:
    texts = [[json.loads(line)["text"] for line in path.read_bytes().splitlines()] for path in paths]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[0], VOCABULARY, show_progress=False)
    ids = (torch.tensor(tokenizer.encode("\n".join(parts)).ids) for parts in texts)
    return [row.unfold(0, LENGTH, LENGTH) for row in ids]


def loss(model, ids: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def trained(train: torch.Tensor, passes: list, balance: float, steps: int, seed: int) -> graphopt.Model:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 3}
    dense, samples = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, **sizes)), list(train.split(BATCH)[:24])
    model = graphopt.trainable(dense, samples, passes, balance=balance)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for rows in torch.randint(len(train), (steps, BATCH), generator=torch.Generator().manual_seed(seed)):
        optimizer.zero_grad()
        (loss(model, train[rows]) + model.auxiliary_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    return graphopt.optimize(model, samples, passes=[])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs=2, type=Path)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--capacities", nargs="+", type=float, default=[1, 1.25, 2])
    args = parser.parse_args()
    train, test = windows(*args.files)
    print("| Model | Capacity factor | Balance loss | Perplexity | Busiest expert's share |\n|---|---|---|---|---|")
    for capacity, balance in [(None, 0), *((capacity, x) for capacity in args.capacities for x in (0, 0.01))]:
        passes = [graphopt.Experts(method="upcycle", count=EXPERTS, capacity=capacity)] if capacity else []
        model = trained(train, passes, balance, args.steps, args.seed)
        perplexity = (sum(loss(model, ids) * len(ids) for ids in test.split(BATCH)) / len(test)).exp()
        loads = [share for layer in model.report.views.get("experts", {}).get("layers", []) for share in layer["loads"]]
        cells = ("Switch", capacity, balance, f"{max(loads):.0%}") if loads else ("Dense", "", "", "")
        print("| {} | {} | {} | {perplexity:.1f} | {} |".format(*cells, perplexity=perplexity), flush=True)


if __name__ == "__main__":
    main()
