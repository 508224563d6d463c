"""The time that one job loses to a seeded series of faults, beside the time of the steps that it keeps.

Needs root. The job is the 135M model, in two pipeline stages on two pods.
"""

import contextlib
import random
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.large_jobs import COMMAND, events, last_step, write_recipe
from harness.runfolder.goodput import goodput_of
from harness.runfolder.paths import read_metrics
from harness.runfolder.timeline import read_timeline
from tests.rigs.commands import wait_until
from tests.rigs.pods import Pods
from tests.rigs.smollm2 import convert_smollm2

SEED, STEPS, SAVE_STEPS = 1, 60, 3
FAULTS = ["kill", "kill", "kill", "hang", "hang", "lost node"]
REPLACEMENT_S = 60
"""How long the cluster takes to start a pod in place of a lost one."""


def plan_faults() -> list[tuple[int, str, int]]:
    """Return each fault's step, kind and place. One falls into each equal stretch of the run."""
    chance, stretch = random.Random(SEED), (STEPS - 2 * SAVE_STEPS) // len(FAULTS)
    kinds = chance.sample(FAULTS, len(FAULTS))
    steps = [SAVE_STEPS + index * stretch + chance.randint(2, stretch - 1) for index in range(len(kinds))]
    places = [1 if kind == "lost node" else chance.randrange(2) for kind in kinds]  # no spare replaces node 0
    return list(zip(steps, kinds, places, strict=True))


def workers(pods: Pods) -> list[tuple[int, psutil.Process]]:
    found = []
    for pod in range(pods.count):
        for pid in pods.pids(pod):
            with contextlib.suppress(psutil.Error):
                if "harness.training" in (process := psutil.Process(pid)).cmdline()[:3]:
                    found.append((pod, process))
    return found


def run(folder: Path) -> float:
    """Return the wall time."""
    run_dir = folder / "run"
    command = [*COMMAND, "parallel.pp=2", f"recovery.max_restarts={len(FAULTS)}", "cluster.spares=1"]
    with Pods(3, folder, nics=("eth0",)) as pods:

        def start(pod: int) -> None:
            agents[pod] = pods.start(pod, command)

        agents, started, replacement = {}, time.monotonic(), None
        for pod in range(pods.count):
            start(pod)
        for done, (step, kind, place) in enumerate(plan_faults()):
            wait_until(lambda: len(events(run_dir, "begin")) > done and last_step(run_dir) >= step, kind, 600)  # noqa: B023
            time.sleep(random.Random(step).random())
            pod, worker = workers(pods)[place]
            if kind == "lost node":
                agents.pop(pod).process.kill()
                (replacement := threading.Timer(REPLACEMENT_S, start, [pod])).start()
            else:
                worker.kill() if kind == "kill" else worker.suspend()
        assert agents[0].wait(900).returncode == 0, agents[0].output
        if replacement:
            replacement.cancel()
        return time.monotonic() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        convert_smollm2((folder := Path(name)) / "base")
        write_recipe(folder, max_steps=STEPS, save_steps=SAVE_STEPS, global_batch_size=2)
        wall_s, metrics = run(folder), read_metrics(folder / "run/metrics.jsonl")
        goodput = goodput_of(read_timeline(folder / "run/timeline.jsonl"), metrics)
    assert goodput
    seconds = {"wall": wall_s, **goodput.seconds}
    print(f"| {STEPS} steps | {' | '.join(seconds)} |\n|---|{'---|' * len(seconds)}")
    print(f"| seconds | {' | '.join(f'{each:.0f}' for each in seconds.values())} |")


if __name__ == "__main__":
    main()
