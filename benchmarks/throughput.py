"""Tokens per second through `harness.run`, beside the bare paddleformers Trainer on the same micro-batches."""

import tempfile
from pathlib import Path

from benchmarks.targets import at_least
from benchmarks.training_runs import run_bare, run_harness, tokens_per_second, write_job

TARGET, ROUNDS = 0.98, 4
SETTINGS = ("train.max_steps=12", "train.global_batch_size=4")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_job(folder, records=400)
        rounds = [(run_harness(folder, *SETTINGS), run_bare(folder, *SETTINGS, grouped=True)) for _ in range(ROUNDS)]
    ours, bare = (tokens_per_second(list(runs)) for runs in zip(*rounds, strict=True))
    print("| One worker, packed batches | fleet-harness | bare Trainer | ratio | target |\n|---|---|---|---|---|")
    print(f"| tokens per second | {ours:,.0f} | {bare:,.0f} | {ours / bare:.3f} | {at_least(ours / bare, TARGET)} |")


if __name__ == "__main__":
    main()
