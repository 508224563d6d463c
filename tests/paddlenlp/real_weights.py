"""Finetunes real pretrained weights on two nodes, and compares held-out accuracy with the same encoder at random.

    python -m tests.paddlenlp.real_weights

It downloads sentence-transformers/all-MiniLM-L6-v2 (90 MB), a BERT, which is ERNIE's architecture without task
embeddings. The records are model-written. No held-out record shares its subject word with a training record, so only
what the encoder knew before can classify it.
"""

import json
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from harness.examples.tiny_encoder import write_tiny_encoder
from tests.data.rig import write_records
from tests.paddlenlp.rig import run
from tests.rigs.commands import read_json_lines

WORDS = {
    "animal": "dog cat horse cow sheep lion tiger wolf bear rabbit monkey eagle fox deer elephant goat owl zebra",
    "food": "bread cheese soup rice pasta cake pizza salad butter pie noodle yogurt sandwich cookie stew jam curry",
    "tool": "hammer wrench drill saw shovel axe knife ladder pliers chisel rake clamp screwdriver spade file hoe",
    "vehicle": "car bus truck train bicycle ship van taxi tram boat plane scooter ferry tractor jeep yacht lorry canoe",
}
SENTENCES = ["I saw a {} today.", "Where is the {}?", "She told me about the {}."]
TRAINED_WORDS = 12


def as_ernie(folder):
    source = snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json", "vocab.txt", "model.safetensors"]
    )
    folder.mkdir()
    for name in ("model.safetensors", "vocab.txt", "tokenizer_config.json"):
        shutil.copy(Path(source, name), folder)
    config = json.loads(Path(source, "config.json").read_text()) | {"model_type": "ernie", "use_task_id": False}
    (folder / "config.json").write_text(json.dumps(config))
    return config


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = as_ernie(folder / "pretrained")
        write_tiny_encoder(folder / "random", **config)
        shutil.copy(folder / "pretrained/vocab.txt", folder / "random")
        for name, part in (("train", slice(TRAINED_WORDS)), ("eval", slice(TRAINED_WORDS, None))):
            subjects = [(word, label) for label, words in WORDS.items() for word in words.split()[part]]
            records = [{"text": text.format(word), "label": label} for word, label in subjects for text in SENTENCES]
            write_records(folder / f"{name}.jsonl", records)
        train = {
            "max_steps": 27,
            "global_batch_size": 16,
            "micro_batch_size": 8,
            "learning_rate": 1e-4,
            "eval_steps": 1,
        }
        print(
            "| Encoder | Held-out accuracy after step 1 | At the end | F1 | Loss after step 1 | At the end |\n"
            + "|---" * 6
            + "|"
        )
        for name in ("pretrained", "random"):
            recipe = {"model": {"path": name}, "data": {"train": "train.jsonl", "eval": "eval.jsonl"}, "train": train}
            (folder / f"{name}.yaml").write_text(json.dumps(recipe))
            run("harness.run", f"{name}.yaml", "--local-nodes", 2, cwd=folder)
            _, first, *_, last = (
                row for row in read_json_lines(folder / f"runs/{name}/metrics.jsonl") if "eval_loss" in row
            )
            figures = (
                first["eval_accuracy"],
                last["eval_accuracy"],
                last["eval_f1"],
                first["eval_loss"],
                last["eval_loss"],
            )
            print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


if __name__ == "__main__":
    main()
