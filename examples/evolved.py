"""The Evolved Transformer's cells (So et al. 2019), trained briefly beside a plain Transformer of the same size.

    python examples/evolved.py TRAIN.jsonl TEST.jsonl

Each line of the files is {"text": ..., "target": ...}. Both models see the same batches, and are compiled before they
are scored.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from torch import nn
from torch.nn import functional as F

import graphopt

VOCABULARY, LONGEST, BATCH, PAD = 1024, 64, 16, 0


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.query, self.out = heads, nn.Linear(width, width), nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)

    def forward(self, x, source=None, real=None):
        """Causal, unless it is told which keys are real."""
        parts = self.query(x), *self.key_value(x if source is None else source).chunk(2, -1)
        parts = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(
            *parts, None if real is None else real[:, None, None], is_causal=real is None
        )
        return self.out(y.transpose(1, 2).flatten(2))


class Convolution(nn.Module):
    def __init__(self, inputs, outputs, taps, separable=True, causal=False):
        super().__init__()
        self.is_causal, middle = causal, inputs if separable else outputs
        self.mix = nn.Conv1d(
            inputs, middle, taps, padding=(taps - 1) // (1 if causal else 2), groups=inputs if separable else 1
        )
        self.out = nn.Linear(inputs, outputs) if separable else nn.Identity()

    def forward(self, x, real=None):
        y = self.mix((x if real is None else x * real[..., None]).mT).mT
        return self.out(y[:, : x.shape[1]] if self.is_causal else y)


def widened(x, width):
    """A narrower branch is padded with zero channels."""
    return F.pad(x, (0, width - x.shape[-1]))


def feed_forward(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))


class EvolvedEncoder(nn.Module):
    def __init__(self, d, heads):
        super().__init__()
        self.norms, self.inner_norm = nn.ModuleList(nn.LayerNorm(d) for _ in range(4)), nn.LayerNorm(4 * d)
        self.value, self.gate, self.wide = nn.Linear(d, d), nn.Linear(d, d), nn.Linear(d, 4 * d)
        self.narrow, self.separable = Convolution(d, d // 2, 3, separable=False), Convolution(4 * d, d // 2, 9)
        self.attention, self.feed_forward = Attention(d, heads), feed_forward(d, 4 * d)

    def forward(self, x, real):
        d, y = x.shape[-1], self.norms[0](x)
        x = x + self.value(y) * self.gate(y).sigmoid()
        y = self.norms[1](x)
        y = self.inner_norm(self.wide(y).relu() + widened(self.narrow(y, real).relu(), 4 * d))
        x = x + widened(self.separable(y, real), d)
        x = x + self.attention(self.norms[2](x), real=real)
        return x + self.feed_forward(self.norms[3](x))


class EvolvedDecoder(nn.Module):
    def __init__(self, d, heads):
        super().__init__()
        self.norms, self.inner_norm = nn.ModuleList(nn.LayerNorm(d) for _ in range(5)), nn.LayerNorm(2 * d)
        self.many_heads, self.first_cross = Attention(d, max(16, heads)), Attention(d, heads)
        self.wide, self.narrow = Convolution(d, 2 * d, 11, causal=True), Convolution(d, d // 2, 7, causal=True)
        self.separable = Convolution(2 * d, d, 7, causal=True)
        self.attention, self.cross = Attention(d, heads), Attention(d, heads)
        self.feed_forward = nn.Sequential(nn.Linear(d, 4 * d), nn.SiLU(), nn.LayerNorm(4 * d), nn.Linear(4 * d, d))

    def forward(self, x, source, real):
        y = self.norms[0](x)
        x = x + self.many_heads(y) + self.first_cross(y, source, real)
        y = self.norms[1](x)
        x = x + self.separable(self.inner_norm(self.wide(y).relu() + widened(self.narrow(y), 2 * x.shape[-1])))
        x = x + self.attention(self.norms[2](x))
        x = x + self.cross(self.norms[3](x), source, real)
        return x + self.feed_forward(self.norms[4](x))


class PlainEncoder(nn.Module):
    def __init__(self, d, heads):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(d) for _ in range(2))
        self.attention, self.feed_forward = Attention(d, heads), feed_forward(d, 4 * d)

    def forward(self, x, real):
        x = x + self.attention(self.norms[0](x), real=real)
        return x + self.feed_forward(self.norms[1](x))


class PlainDecoder(nn.Module):
    def __init__(self, d, heads):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(d) for _ in range(3))
        self.attention, self.cross, self.feed_forward = Attention(d, heads), Attention(d, heads), feed_forward(d, 4 * d)

    def forward(self, x, source, real):
        x = x + self.attention(self.norms[0](x))
        x = x + self.cross(self.norms[1](x), source, real)
        return x + self.feed_forward(self.norms[2](x))


class Translator(nn.Module):
    def __init__(self, encoder, decoder, cells, width=96, heads=4):
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(LONGEST, width)
        self.encoder, self.decoder = (nn.ModuleList(x(width, heads) for _ in range(cells)) for x in (encoder, decoder))
        self.encoder_norm, self.head = (
            nn.LayerNorm(width),
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY)),
        )

    def forward(self, input_ids, attention_mask, decoder_input_ids):
        source, x = (
            self.words(ids) + self.positions(torch.arange(ids.shape[1])) for ids in (input_ids, decoder_input_ids)
        )
        for cell in self.encoder:
            source = cell(source, attention_mask.bool())
        source = self.encoder_norm(source)
        for cell in self.decoder:
            x = cell(x, source, attention_mask.bool())
        return {"logits": self.head(x)}


# An evolved cell is about as large as two plain ones.
MODELS = {"Evolved": (EvolvedEncoder, EvolvedDecoder, 1), "Plain": (PlainEncoder, PlainDecoder, 2)}


def batches(*paths):
    """For each file, its calls with their targets."""
    files = [[json.loads(line) for line in path.read_bytes().splitlines()] for path in paths]
    tokenizer = ByteLevelBPETokenizer()
    texts = (row[key] for row in files[0] for key in ("text", "target"))
    tokenizer.train_from_iterator(texts, VOCABULARY, show_progress=False, special_tokens=["<pad>"])
    tokenizer.enable_truncation(LONGEST), tokenizer.enable_padding(pad_id=PAD)

    def batch(rows):
        ids, targets = (
            torch.tensor([x.ids for x in tokenizer.encode_batch([row[key] for row in rows])])
            for key in ("text", "target")
        )
        call = {"input_ids": ids, "attention_mask": (ids != PAD).long(), "decoder_input_ids": F.pad(targets, (1, -1))}
        return call, targets

    return [[batch(rows[at : at + BATCH]) for at in range(0, len(rows), BATCH)] for rows in files]


def loss(model, call, targets):
    return F.cross_entropy(model(**call)["logits"].flatten(0, 1), targets.flatten(), ignore_index=PAD)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs=2, type=Path)
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    train, test = batches(*args.files)
    for name, parts in MODELS.items():
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW((model := Translator(*parts)).parameters(), weight_decay=0.1, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=args.steps)
        for number in torch.randint(len(train), (args.steps,), generator=torch.Generator().manual_seed(0)):
            optimizer.zero_grad()
            loss(model, *train[number]).backward()
            optimizer.step()
            schedule.step()
        fast = graphopt.optimize(model, [call for call, _ in train[:24]])
        perplexity = math.exp(sum(loss(fast, *batch) for batch in test) / len(test))
        print(f"{name}: {sum(x.numel() for x in model.parameters()):,} weights, perplexity {perplexity:.1f}")
        print(fast.report, flush=True)


if __name__ == "__main__":
    main()
