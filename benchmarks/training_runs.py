"""One finetuning job, run by the harness and by the bare library Trainer, for the benchmarks of training speed."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from harness.starter.tiny_model import write_tiny_model
from tests.rigs.commands import ROOT

MODEL = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
MAX_LENGTH = 256
TURN_TOKENS = 24  # about what the chat template adds to a record


def write_job(folder: Path, records: int) -> None:
    """Record lengths are log-normal, as in chat data: most are short and a few fill a sequence. A letter is a token."""
    write_tiny_model(folder / "base", **MODEL)
    chance = random.Random(0)
    with (folder / "train.jsonl").open("w") as file:
        for _ in range(records):
            length = min(max(round(chance.lognormvariate(3.6, 0.9)), 4), MAX_LENGTH - 2 * TURN_TOKENS)
            text = "".join(chance.choices("0123456789", k=length))
            turns = [("user", text[: length // 3]), ("assistant", text[length // 3 :])]
            print(json.dumps({"messages": [{"role": role, "content": part} for role, part in turns]}), file=file)
    recipe = {
        "output_dir": "run",
        "model": {"path": "base"},
        "data": {"train": "train.jsonl", "max_length": MAX_LENGTH},
        "train": {"learning_rate": 1e-4},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))


def _run(folder: Path, *arguments: str) -> list[dict[str, float]]:
    shutil.rmtree(folder / "run", ignore_errors=True)
    env = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "FLAGS_use_stride_kernel": "1"}
    result = subprocess.run([sys.executable, "-m", *arguments], cwd=folder, env=env, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stdout + result.stderr)
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


def run_harness(folder: Path, *overrides: str) -> list[dict[str, float]]:
    return _run(folder, "harness.run", "recipe.yaml", *overrides)


def run_bare(folder: Path, *overrides: str, grouped: bool) -> list[dict[str, float]]:
    """`grouped` gives it the harness's own micro-batches; otherwise they come in order, padded to their longest."""
    return _run(folder, "benchmarks.bare_trainer", "grouped" if grouped else "in-order", "recipe.yaml", *overrides)


def tokens_per_second(rounds: list[list[dict[str, float]]]) -> float:
    """Each step counts with its best time in any round, which other load disturbs least. The first is a warm-up."""
    steps = list(zip(*rounds, strict=True))[1:]
    return sum(step[0]["tokens"] for step in steps) / sum(min(each["seconds"] for each in step) for step in steps)
