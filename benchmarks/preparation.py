"""Time and memory of the data preparation, for 100,000 and for 1,000,000 chat records.

    python -m benchmarks.preparation

The records are short and all different, with one or two turns, and are packed into sequences of 8,192 tokens.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.targets import at_most
from harness.examples.tiny_model import write_tiny_model
from harness.protocol.job import Job, Shape
from harness.recipe.schema import Recipe

SIZES = (100_000, 1_000_000)
WORDS = ["the", "node", "trains", "model", "on", "a", "card", "and", "saves", "step", "节点", "训练", "模型", "保存"]


def write_records(path: Path, count: int) -> None:
    generator = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            texts = [" ".join(generator.choices(WORDS, k=6)) for _ in range(2 if number % 8 else 4)]
            turns = [{"role": ("user", "assistant")[n % 2], "content": f"{t} {number}"} for n, t in enumerate(texts)]
            file.write(json.dumps({"messages": turns}, ensure_ascii=False) + "\n")


def measure(job_file: Path) -> tuple[float, float, float]:
    """Seconds, CPU seconds and the peak of resident memory in MiB."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "harness.prepare", job_file])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit("the preparation failed")
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        model = write_tiny_model(Path(scratch, "model"), corpus=[" ".join(WORDS * 2)], vocab_size=320)
        for size in SIZES:
            data, job_file = Path(scratch, f"{size}.jsonl"), Path(scratch, "job.json")
            write_records(data, size)
            recipe = {"output_dir": f"{scratch}/run", "model": {"path": str(model)}, "data": {"train": str(data)}}
            job = Job(recipe=Recipe.model_validate(recipe), shape=Shape(device="cpu", nnodes=1, nproc_per_node=1))
            job_file.write_text(job.model_dump_json())
            rows.append((*measure(job_file), measure(job_file)[0]))
    small, large = rows
    growth, more_mib = large[0] / small[0], large[2] - small[2]
    print(f"| Preparation | {SIZES[0]:,} records | {SIZES[1]:,} records | Growth | Target |\n|---|---|---|---|---|")
    print(f"| Time | {small[0]:.1f} s | {large[0]:.1f} s | {growth:.1f} x | {at_most(growth, 11)} |")
    print(f"| CPU time | {small[1]:.1f} s | {large[1]:.1f} s | {large[1] / small[1]:.1f} x | |")
    print(f"| Peak memory | {small[2]:.0f} MiB | {large[2]:.0f} MiB | {more_mib:+.0f} MiB | {at_most(more_mib, 100)} |")
    print(f"| Time once cached | {small[3]:.1f} s | {large[3]:.1f} s | {large[3] / small[3]:.1f} x | |")


if __name__ == "__main__":
    main()
