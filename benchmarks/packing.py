"""Tokens per second with packing, beside padded batches, on records of mixed length. Padding is not counted."""

import tempfile
from pathlib import Path

from benchmarks.targets import at_least
from benchmarks.training_runs import run_bare, run_harness, tokens_per_second, write_job

TARGET, ROUNDS = 1.5, 4
# Both take about 2,000 real tokens a step, and at most 2,048 positions in a forward pass.
PACKED = ("train.max_steps=8", "train.global_batch_size=8")
PADDED = ("train.max_steps=8", "train.global_batch_size=24", "train.micro_batch_size=8", "data.packing=false")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_job(folder, records=400)
        rounds = [
            (run_harness(folder, *PACKED), run_bare(folder, *PADDED, grouped=False), run_harness(folder, *PADDED))
            for _ in range(ROUNDS)
        ]
    packed, padded, grouped = (tokens_per_second(list(runs)) for runs in zip(*rounds, strict=True))
    print("| One worker | tokens per second | packing's gain | target |\n|---|---|---|---|")
    print(f"| fleet-harness, packed | {packed:,.0f} | | |")
    gain = packed / padded
    print(f"| bare Trainer, padded batches of 8 | {padded:,.0f} | {gain:.2f} | {at_least(gain, TARGET)} |")
    print(f"| fleet-harness, `packing: false` (grouped by length) | {grouped:,.0f} | {packed / grouped:.2f} | |")


if __name__ == "__main__":
    main()
