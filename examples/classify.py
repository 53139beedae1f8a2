"""Optimises a sentiment classifier, saves it, and calls the saved model. The sentences are model-written."""

import json
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer

import graphopt

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
model, tokenizer = AutoModelForSequenceClassification.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
texts = [json.loads(line)["text"] for line in Path(__file__).with_name("sentences.jsonl").read_text().splitlines()]

fast = graphopt.optimize(model, [tokenizer(text, return_tensors="pt") for text in texts], tokenizer=tokenizer)
print(fast.report)
fast.save("fast")

batch = tokenizer(["What a delight.", "A dreary waste of a good cast."], padding=True, return_tensors="np")
print(*(model.config.id2label[choice] for choice in graphopt.load("fast")(**batch).logits.argmax(-1)))
