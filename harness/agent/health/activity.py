"""Whether the workers make progress. docs/recovery.md states the rules."""

import contextlib
import time
from dataclasses import dataclass, field

import psutil

from harness.agent.workers.children import Child
from harness.diagnosis.first_cause import Vitals
from harness.protocol.events import Begin, Event, Fatal, Phase, StepDone

MOVED_BYTES = 2**18
"""File traffic or growth in memory, between two looks, that counts as work."""
BUSY_CPU_S = 0.03
SLOW_PHASES = ("save", "export")
SLOW_PHASE_PATIENCE = 4
"""One flush to a shared disk can take long without showing any traffic."""
SEARCH_EVERY_S = 10.0
"""Finding a worker's descendants reads every process of the machine, so the list is kept this long at most."""


@dataclass
class Activity:
    """What is known of one worker beyond its process."""

    child: Child
    reports_events: bool
    progress_at: float = field(default_factory=time.monotonic)
    phase: str = ""
    phase_at: float = 0.0
    step: int | None = None
    error: Fatal | None = None
    stopped_at: float | None = None
    busy: bool = False
    heartbeat: int | None = None
    _footprint: int = 0
    _cpu_s: float = 0.0
    _processes: list[psutil.Process] = field(default_factory=list)
    _searched_at: float = 0.0

    def note_output(self) -> None:
        if not self.reports_events and self.heartbeat is None:
            self.progress_at = time.monotonic()

    def note_event(self, event: Event) -> None:
        self.progress_at = time.monotonic()
        match event:
            case Phase():
                self.phase, self.phase_at = event.name, self.progress_at
            case Begin() | StepDone():
                self.step = event.step
            case Fatal():
                self.error = event

    def look(self, search_every_s: float) -> None:
        if not self._processes or time.monotonic() - self._searched_at >= search_every_s:
            self._processes, self._searched_at = self.child.processes(), time.monotonic()
        footprint, cpu_s, stopped = 0, 0.0, False
        for process in self._processes:
            with contextlib.suppress(psutil.Error), process.oneshot():
                stopped |= process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
                cpu_s += sum(process.cpu_times()[:4])
                footprint += process.memory_info().rss
                with contextlib.suppress(AttributeError, ValueError):  # a kernel without I/O accounting
                    traffic = process.io_counters()
                    footprint += traffic.read_chars + traffic.write_chars + traffic.read_bytes
        now = time.monotonic()
        if footprint - self._footprint >= MOVED_BYTES:
            self.progress_at = now
        with contextlib.suppress(OSError):
            file = self.child.heartbeat_file
            if file and (touched := file.stat().st_mtime_ns) != self.heartbeat:
                self.heartbeat, self.progress_at = touched, now
        self.busy = cpu_s - self._cpu_s >= BUSY_CPU_S and self.heartbeat is None
        self.stopped_at = (self.stopped_at or now) if stopped else None
        self._footprint, self._cpu_s = footprint, cpu_s


class NodeActivity:
    def __init__(self, workers: list[Activity], computing_counts: bool, timeout_s: float) -> None:
        """On cards a rank that waits in a collective may spin, so there using the CPU proves nothing."""
        self._workers, self._computing_counts, self._timeout_s = workers, computing_counts, timeout_s
        self._all_busy_at = time.monotonic()

    def look(self) -> tuple[float, float]:
        """The `quiet_s` and `resting_s` of the node's vitals."""
        running = [worker for worker in self._workers if worker.child.exit_code is None]
        for worker in running:
            worker.look(min(SEARCH_EVERY_S, self._timeout_s / 10))  # a new child's work is seen well before a hang
        now = time.monotonic()
        if self._computing_counts and all(worker.busy for worker in running):
            self._all_busy_at = now
        patience = SLOW_PHASE_PATIENCE if any(worker.phase in SLOW_PHASES for worker in running) else 1
        quiet_s = now - max(worker.progress_at for worker in self._workers)
        return quiet_s / patience, now - self._all_busy_at

    def stuck_worker(self) -> str | None:
        """A hang that shows on this node alone, however lively the other ranks are."""
        now, timeout_s = time.monotonic(), self._timeout_s
        for worker in (worker for worker in self._workers if worker.child.exit_code is None):
            if worker.stopped_at and now - worker.stopped_at > timeout_s:
                return f"rank {worker.child.rank} did not run for {timeout_s:g} s"
            if worker.heartbeat is not None and now - worker.progress_at > timeout_s:
                return f"rank {worker.child.rank} did not touch its heartbeat file for {timeout_s:g} s"
        return None


def job_hangs(vitals: list[Vitals], timeout_s: float) -> bool:
    """No rank anywhere shows progress, and they are not simply all computing."""
    return all(each.quiet_s > timeout_s for each in vitals) and any(each.resting_s > timeout_s for each in vitals)
