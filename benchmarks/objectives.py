"""What pretraining and DPO cost: the preparation of a growing corpus, the padding in its batches, and a DPO step."""

import json
import random
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from benchmarks.preparation import WORDS, measure
from benchmarks.targets import at_most
from benchmarks.training_runs import MAX_LENGTH, RECORDS, TURN_TOKENS, compare, harness, race, write_job
from harness.data.cache import read_summary
from harness.examples.tiny_model import write_tiny_model
from harness.prepare.node import prepare
from harness.protocol.job import Job, Shape
from harness.recipe.schema import Recipe

CORPUS_SIZES = (100_000, 1_000_000)
MIXED_DOCUMENTS, SEQUENCE_TOKENS = 3000, 4096


def write_documents(path: Path, word_counts: Iterable[int]) -> Path:
    chance = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for words in word_counts:
            print(json.dumps({"text": " ".join(chance.choices(WORDS, k=words))}, ensure_ascii=False), file=file)
    return path


def pretraining_job(folder: Path, corpus: Path, **data: object) -> Job:
    recipe = {
        "output_dir": str(folder / "run"),
        "model": {"path": str(folder / "model")},
        "data": {"train": str(corpus), "max_length": SEQUENCE_TOKENS, **data},
        "train": {"objective": "pretrain"},
    }
    return Job(recipe=Recipe.model_validate(recipe), shape=Shape(device="cpu", nnodes=1, nproc_per_node=1))


def print_growth(folder: Path) -> None:
    rows = []
    for size in CORPUS_SIZES:
        corpus = write_documents(folder / f"{size}.jsonl", (4 + number % 17 for number in range(size)))
        (folder / "job.json").write_text(pretraining_job(folder, corpus).model_dump_json())
        rows.append(measure(folder / "job.json"))
    (small_s, _, small_mib), (large_s, _, large_mib) = rows
    growth, more_mib = large_s / small_s, large_mib - small_mib
    print(f"| Preparing a corpus | {CORPUS_SIZES[0]:,} documents | {CORPUS_SIZES[1]:,} documents | Growth | Target |")
    print("|---|---|---|---|---|")
    print(f"| Time | {small_s:.1f} s | {large_s:.1f} s | {growth:.1f} x | {at_most(growth, 11)} |")
    print(
        f"| Peak memory | {small_mib:.0f} MiB | {large_mib:.0f} MiB | {more_mib:+.0f} MiB | {at_most(more_mib, 10)} |"
    )


def print_padding(folder: Path) -> None:
    chance = random.Random(1)
    word_counts = [1 + int(chance.lognormvariate(6, 1.2)) for _ in range(MIXED_DOCUMENTS)]
    corpus = write_documents(folder / "mixed.jsonl", word_counts)

    def padding_percent(**data: object) -> float:
        summary = read_summary(Path(prepare(pretraining_job(folder, corpus, **data)).train))
        return float(100 * (1 - summary["tokens"] / (summary["sequences"] * SEQUENCE_TOKENS)))

    packed = padding_percent()
    print(f"| Pretraining, sequences of {SEQUENCE_TOKENS:,} tokens | Padding | Target |\n|---|---|---|")
    print(f"| `packing: false` | {padding_percent(packing=False):.2f}% | |")
    print(f"| packed in the file's order (`shuffle: false`) | {padding_percent(shuffle=False):.2f}% | |")
    print(f"| packed | {packed:.2f}% | {at_most(packed, 1)} |")


def write_pair_job(folder: Path) -> None:
    """Write pairs, and for SFT the same text: each pair's prompt with both of its replies as one reply."""
    write_job(folder)
    chance = random.Random(0)
    with (folder / "pairs.jsonl").open("w") as pairs, (folder / "train.jsonl").open("w") as conversations:
        for _ in range(RECORDS):
            length = min(max(round(chance.lognormvariate(3.6, 0.9)), 12), MAX_LENGTH - 2 * TURN_TOKENS)
            prompt, chosen, rejected = ("".join(chance.choices("0123456789", k=length // 3)) for _ in range(3))
            print(json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}), file=pairs)
            print(json.dumps({"src": prompt, "tgt": chosen + rejected}), file=conversations)


def print_step_cost() -> None:
    batch = "train.global_batch_size=4"
    jobs = harness(batch), harness(batch, "train.objective=dpo", "data.train=pairs.jsonl")
    sft, dpo = race(*jobs, steps=12, rounds=3, write=write_pair_job)
    cost, cell = compare(sft, dpo)
    print("| One worker, packed batches | tokens per second | cost of a token (range) | target |\n|---|---|---|---|")
    print(f"| SFT | {median(sft):,.0f} | 1 | |")
    print(f"| DPO | {median(dpo):,.0f} | {cell} | {at_most(cost, 1.15)} |")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tiny_model(folder / "model", corpus=[" ".join(WORDS * 2)], vocab_size=320)
        # This comes first: a child's peak memory starts from this process's, which the next part makes large.
        print_growth(folder)
        print()
        print_padding(folder)
    print()
    print_step_cost()


if __name__ == "__main__":
    main()
