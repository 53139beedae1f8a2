"""Downloads the public data that the races use, as JSON Lines: python fetch_data.py [FOLDER]

SST-2: Socher et al. 2013. STS-B: Cer et al. 2017. XQuAD: Rajpurkar et al. 2016, Artetxe et al. 2020.
WikiText-2: Merity et al. 2016. WMT: Bojar et al. 2013 and 2014. Each stays under its own licence.
"""

import itertools
import json
import re
import sys
from pathlib import Path

from datasets import load_dataset


def splits() -> dict[str, list[dict]]:
    sst2, stsb = load_dataset("SetFit/sst2"), load_dataset("sentence-transformers/stsb")
    xquad = load_dataset("google/xquad", "xquad.en", split="validation")
    lines = load_dataset("Salesforce/wikitext", "wikitext-2-raw-v1", split="validation")["text"]
    questions = [{"text": row["question"], "text_pair": row["context"]} for row in xquad]
    articles = [{"text": text} for text in re.split(r"(?m)^(?= = [^=].* = $)", "".join(lines)) if text.strip()]
    found = {"squad/train": questions[:632], "squad/eval": questions[632:]}
    found |= {"wikitext2/train": articles[:36], "wikitext2/eval": articles[36:]}
    for ours, theirs in ("train", "train"), ("eval", "validation"):
        found[f"sst2/{ours}"] = [{"text": row["text"], "label": row["label"]} for row in sst2[theirs]]
        found[f"stsb/{ours}"] = [
            {"text": row["sentence1"], "text_pair": row["sentence2"], "label": 5 * row["score"]} for row in stsb[theirs]
        ]
    found["sst2/valid"] = [{"text": row["text"], "label": row["label"]} for row in sst2["test"]][:911]
    for language, (ours, theirs) in itertools.product(("de", "fr"), (("train", "validation"), ("eval", "test"))):
        pairs = (
            row["translation"] for row in load_dataset("wmt/wmt14", f"{language}-en", split=theirs, streaming=True)
        )
        found[f"wmt_en_{language}/{ours}"] = [{"text": pair["en"], "target": pair[language]} for pair in pairs]
    return found


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path.home() / ".cache/graphopt-data"
    for name, rows in splits().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
