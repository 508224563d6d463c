"""Tokens per second through `harness.run`, beside the bare paddleformers Trainer on the same micro-batches."""

from statistics import median

from benchmarks.targets import at_least
from benchmarks.training_runs import bare, compare, harness, race

TARGET, BATCH = 0.98, "train.global_batch_size=4"


def main() -> None:
    baseline = bare(BATCH, grouped=True)
    ours, theirs, control = race(harness(BATCH), baseline, baseline, steps=20, rounds=11)
    ratio, cell = compare(ours, theirs)
    print(
        "| One worker, packed batches | tokens per second | of the bare Trainer's (range) | target |\n|---|---|---|---|"
    )
    print(f"| bare Trainer | {median(theirs):,.0f} | 1 | |")
    print(f"| bare Trainer again, to show the noise | {median(control):,.0f} | {compare(control, theirs)[1]} | |")
    print(f"| fleet-harness | {median(ours):,.0f} | {cell} | {at_least(ratio, TARGET)} |")


if __name__ == "__main__":
    main()
