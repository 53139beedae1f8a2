"""Greedy decoding in stock ONNX Runtime, with the files that `graphopt export MODEL --with-past -o FOLDER` writes.

python decode_onnx.py FOLDER MODEL "translate English to German: The house is small."
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime


class File:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.shapes = {entry.name: entry.shape for entry in self.session.get_inputs()}

    def __call__(self, known):
        results = self.session.run(None, {name: known[name] for name in self.shapes})
        return {entry.name: x for entry, x in zip(self.session.get_outputs(), results)}


def greedy(folder, inputs, steps, start=0, end=-1):
    """The new tokens of each row. Pad a decoder-only model's prompts on the left; `start` is for an encoder-decoder."""
    files = {path.stem: File(path) for path in Path(folder).glob("*.onnx")}
    rows, known, written = len(next(iter(inputs.values()))), dict(inputs), []
    if "model" in files:
        first = later = files["model"]
        pasts = {name: shape for name, shape in first.shapes.items() if name.startswith("past_key_values")}
        known |= {name: np.zeros((rows, heads, 0, size), np.float32) for name, (_, heads, _, size) in pasts.items()}
        known["position_ids"] = (known["attention_mask"].cumsum(1) - 1).clip(0)
    else:
        first, later = files["decoder_model"], files["decoder_with_past_model"]
        known["encoder_hidden_states"] = files["encoder_model"](inputs)["last_hidden_state"]
        known |= {"encoder_attention_mask": inputs.get("attention_mask"), "input_ids": np.full((rows, 1), start)}
    has_ended = np.zeros(rows, bool)
    while len(written) < steps and not has_ended.all():
        results = (later if written else first)(known)
        written.append(np.where(has_ended, end, results.pop("logits")[:, -1].argmax(1)))
        has_ended |= written[-1] == end
        known |= {name.replace("present", "past_key_values"): x for name, x in results.items()}
        known["input_ids"] = written[-1][:, None]
        if "position_ids" in known:
            known["position_ids"] = known["position_ids"][:, -1:] + 1
            known["attention_mask"] = np.pad(known["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
    return np.stack(written, 1)


if __name__ == "__main__":
    from transformers import AutoConfig, AutoTokenizer

    folder, name, text = sys.argv[1:]
    tokenizer, config = AutoTokenizer.from_pretrained(name), AutoConfig.from_pretrained(name)
    start = getattr(config, "decoder_start_token_id", 0)
    ids = greedy(folder, tokenizer([text], return_tensors="np"), 64, start, tokenizer.eos_token_id)
    print(tokenizer.decode(ids[0], skip_special_tokens=True))
