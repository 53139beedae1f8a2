"""Tiny random models that generate."""

import torch
import transformers as hf
from models import SPECIAL, TINY, VOCABULARY, WIDE, speech, tokens, with_targets
from torch import nn

DECODER = {"decoder_layers": 2, "decoder_attention_heads": 3, "encoder_ffn_dim": 80, "decoder_ffn_dim": 56}
T5 = {**TINY, "d_kv": 10, "d_ff": 80, "num_decoder_layers": 2, "decoder_start_token_id": 0}


def _whisper():
    sizes = {"num_mel_bins": 9, "max_source_positions": 22, "max_target_positions": 90, "decoder_start_token_id": 90}
    ids = {"bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 2}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**TINY, **DECODER, **ids, **sizes))
    model.generation_config = hf.GenerationConfig(
        **ids,
        decoder_start_token_id=90,
        lang_to_id={"<|en|>": 91, "<|de|>": 92, "<|fr|>": 93},
        task_to_id={"transcribe": 94, "translate": 95},
        no_timestamps_token_id=96,
        forced_decoder_ids=[[1, None], [2, 94]],
        is_multilingual=True,
        suppress_tokens=[*range(90, 97)],
        begin_suppress_tokens=[2, 5],
        max_length=30,
    )
    return model


class Convolving(nn.Module):
    """Causal, but it mixes tokens outside attention."""

    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(VOCABULARY, 20), nn.Conv1d(20, 28, 3), nn.Linear(28, VOCABULARY)

    def forward(self, ids):
        return self.head(self.mix(nn.functional.pad(self.words(ids).mT, (2, 0))).mT.tanh())


WRITERS = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TINY, **SPECIAL, n_positions=160)), tokens),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**WIDE, **SPECIAL, num_key_value_heads=2)), tokens),
    "windowed-experts": (
        lambda: hf.MixtralForCausalLM(
            hf.MixtralConfig(**WIDE, **SPECIAL, num_key_value_heads=1, num_local_experts=5, sliding_window=19)
        ),
        tokens,
    ),
    "opt": (lambda: hf.OPTForCausalLM(hf.OPTConfig(**TINY, **SPECIAL, ffn_dim=80, word_embed_proj_dim=48)), tokens),
    "t5": (lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5, feed_forward_proj="gated-gelu")), with_targets),
    "bart": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**TINY, **DECODER)), with_targets),
    "whisper": (_whisper, speech),
}


def writer(name):
    """A model whose weights are large enough for its next token to depend on the earlier ones, and its input maker."""
    torch.manual_seed(0)
    factory, inputs = WRITERS[name]
    model = factory().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model, inputs


def prompts(inputs, lengths, side="left", seed=9):
    return {name: x for name, x in inputs(lengths, side, seed).items() if name != "decoder_input_ids"}
