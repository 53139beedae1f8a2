"""One model of each kind, a single input a call and no padding. The score is one less the error against float32."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from contenders import tensors
from torch import Tensor, nn
from workloads import Batch, Head, Scored, Workload, read

LENGTH, TARGET_LENGTH, SAMPLES, TESTS = 128, 32, 64, 8
RATE = 16000  # of sound
BERT = "google-bert/bert-base-uncased"


class Wrapper(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


class Seq2Seq(Wrapper):
    def forward(self, input_ids: Tensor, attention_mask: Tensor, decoder_input_ids: Tensor) -> Tensor:
        return self.model(input_ids, attention_mask, decoder_input_ids, use_cache=False).logits


class Speech(Wrapper):
    def forward(self, input_features: Tensor, decoder_input_ids: Tensor) -> Tensor:
        return self.model(input_features, decoder_input_ids=decoder_input_ids, use_cache=False).logits


class Waveform(Wrapper):
    def forward(self, input_values: Tensor) -> Tensor:
        return self.model(input_values).logits


class Image(Wrapper):
    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.model(pixel_values).logits


class TorchEncoder(nn.Module):
    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.words, layer = nn.Embedding(30522, width), nn.TransformerEncoderLayer(width, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.encoder(self.words(input_ids), src_key_padding_mask=attention_mask == 0)


class HandWritten(nn.Module):
    def __init__(self, width: int = 640, heads: int = 10) -> None:
        super().__init__()
        self.words, self.heads = nn.Embedding(30522, width), heads
        shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        self.layers = nn.ModuleList(nn.ModuleList(nn.Linear(*shape) for shape in shapes) for _ in range(6))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        def norm(x: Tensor) -> Tensor:
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

        x = self.words(input_ids)
        for qkv, out, up, down in self.layers:
            q, k, v = qkv(norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            scores = (q @ k.transpose(-1, -2) / 8).masked_fill(attention_mask[:, None, None] == 0, -1e9)
            x = x + out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
            hidden = up(norm(x))
            x = x + down(hidden * torch.sigmoid(hidden))
        return x


def _workload(checkpoint: str, model: nn.Module, calls: list[Batch]) -> Workload:
    with torch.no_grad():
        wanted = np.stack([model.eval()(**tensors(call)) for call in calls[:TESTS]])

    def score(outputs: list[np.ndarray]) -> float:
        return float(1 - np.square(np.stack(outputs) - wanted).mean() / 2 / wanted.var())

    return Workload(checkpoint, model, "1 - error", calls[TESTS:], Scored(calls[:TESTS], score))


def _windows(data: Path, checkpoint: str, length: int) -> np.ndarray:
    """[calls, 1, length] of WikiText."""
    text, tokenizer = (
        " ".join(row["text"] for row in read(data, "wikitext2/train")),
        hf.AutoTokenizer.from_pretrained(checkpoint),
    )
    starts = np.linspace(0, len(text) - 20 * length, SAMPLES + TESTS, dtype=int)
    ids = tokenizer([text[at : at + 20 * length] for at in starts], truncation=True, max_length=length).input_ids
    return np.array(ids)[:, None]


def _texts(data: Path, checkpoint: str) -> list[Batch]:
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in _windows(data, checkpoint, LENGTH)]


def text(data: Path, checkpoint: str, output: str = "last_hidden_state") -> Workload:
    kind = hf.AutoModelForCausalLM if output == "logits" else hf.AutoModel
    model = kind.from_pretrained(checkpoint, dtype=torch.float32)
    model.config.use_cache = False
    return _workload(checkpoint, Head(model, output), _texts(data, checkpoint))


def untrained(data: Path, kind: Callable[[], nn.Module]) -> Workload:
    torch.manual_seed(0)
    torch.backends.mha.set_fastpath_enabled(False)  # no exporter can see into it
    return _workload("random weights", kind(), _texts(data, BERT))


def seq2seq(data: Path, checkpoint: str) -> Workload:
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(checkpoint, dtype=torch.float32)
    calls = _texts(data, checkpoint)
    for call in calls:
        call["decoder_input_ids"] = np.insert(
            call["input_ids"][:, : TARGET_LENGTH - 1], 0, model.config.decoder_start_token_id, 1
        )
    return _workload(checkpoint, Seq2Seq(model), calls)


def _sounds(seconds: int) -> Iterator[np.ndarray]:
    """Chords that change five times a second, over noise."""
    random, times = np.random.default_rng(0), np.arange(seconds * RATE) / RATE
    for _ in range(TESTS + 16):
        pitches = random.uniform(80, 3000, (4, 5 * seconds)).repeat(RATE // 5, 1)
        yield 0.05 * np.sin(2 * np.pi * pitches * times).sum(0) + 0.01 * random.standard_normal(len(times))


def waveform(data: Path, checkpoint: str) -> Workload:
    calls = [{"input_values": (sound / sound.std()).astype(np.float32)[None]} for sound in _sounds(4)]
    return _workload(checkpoint, Waveform(hf.AutoModelForCTC.from_pretrained(checkpoint)), calls)


def speech(data: Path, checkpoint: str) -> Workload:
    extract, calls = hf.AutoFeatureExtractor.from_pretrained(checkpoint), []
    for sound, ids in zip(_sounds(30), _windows(data, checkpoint, TARGET_LENGTH)):
        features = extract(sound, sampling_rate=RATE, return_tensors="np").input_features
        calls.append({"input_features": features.astype(np.float32), "decoder_input_ids": ids})
    return _workload(checkpoint, Speech(hf.AutoModelForSpeechSeq2Seq.from_pretrained(checkpoint)), calls)


def image(data: Path, checkpoint: str) -> Workload:
    """Random crops of the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_images

    from graphopt.cli.batches import image_processor

    random, photos, process = np.random.default_rng(0), load_sample_images().images, image_processor(checkpoint)
    corners = random.integers(0, (200, 400), (SAMPLES + TESTS, 2))
    crops = [photos[number % 2][top : top + 224, left : left + 224] for number, (top, left) in enumerate(corners)]
    calls = [{"pixel_values": process(crop.copy(), return_tensors="np").pixel_values} for crop in crops]
    return _workload(checkpoint, Image(hf.AutoModelForImageClassification.from_pretrained(checkpoint)), calls)


ENCODERS = {
    "bert": partial(text, checkpoint=BERT),
    "distilbert": partial(text, checkpoint="distilbert/distilbert-base-uncased"),
    "roberta": partial(text, checkpoint="FacebookAI/roberta-base"),
    "mpnet": partial(text, checkpoint="sentence-transformers/all-mpnet-base-v2", output="mean"),
    "minilm": partial(text, checkpoint="sentence-transformers/all-MiniLM-L12-v2", output="mean"),
    "modernbert": partial(text, checkpoint="answerdotai/ModernBERT-base"),
    "deberta": partial(text, checkpoint="mixedbread-ai/mxbai-rerank-xsmall-v1"),
    "wav2vec2": partial(waveform, checkpoint="facebook/wav2vec2-base-960h"),
    "vit": partial(image, checkpoint="google/vit-base-patch16-224"),
    "torch-encoder": partial(untrained, kind=TorchEncoder),
    "hand-written": partial(untrained, kind=HandWritten),
}
ZOO = ENCODERS | {
    "gpt2": partial(text, checkpoint="openai-community/gpt2", output="logits"),
    "llama": partial(text, checkpoint="HuggingFaceTB/SmolLM2-135M-Instruct", output="logits"),
    "t5": partial(seq2seq, checkpoint="google-t5/t5-small"),
    "bart": partial(seq2seq, checkpoint="facebook/bart-base"),
    "whisper": partial(speech, checkpoint="openai/whisper-tiny"),
    "resnet": partial(image, checkpoint="microsoft/resnet-50"),
}
