"""Tiny random models of many kinds. No two sizes in one model are equal, so that a swap shows."""

import math

import torch
import transformers as hf
from torch import nn

VOCABULARY = 97
TINY = {"vocab_size": VOCABULARY, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {**TINY, "intermediate_size": 80}
SPECIAL = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DISENTANGLED = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 22,
    "max_position_embeddings": 900,
    "position_biased_input": False,
    "share_att_key": True,
}


def tokens(lengths, side="right", seed=0, width=None):
    lengths = torch.tensor(lengths)
    width = width or int(lengths.max())
    mask = (torch.arange(width) < lengths[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids * mask, "attention_mask": mask}


def with_targets(lengths, side="right", seed=0):
    targets = tokens([max(lengths) // 2 + 2] * len(lengths), seed=seed + 1)["input_ids"]
    return {**tokens(lengths, side, seed), "decoder_input_ids": targets}


def images(lengths, side="right", seed=0):
    return {"pixel_values": torch.randn(len(lengths), 3, 24, 24, generator=torch.Generator().manual_seed(seed))}


def speech(lengths, side="right", seed=0):
    features = torch.randn(len(lengths), 9, 44, generator=torch.Generator().manual_seed(seed))
    return {"input_features": features, "decoder_input_ids": with_targets(lengths, seed=seed)["decoder_input_ids"]}


class HandWritten(nn.Module):
    """Every idiom spelt out: norm, GELU, a fused projection, a causal buffer, padding and mean pooling."""

    def __init__(self, width=42, heads=3, longest=90):
        super().__init__()
        self.heads = heads
        self.words, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(longest, width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 67), nn.Linear(67, width)
        self.gain, self.shift = nn.Parameter(torch.rand(width) + 0.5), nn.Parameter(torch.randn(width))
        self.register_buffer("causal", torch.ones(longest, longest).tril())

    def norm(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.gain * centred / torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + 1e-5) + self.shift

    def forward(self, input_ids, attention_mask):
        batch, length = input_ids.shape
        x = self.words(input_ids) + self.positions(torch.arange(length))
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = (q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])).masked_fill(
            self.causal[:length, :length] == 0, -1e9
        )
        weights = scores.masked_fill(attention_mask[:, None, None] == 0, -1e9).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).reshape(batch, length, -1))
        hidden = self.up(self.norm(x))
        x = x + self.down(0.5 * hidden * (1 + torch.erf(hidden / math.sqrt(2))))
        mask = attention_mask[..., None].float()
        return (x * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


class TorchEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 40)
        layer = nn.TransformerEncoderLayer(40, 5, 72, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, input_ids, attention_mask):
        return self.encoder(self.words(input_ids), src_key_padding_mask=attention_mask == 0)


def _bert(kind, **options):
    return kind(hf.BertConfig(**WIDE, max_position_embeddings=160, **options))


MODELS = {
    "bert": (lambda: _bert(hf.BertModel), tokens),
    "bert-eager": (lambda: _bert(hf.BertForSequenceClassification, attn_implementation="eager", num_labels=3), tokens),
    "bert-answers": (lambda: _bert(hf.BertForQuestionAnswering), tokens),
    "distilbert": (lambda: hf.DistilBertForSequenceClassification(hf.DistilBertConfig(**TINY, hidden_dim=80)), tokens),
    "roberta": (lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**WIDE, max_position_embeddings=162)), tokens),
    "albert": (lambda: hf.AlbertModel(hf.AlbertConfig(**WIDE, embedding_size=20)), tokens),
    "mpnet": (lambda: hf.MPNetModel(hf.MPNetConfig(**WIDE)), tokens),
    "deberta": (lambda: hf.DebertaV2Model(hf.DebertaV2Config(**WIDE, **DISENTANGLED)), tokens),
    "modernbert": (
        lambda: hf.ModernBertModel(
            hf.ModernBertConfig(**WIDE, **SPECIAL, local_attention=40, cls_token_id=1, sep_token_id=2)
        ),
        tokens,
    ),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TINY, **SPECIAL, n_positions=160)), tokens),
    "gpt2-classifier": (lambda: hf.GPT2ForSequenceClassification(hf.GPT2Config(**TINY, **SPECIAL)), tokens),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**WIDE, num_key_value_heads=2)), tokens),
    "qwen3": (lambda: hf.Qwen3Model(hf.Qwen3Config(**WIDE, num_key_value_heads=1, head_dim=18)), tokens),
    "t5": (lambda: hf.T5Model(hf.T5Config(**TINY, d_kv=10, d_ff=80, num_decoder_layers=2)), with_targets),
    "bart": (
        lambda: hf.BartModel(
            hf.BartConfig(**TINY, decoder_layers=1, decoder_attention_heads=3, encoder_ffn_dim=80, decoder_ffn_dim=56)
        ),
        with_targets,
    ),
    "whisper": (
        lambda: hf.WhisperModel(
            hf.WhisperConfig(
                **TINY,
                **SPECIAL,
                decoder_layers=1,
                decoder_attention_heads=3,
                encoder_ffn_dim=80,
                decoder_ffn_dim=56,
                num_mel_bins=9,
                max_source_positions=22,
                decoder_start_token_id=1,
            )
        ),
        speech,
    ),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**WIDE, image_size=24, patch_size=8)), images),
    "resnet": (
        lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=16, hidden_sizes=[20, 36], depths=[1, 1])),
        images,
    ),
    "torch-encoder": (TorchEncoder, tokens),
    "hand-written": (HandWritten, tokens),
}


def make(name):
    """A model, and a function from row lengths to its inputs. Biases and gains are random too, so that they count."""
    torch.manual_seed(0)
    factory, inputs = MODELS[name]
    model = factory().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.08 * torch.randn_like(parameter)
    return model, inputs
