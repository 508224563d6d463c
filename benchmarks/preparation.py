"""Time and memory of the data preparation, for chat records in one file and in many.

    python -m benchmarks.preparation

The records are short and all different, with one or two turns, and are packed into sequences of 8,192 tokens.
"""

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.targets import at_least, at_most
from harness.examples.tiny_model import write_tiny_model
from harness.protocol.job import Job, Shape
from harness.recipe.schema import Recipe

RECORDS, FILES, ROUNDS = 100_000, 10_000, 5
ROLES = ("user", "assistant")
WORDS = ["the", "node", "trains", "model", "on", "a", "card", "and", "saves", "step", "节点", "训练", "模型", "保存"]


def write_records(folder: Path, count: int, files: int) -> None:
    generator = random.Random(0)
    folder.mkdir()
    for part in range(files):
        with (folder / f"{part:05}.jsonl").open("w", encoding="utf-8") as file:
            for number in range(part * count // files, (part + 1) * count // files):
                texts = [" ".join(generator.choices(WORDS, k=6)) for _ in range(2 if number % 8 else 4)]
                turns = [{"role": ROLES[n % 2], "content": f"{text} {number}"} for n, text in enumerate(texts)]
                file.write(json.dumps({"messages": turns}, ensure_ascii=False) + "\n")


def measure(job_file: Path, *, one_core: bool = False) -> tuple[float, float, float]:
    """Seconds, CPU seconds, and the largest process's peak of resident memory in MiB."""
    pinned = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))] if one_core else []
    start = time.monotonic()
    process = subprocess.Popen([*pinned, sys.executable, "-m", "harness.prepare", job_file])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit("the preparation failed")
    return time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float
    cached_seconds: float


class Case(NamedTuple):
    records: int
    files: int = 1
    one_core: bool = False

    def __str__(self) -> str:
        files = f" in {self.files:,} files" if self.files > 1 else ""
        return f"{self.records:,} records{files}{', on one core' if self.one_core else ''}"


def prepare(scratch: Path, case: Case) -> Result:
    """Prepare the data with an empty cache, then again with the full one."""
    data, job_file = scratch / f"{case.records}-in-{case.files}", scratch / "job.json"
    if not data.exists():
        write_records(data, case.records, case.files)
    recipe = {"output_dir": f"{scratch}/run", "model": {"path": f"{scratch}/model"}, "data": {"train": str(data)}}
    job = Job(recipe=Recipe.model_validate(recipe), shape=Shape(device="cpu", nnodes=1, nproc_per_node=1))
    job_file.write_text(job.model_dump_json())
    result = Result(*measure(job_file, one_core=case.one_core), measure(job_file, one_core=case.one_core)[0])
    shutil.rmtree(scratch / "run")
    return result


def main() -> None:
    tiny, tiny_alone = Case(100), Case(100, one_core=True)
    small, alone, large = Case(RECORDS), Case(RECORDS, one_core=True), Case(RECORDS * 10)
    few, many = Case(RECORDS // 10, FILES // 10), Case(RECORDS, FILES)
    cases = (tiny, tiny_alone, alone, small, many, few, large)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_tiny_model(scratch / "model", corpus=[" ".join(WORDS * 2)], vocab_size=320)
        # A shared machine's speed drifts, so only runs of the same round are compared.
        rounds = [{case: prepare(scratch, case) for case in cases} for _ in range(ROUNDS)]

    def ratios(case: Case, baseline: Case) -> list[float]:
        return [one[case].seconds / one[baseline].seconds for one in rounds]

    print("| Preparation | Time | Busy cores | Largest process | Time once cached |\n|---|---|---|---|---|")
    for case in cases:
        row = Result(*map(statistics.median, zip(*(one[case] for one in rounds), strict=True)))
        cores = row.cpu_seconds / row.seconds
        print(f"| {case} | {row.seconds:.1f} s | {cores:.2f} | {row.peak_mib:.0f} MiB | {row.cached_seconds:.1f} s |")
    busy_cores = [one[large].cpu_seconds / one[large].seconds for one in rounds]
    more_memory = [one[large].peak_mib - one[small].peak_mib for one in rounds]
    print("\n| | Median | Range | Target |\n|---|---|---|---|")
    for name, values, judge, target in (
        ("Busy cores for the largest file", busy_cores, at_least, 1.7),
        (f"Speed beside one core, for {RECORDS:,} records", ratios(alone, small), at_least, 1.5),
        ("Time beside one core, for 100 records", ratios(tiny, tiny_alone), at_most, 1.1),
        ("Time for ten times the records", ratios(large, small), at_most, 11),
        ("More memory for them, in MiB", more_memory, at_most, 100),
        ("Time for ten times the files", ratios(many, few), at_most, 11),
        (f"Time for {FILES:,} files, beside their records in one", ratios(many, small), at_most, 1.5),
    ):
        median = statistics.median(values)
        print(f"| {name} | {median:.2f} | {min(values):.2f}-{max(values):.2f} | {judge(median, target)} |")


if __name__ == "__main__":
    main()
