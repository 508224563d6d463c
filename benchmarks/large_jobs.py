"""Jobs whose checkpoints have gigabytes."""

import json
import sys
from pathlib import Path

import yaml

from harness.runfolder.paths import read_lines

COMMAND = [sys.executable, "-m", "harness.run", "recipe.yaml"]


def write_recipe(folder: Path, **train: object) -> None:
    """For the model in `folder/base`. The records are model-written, and short: these benchmarks are about state."""
    turns = ([("user", f"What is {n} and {n}?"), ("assistant", f"It is {2 * n}.")] for n in range(10, 50))
    records = ({"messages": [{"role": role, "content": text} for role, text in record]} for record in turns)
    (folder / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    recipe = {
        "output_dir": "run",
        "model": {"path": "base"},
        "data": {"train": "train.jsonl", "packing": False, "max_length": 64},
        "train": {"global_batch_size": 1, "keep_checkpoints": 1, **train},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))


def events(run_dir: Path, kind: str) -> list[dict]:
    return [row for row in read_lines(run_dir / "timeline.jsonl") if row["event"] == kind]


def last_step(run_dir: Path) -> int:
    return next((row["step"] for row in reversed([*read_lines(run_dir / "metrics.jsonl")])), 0)
