"""Timing training jobs that take turns, step by step, on one core: whatever slows the machine slows them alike."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from harness.runfolder.paths import read_metrics

STEP_DEADLINE_S = 300.0
POLL_S = 0.002


def _send(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Runner:
    """A command that appends a row to `metrics` after each step, and is stopped outside its turns."""

    def __init__(self, process: psutil.Popen, metrics: Path, log: Path) -> None:
        self._process, self._metrics, self._log = process, metrics, log
        self._stopped: list[psutil.Process] = []

    def advance_to(self, step: int) -> float:
        """Returns the seconds for which it ran, by our clock and not by its own report."""
        started = time.monotonic()
        _send(signal.SIGCONT, self._stopped)
        while not (self._metrics.exists() and self._metrics.read_bytes().count(b"\n") >= step):
            if self._process.poll() is not None or time.monotonic() - started > STEP_DEADLINE_S:
                raise SystemExit(f"{self._log.read_text()}{self._metrics} did not reach step {step}")
            time.sleep(POLL_S)
        self._stopped = self._stopped or self._processes()
        _send(signal.SIGSTOP, self._stopped)
        return time.monotonic() - started

    def tokens(self, first_step: int, last_step: int) -> float:
        return sum(row["tokens"] for row in read_metrics(self._metrics) if first_step <= row["step"] <= last_step)

    def kill(self) -> None:
        _send(signal.SIGKILL, self._processes())

    def _processes(self) -> list[psutil.Process]:
        return [] if self._process.poll() is not None else [self._process, *self._process.children(recursive=True)]


@contextlib.contextmanager
def started(command: Sequence[str], cwd: Path, env: Mapping[str, str], metrics: Path) -> Iterator[Runner]:
    """Gives it stopped after its first step, which is a warm-up."""
    log = cwd / f"{metrics.parent.name}.log"
    pinned = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0))), *command]
    with (
        log.open("w") as file,
        psutil.Popen(pinned, cwd=cwd, env=env, stdout=file, stderr=subprocess.STDOUT) as process,
    ):
        runner = Runner(process, metrics, log)
        try:
            runner.advance_to(1)
            yield runner
        finally:
            runner.kill()


def tokens_per_second(runners: list[Runner], last_step: int) -> list[float]:
    seconds = dict.fromkeys(runners, 0.0)
    for step in range(2, last_step + 1):
        first = step % len(runners)
        for runner in runners[first:] + runners[:first]:
            seconds[runner] += runner.advance_to(step)
    return [runner.tokens(2, last_step) / seconds[runner] for runner in runners]
