"""The processes that a script leaves behind when it ends, as after a line that ends with `&`.

One of them may be the training. They cannot be told from a helper that never ends, so the job waits only briefly, and
then fails and names them. A daemon in a session of its own that only sleeps is no training, and is killed in silence.
"""

import asyncio
import contextlib
import os
import time

import psutil

from harness.agent.workers.children import Child, Children
from netprobe.support.waiting import in_thread

PATIENCE_S = 10.0
"""Time for what ends by itself after its parent, such as a data loader or a `tee`."""
DAEMON_WATCH_S = 1.0
"""A daemon that has not run at all for this long only sleeps."""
_LOOK_S = 0.05
_MOST_NAMED = 3


class Leftovers:
    """Follows what is still alive below the keeper, once all of this node's workers have exited."""

    def __init__(self, children: Children, workers: list[Child]) -> None:
        self._children, self._workers = children, workers
        self._last_ran: dict[int, tuple[object, float]] = {}
        """For each process: its counters, and when they last changed."""

    async def wait(self) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while await in_thread(self._at_work) and time.monotonic() < deadline:
            await asyncio.sleep(_LOOK_S)

    def describe(self, *, with_daemons: bool) -> dict[int, str]:
        """Name each rank's processes. A daemon does not show whose it is, and counts as the first worker's."""
        by_session = {worker.pid: worker for worker in self._workers}
        names: dict[int, list[str]] = {}
        for process in self._at_work():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                worker = by_session.get(os.getsid(process.pid), self._workers[0] if with_daemons else None)
                if worker and worker.exit_code is not None and process.status() != psutil.STATUS_ZOMBIE:
                    names.setdefault(worker.rank, []).append(f"process {process.pid} (`{' '.join(process.cmdline())}`)")
        return {rank: ", ".join(each[:_MOST_NAMED]) for rank, each in names.items()}

    def _at_work(self) -> list[psutil.Process]:
        sessions, now, found = {worker.pid for worker in self._workers}, time.monotonic(), []
        for pid in self._children.survivors():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                process = psutil.Process(pid)
                counters = process.cpu_times(), process.num_ctx_switches()
                if pid not in self._last_ran or self._last_ran[pid][0] != counters:
                    self._last_ran[pid] = counters, now
                if os.getsid(pid) in sessions or now - self._last_ran[pid][1] < DAEMON_WATCH_S:
                    found.append(process)
        return found
