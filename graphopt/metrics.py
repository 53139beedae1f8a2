"""Ready-made scores for `optimize`'s `metric`, for models that generate."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from sacrebleu import corpus_bleu

from graphopt.errors import InputError
from graphopt.quality import Metric

Calls = Iterable[Mapping[str, Any]]


def _as_tensors(calls: Calls) -> list[dict[str, torch.Tensor]]:
    if not (found := [{name: torch.as_tensor(x) for name, x in call.items()} for call in calls]):
        raise InputError("a metric needs at least one call to score")
    return found


def bleu(tokenizer: Any, calls: Calls, references: Sequence[str], **options: Any) -> Metric:
    """sacreBLEU of what `generate(**call, **options)` writes. There is one reference for each row of the calls."""
    batches, options = _as_tensors(calls), {"max_new_tokens": 256, "do_sample": False, **options}
    if (rows := sum(len(next(iter(batch.values()))) for batch in batches)) != len(references):
        raise InputError(f"the calls have {rows} rows, and there are {len(references)} references")

    def new_tokens(model: Any, batch: dict[str, torch.Tensor]) -> list[list[int]]:
        written, prompts = model.generate(**batch, **options), batch.get("input_ids", torch.empty(0, 0))
        return written[:, prompts.shape[1] * torch.equal(written[:, : prompts.shape[1]], prompts) :].tolist()

    def metric(model: Any) -> float:
        texts = [tokenizer.decode(ids, skip_special_tokens=True) for x in batches for ids in new_tokens(model, x)]
        return corpus_bleu(texts, [list(references)]).score

    return metric


def perplexity(calls: Calls) -> Metric:
    """One over the perplexity of the calls' own tokens, or their decoder's, so that higher is better."""
    batches = _as_tensors(calls)

    @torch.no_grad()
    def metric(model: Any) -> float:
        total, count = 0.0, 0
        for batch in batches:
            side, output = "decoder_" * ("decoder_input_ids" in batch), model(**batch)
            ids, scores = batch[f"{side}input_ids"], output if torch.is_tensor(output) else output[0]
            real = batch.get(f"{side}attention_mask", torch.ones_like(ids)) != 0
            counted = real[:, :-1] & real[:, 1:]
            total += float(
                torch.nn.functional.cross_entropy(scores[:, :-1][counted], ids[:, 1:][counted], reduction="sum")
            )
            count += int(counted.sum())
        return math.exp(-total / max(count, 1))

    return metric
