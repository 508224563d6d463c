"""What PaddleNLP itself makes of a model folder. Runs in .venv-paddlenlp.

Usage: library.py MODEL EVAL.csv TEXTS.json
"""

import csv
import json
import sys
from pathlib import Path

import paddle
from paddlenlp.transformers import AutoModelForSequenceClassification, AutoTokenizer

if __name__ == "__main__":
    folder, data, texts = sys.argv[1:]
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model.eval()
    rows = list(csv.DictReader(Path(data).read_text(encoding="utf-8").splitlines()))
    batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pd")
    loss, _ = model(**batch, labels=paddle.to_tensor([model.config.label2id[row["label"]] for row in rows]))
    ids = [tokenizer(text, add_special_tokens=False)["input_ids"] for text in json.loads(Path(texts).read_bytes())]
    print(json.dumps({"loss": loss.item(), "ids": ids}))
