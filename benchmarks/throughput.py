"""Tokens per second through `harness.run`, beside the bare paddleformers Trainer on the same micro-batches."""

import math
from statistics import fmean, stdev

from benchmarks.targets import at_least
from benchmarks.training_runs import bare, harness, race
from benchmarks.turns import OWN_CLOCK
from tests.rigs.commands import ROOT

TARGET, BATCH = 0.99, "train.global_batch_size=4"
STEPS, STEPS_ALONE, ROUNDS = 10, 5, 6
STUDENT_T = 2.571
"""For a 95% interval from six rounds."""


def mean_and_interval(ratios: list[float]) -> tuple[float, float, float]:
    mean, half = fmean(ratios), STUDENT_T * stdev(ratios) / math.sqrt(len(ratios))
    return mean, mean - half, mean + half


def rows(name: str, stages: int) -> str:
    settings = BATCH, f"parallel.pp={stages}"
    baseline = bare(*settings, grouped=True)
    jobs = harness(*settings, f"env.PYTHONPATH={ROOT}:{OWN_CLOCK}"), baseline, baseline
    ours, first, second = race(*jobs, steps=STEPS * stages, rounds=ROUNDS, cores=stages, steps_alone=STEPS_ALONE)
    theirs = list(map(fmean, zip(first, second, strict=True)))
    ratio = mean_and_interval([own / other for own, other in zip(ours, theirs, strict=True)])
    control = mean_and_interval([own / other for own, other in zip(second, first, strict=True)])
    cells = ("{:.3f} ({:.3f}-{:.3f})".format(*each) for each in (control, ratio))
    return (
        f"| {name} | {fmean(theirs):,.0f} | {fmean(ours):,.0f} | {' | '.join(cells)} | {at_least(ratio[0], TARGET)} |"
    )


def main() -> None:
    speeds = "bare Trainer, tokens/s | fleet-harness, tokens/s"
    print(f"| Packed batches | {speeds} | control: bare over bare | fleet-harness over bare | target |")
    print("|---" * 6 + "|")
    print(rows("one worker", 1), flush=True)
    print(rows("pp 2", 2))


if __name__ == "__main__":
    main()
