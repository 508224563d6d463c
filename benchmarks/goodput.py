"""The time that one job loses to a seeded series of faults, beside the released commit with the same saves.

Needs root. The job is the 135M model, in two pipeline stages on two pods.
"""

import contextlib
import random
import shutil
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.large_jobs import COMMAND, RELEASE, events, last_step, unpack_release, write_recipe
from benchmarks.targets import at_most
from harness.runfolder.goodput import goodput_of
from harness.runfolder.metrics import read_metrics
from harness.runfolder.timeline import read_timeline
from tests.rigs.commands import ROOT, wait_until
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


def run(folder: Path, source: Path, spares: int) -> float:
    """Return the wall time."""
    shutil.rmtree(run_dir := folder / "run", ignore_errors=True)
    command = [*COMMAND, "parallel.pp=2", f"recovery.max_restarts={len(FAULTS)}", *["cluster.spares=1"] * spares]
    with Pods(2 + spares, folder, nics=("eth0",)) as pods:

        def start(pod: int) -> None:
            agents[pod] = pods.start(pod, command, {"PYTHONPATH": source})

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
    lost, rows = [], []
    with tempfile.TemporaryDirectory() as name:
        convert_smollm2((folder := Path(name)) / "base")
        write_recipe(folder, max_steps=STEPS, save_steps=SAVE_STEPS, global_batch_size=2)
        step_s = None
        for title, source, spares in ((RELEASE, unpack_release(folder), 0), ("now, with a spare", ROOT, 1)):
            wall_s, metrics = run(folder, source, spares), read_metrics(folder / "run/metrics.jsonl")
            # The release's steps have no save beside them, so a slower step counts as lost time too.
            step_s = step_s or median(row["seconds"] for row in metrics)
            lost.append(wall_s - STEPS * step_s)
            rows.append(f"| {title} | {wall_s:.0f} | {lost[-1]:.0f} | {STEPS * step_s / wall_s:.0%} |")
        goodput = goodput_of(read_timeline(folder / "run/timeline.jsonl"), metrics)
    assert goodput
    ratio = lost[1] / lost[0]
    print(f"| {STEPS} steps of {step_s:.1f} s | wall, s | lost, s | goodput | lost, of the release's | target |")
    print(f"|---|---|---|---|---|---|\n{rows[0]} 1 | |\n{rows[1]} {ratio:.2f} | {at_most(ratio, 0.5)} |\n")
    print(f"| By the run's own account | {' | '.join(goodput.seconds)} |\n|---|{'---|' * len(goodput.seconds)}")
    print(f"| seconds | {' | '.join(f'{seconds:.0f}' for seconds in goodput.seconds.values())} |")


if __name__ == "__main__":
    main()
