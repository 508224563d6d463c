"""What `paddle.distributed.launch`, `torchrun` and the harness do about each fault, and how long they take.

    python -m benchmarks.faults [NAME ...]

Each runs on pods of its own, and its nodes' output is kept in runs/faults/NAME/. Needs root.
"""

import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.fault_cases import GROUPS, Case
from benchmarks.fault_outcomes import LAUNCHERS, FaultOutcome, NodeEnd, judge, summary, table
from benchmarks.launchers import harness, stock, torchrun
from tests.rigs.commands import ROOT
from tests.rigs.pods import Pods, address

LIMIT_S = 45
"""Longer than the 30 s after which Paddle's gloo gives up."""
IDLE_S, IDLE_CORES = 2, 0.05
"""A run that uses no more than this, for this long, only waits."""
PATIENCE_S = 12
"""Most runs have ended by then, and need not be repeated."""
JOB = Path(__file__).with_name("fault_job.py")
OUTPUTS = ROOT / "runs/faults"


def command(launcher: str, case: Case, pods: Pods, pod: int, env: dict[str, object]) -> list[object]:
    place = pods.place(pod) | env
    if launcher == "harness":
        return harness(*case.overrides, "--", sys.executable, JOB, "paddle", case.mishap)
    if launcher == "torchrun":
        waits = [word.partition("=")[2] for word in case.overrides if word.startswith("cluster.join_timeout=")]
        return torchrun(place, *(f"--rdzv-conf=timeout={wait}" for wait in waits), JOB, "torch", case.mishap)
    # It serves only on a literal address, so it gets the one behind the name, if there is one yet.
    named = re.search(r"(\S+) pod-0$", (pods.folder / f".hosts-{pod}").read_text(), re.M)
    line = stock(pods, pod, place, JOB, "paddle", case.mishap)
    return [str(word).replace(address(0), named[1] if named else "pod-0") for word in line]


class PodLoad:
    def __init__(self, pods: Pods) -> None:
        self._pods, self._looked_at, self._cpu_s = pods, time.monotonic(), 0.0

    def is_idle(self) -> bool:
        if time.monotonic() - self._looked_at < IDLE_S:
            return False
        try:
            pids = [pid for pod in range(self._pods.count) for pid in self._pods.pids(pod)]
            cpu_s = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
        except psutil.Error:
            return False
        used_s, self._cpu_s, self._looked_at = cpu_s - self._cpu_s, cpu_s, time.monotonic()
        return 0 <= used_s < IDLE_S * IDLE_CORES


def run(launcher: str, case: Case, turn: threading.Lock, may_yield: bool = True) -> FaultOutcome:
    """One run has the cores at a time. One that only waits lets the next begin, and is repeated if it then ends."""
    turn.acquire()
    has_turn = True
    try:
        with tempfile.TemporaryDirectory() as folder, Pods(case.pods, folder) as pods:
            envs = case.inject(pods) or [{}] * case.pods
            pods.settle()
            started, activity = time.time(), PodLoad(pods)
            nodes = pods.start_all(lambda pod: command(launcher, case, pods, pod, envs[pod]), envs.__getitem__)
            while any(node.returncode is None for node in nodes) and time.time() - started < LIMIT_S:
                if has_turn and may_yield and activity.is_idle() and time.time() - started > PATIENCE_S:
                    has_turn = False
                    turn.release()
                time.sleep(0.1)
            ended, ends = time.time(), [NodeEnd(node.returncode, node.output) for node in nodes]
    finally:
        if has_turn:
            turn.release()
    (OUTPUTS / case.name).mkdir(parents=True, exist_ok=True)
    for pod, end in enumerate(ends):
        (OUTPUTS / case.name / f"{launcher}-{pod}.log").write_text(f"{end.output}\nexit code: {end.exit_code}\n")
    outcome = judge(case.cause, [end for pod, end in enumerate(ends) if pod != case.vanishes], started, ended)
    if not has_turn and outcome.kind != "hangs":
        return run(launcher, case, turn, may_yield=False)
    print(f"{case.name}, {launcher}: {outcome}", file=sys.stderr)
    return outcome


def main(names: list[str]) -> None:
    cases = {case.name: case for group in GROUPS.values() for case in group}
    if unknown := set(names) - set(cases):
        sys.exit(f"no such fault: {', '.join(unknown)}. There are: {', '.join(cases)}")
    turn, pool = threading.Lock(), ThreadPoolExecutor(5)
    try:
        runs = {name: [pool.submit(run, each, cases[name], turn) for each in LAUNCHERS] for name in names or cases}
        outcomes = {name: [each.result() for each in row] for name, row in runs.items()}
    finally:
        pool.shutdown(cancel_futures=True)
    healthy = [(name, row) for name, row in outcomes.items() if cases[name].cause is None]
    print(summary([(name, row) for name, row in outcomes.items() if cases[name].cause], healthy))
    for title, group in GROUPS.items():
        if rows := [(case.name, outcomes[case.name]) for case in group if case.name in outcomes]:
            print(f"\n{table(title, rows)}")


if __name__ == "__main__":
    main(sys.argv[1:])
