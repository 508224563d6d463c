"""The same finetuning in PyTorch, which shares no code with Paddle. Runs in .venv-reference.

Usage: reference.py start FOLDER | reference.py load FOLDER MODEL
"""

import csv
import json
import sys
from pathlib import Path

import torch
from transformers import BertTokenizer, ErnieConfig, ErnieForSequenceClassification

LABELS = ["a", "b", "c"]


def encode(model_dir, rows):
    tokenizer = BertTokenizer.from_pretrained(model_dir)
    texts = [(first, second) if second else first for first, second, _ in rows]
    batch = tokenizer.pad([tokenizer(*text) if isinstance(text, tuple) else tokenizer(text) for text in texts])
    labels = [LABELS.index(label) for _, _, label in rows]
    return {name: torch.tensor(values) for name, values in {**batch, "labels": labels}.items()}


def read(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.reader(file))[1:]


def evaluate(folder, model, model_dir):
    batch = encode(model_dir, read(folder / "eval.csv"))
    with torch.no_grad():
        output = model.eval()(**batch)
    return {
        "loss": output.loss.item(),
        "labels": batch["labels"].tolist(),
        "predictions": output.logits.argmax(-1).tolist(),
        "probabilities": output.logits.softmax(-1).max(-1).values.tolist(),
    }


def start(folder):
    """Gives the model in `base` its weights, in transformers' format, and trains a copy as the recipe says."""
    base, train = folder / "base", json.loads((folder / "recipe.yaml").read_text())["train"]
    torch.manual_seed(0)
    model = ErnieForSequenceClassification(ErnieConfig.from_pretrained(base, id2label=dict(enumerate(LABELS))))
    model.save_pretrained(base)
    plain = [p for name, p in model.named_parameters() if "bias" in name or "LayerNorm" in name]
    decaying = [p for p in model.parameters() if not any(p is other for other in plain)]
    groups = [{"params": decaying, "weight_decay": train["weight_decay"]}, {"params": plain, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=train["learning_rate"], eps=train["adam_epsilon"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, train["max_steps"], train["min_learning_rate"])
    rows, size, steps = read(folder / "train.csv"), train["global_batch_size"], []
    batches = [rows[first : first + size] for first in range(0, len(rows), size)]
    for step in range(train["max_steps"]):
        batch = encode(base, batches[step % len(batches)])
        loss = model(**batch).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), train["max_grad_norm"])
        figures = {"loss": loss.item(), "grad_norm": norm.item(), "learning_rate": schedule.get_last_lr()[0]}
        steps.append({"step": step + 1, "tokens": batch["attention_mask"].sum().item(), **figures})
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return {"steps": steps, "evaluation": evaluate(folder, model, base)}


def load(folder, model_dir):
    model, report = ErnieForSequenceClassification.from_pretrained(model_dir, output_loading_info=True)
    assert not any(report.values()), report
    return evaluate(folder, model, model_dir)


if __name__ == "__main__":
    print(json.dumps({"start": start, "load": load}[sys.argv[1]](*map(Path, sys.argv[2:]))))
