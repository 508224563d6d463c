"""Time training jobs that take short turns on the same cores, so that whatever slows the machine slows them alike.

A virtual machine's speed changes by 8% from one half second to the next, so a turn is much shorter than a step.
Only the workers take turns. An agent works by the wall clock, so it would do three jobs' looks in one job's turns.
"""

import contextlib
import math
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
TURN_S = 0.04
OWN_CLOCK = Path(__file__).parent / "own_clock"


def _send(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _stopped_file(log: Path) -> Path:
    """It tells `OWN_CLOCK` for how long the job's workers have been stopped."""
    return log.with_suffix(".stopped")


class Runner:
    """A command that appends a row to `metrics` after each step, and whose workers are stopped outside its turns."""

    def __init__(self, process: psutil.Popen, metrics: Path, log: Path) -> None:
        self._process, self._metrics, self._log = process, metrics, log
        self._stopped: list[psutil.Process] = []
        self._silent_s = 0.0
        self._stopped_at_ns = self._stopped_ns = 0
        self.step = 0
        """The last step that it has reported."""

    def advance_to(self, step: int, most_s: float = math.inf) -> float:
        """Let it run until it reports `step`, but for at most `most_s`. Return the seconds, by our own clock."""
        if self._stopped:
            self._stopped_ns += time.monotonic_ns() - self._stopped_at_ns
            with _stopped_file(self._log).open("r+b") as file:
                file.write(self._stopped_ns.to_bytes(8, "little"))
        started, before = time.monotonic(), self.step
        _send(signal.SIGCONT, self._stopped)
        while self.step < step and (left_s := started + most_s - time.monotonic()) > 0:
            if self._process.poll() is not None or self._silent_s + time.monotonic() - started > STEP_DEADLINE_S:
                raise SystemExit(f"{self._log.read_text()}{self._metrics} did not reach step {step}")
            time.sleep(min(left_s, POLL_S if self.step == step - 1 else TURN_S))
            self.step = self._metrics.read_bytes().count(b"\n") if self._metrics.exists() else 0
        self._stopped = self._stopped or [each for each in self._processes() if not each.children()]
        _send(signal.SIGSTOP, self._stopped)
        seconds, self._stopped_at_ns = time.monotonic() - started, time.monotonic_ns()
        self._silent_s = self._silent_s + seconds if self.step == before else 0.0
        return seconds

    def helpers_share(self, last_step: int) -> float:
        """Let it run alone. Return the CPU time of its other processes, such as the agent, over the wall time."""
        # Linux's clock for a process's CPU time. Unlike /proc, it is exact.
        clocks = [~each.pid << 3 | 2 for each in self._processes() if each not in self._stopped]
        if not clocks:
            return 0.0
        before = sum(map(time.clock_gettime, clocks))
        seconds = self.advance_to(last_step)
        return (sum(map(time.clock_gettime, clocks)) - before) / seconds

    def keep_to(self, cores: set[int]) -> None:
        """Call this while it is stopped. Threads that it starts later have the same cores."""
        for thread in (thread for process in self._stopped for thread in process.threads()):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)

    def tokens(self, first_step: int, last_step: int) -> float:
        return sum(row["tokens"] for row in read_metrics(self._metrics) if first_step <= row["step"] <= last_step)

    def kill(self) -> None:
        _send(signal.SIGKILL, self._processes())

    def _processes(self) -> list[psutil.Process]:
        return [] if self._process.poll() is not None else [self._process, *self._process.children(recursive=True)]


@contextlib.contextmanager
def started(
    command: Sequence[str], cwd: Path, env: Mapping[str, str], metrics: Path, cores: int = 1
) -> Iterator[Runner]:
    """Gives it stopped after its first step, which is a warm-up. From then on, its workers share `cores`."""
    log = cwd / f"{metrics.parent.name}.log"
    _stopped_file(log).touch()
    env = {**env, "STOPPED_NS_FILE": str(_stopped_file(log))}
    with (
        log.open("w") as file,
        psutil.Popen(command, cwd=cwd, env=env, stdout=file, stderr=subprocess.STDOUT) as process,
    ):
        runner = Runner(process, metrics, log)
        try:
            runner.advance_to(1)
            runner.keep_to(set(sorted(os.sched_getaffinity(0))[-cores:]))
            yield runner
        finally:
            runner.kill()


def tokens_per_second(runners: list[Runner], last_step: int) -> list[float]:
    """Time the steps from 3 on. Step 2 runs alone, so that all jobs begin just at the end of a step."""
    for runner in runners:
        runner.advance_to(2)
    seconds, order = dict.fromkeys(runners, 0.0), list(runners)
    while order := [runner for runner in order if runner.step < last_step]:
        for runner in order:
            seconds[runner] += runner.advance_to(last_step, TURN_S)
    return [runner.tokens(3, last_step) / seconds[runner] for runner in runners]
