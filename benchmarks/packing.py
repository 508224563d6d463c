"""Tokens per second with packing, beside padded batches, on records of mixed length. Padding is not counted."""

from statistics import median

from benchmarks.targets import at_least
from benchmarks.training_runs import bare, compare, harness, race

TARGET = 1.5
# Both take about 2,000 real tokens a step, and at most 2,048 positions in a forward pass.
PACKED = ("train.global_batch_size=8",)
PADDED = ("train.global_batch_size=24", "train.micro_batch_size=8", "data.packing=false")


def main() -> None:
    packed, padded, grouped = race(harness(*PACKED), bare(*PADDED, grouped=False), harness(*PADDED), steps=10, rounds=3)
    gain, cell = compare(packed, padded)
    print("| One worker | tokens per second | packing's gain (range) | target |\n|---|---|---|---|")
    print(f"| fleet-harness, packed | {median(packed):,.0f} | | |")
    print(f"| bare Trainer, padded batches of 8 | {median(padded):,.0f} | {cell} | {at_least(gain, TARGET)} |")
    cell = compare(packed, grouped)[1]
    print(f"| fleet-harness, `packing: false` (grouped by length) | {median(grouped):,.0f} | {cell} | |")


if __name__ == "__main__":
    main()
