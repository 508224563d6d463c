"""End this node's workers without losing work: ask them to stop, and wait for their processes and their save.

After a rank has failed, a background save may still finish. That keeps all steps since the one before.
"""

import asyncio
import signal
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Literal

from harness.agent.health.activity import Activity
from harness.agent.workers.children import Child, Children
from netprobe.control.session import Session
from netprobe.support.waiting import Tasks

Way = Literal["file", "group", "process"]
"""How a worker learns of a stop: only from its stop file, or also by SIGTERM to its process group or to itself."""
_ASK_EVERY_S = 0.1


class Stopping:
    def __init__(self, tasks: Tasks, on_all_ended: Callable[[], None]) -> None:
        self._tasks, self._on_all_ended = tasks, on_all_ended
        self._waits: set[asyncio.Task[None]] = set()
        self.workers: list[Child] = []
        self.asked_by: int | None = None
        """The first node that was told to stop."""
        self.stops_itself = False
        """Some rank of the script calls `harness.api.should_stop`. It may need all the others for its save."""

    @property
    def _way(self) -> Way:
        if self.stops_itself:
            return "file"
        # A shell does not pass SIGTERM on, so its whole group gets it. A trainer's data loaders must not get it.
        return "group" if self.workers[0].command[0].endswith("sh") else "process"

    def begin(self, children: Children) -> None:
        for stop_file in {worker.stop_file for worker in self.workers if worker.stop_file}:
            try:
                stop_file.touch()
            except OSError:  # the signal reaches `should_stop` too
                self.stops_itself = False
        if self._way != "file":
            children.terminate(whole_group=self._way == "group")
        if self._waits:  # the scripts have just ended, and what they left behind gets the time too
            for worker in self.workers:
                self.wait_for(self.end_of_group(worker))

    async def end_of_group(self, worker: Child) -> None:
        """A wrapper may end at once on SIGTERM, while the script that it started still has to save."""
        if self._way == "process":
            worker.signal_group(signal.SIGTERM)
        while worker.signal_group(0):
            await asyncio.sleep(0.05)

    def wait_for(self, processes_end: Coroutine[Any, Any, None]) -> None:
        """Count the workers as running until then."""
        task = self._tasks.start(processes_end)
        self._waits.add(task)
        task.add_done_callback(self._waits.discard)
        task.add_done_callback(lambda _: self.check())

    def check(self) -> None:
        if not self._waits and all(worker.exit_code is not None for worker in self.workers):
            self._on_all_ended()


@dataclass(frozen=True)
class SaveState:
    """One node's part of the save in flight."""

    step: int = 0
    """0 if no worker of this node is saving."""
    gone_wrote: int | None = None
    """Of the workers that can do no more, the lowest step of which they have written their part."""
    out_of_time: bool = False


def save_state(workers: list[Activity], out_of_time: bool) -> SaveState:
    gone = [worker for worker in workers if worker.child.exit_code is not None or worker.stopped_at]
    saving = [worker.saving_step for worker in workers if worker not in gone and worker.saving_step > worker.saved_step]
    written = [max(worker.written_step, worker.saved_step) for worker in gone]
    return SaveState(max(saving, default=0), min(written, default=None), out_of_time)


def is_worth_waiting(nodes: list[SaveState]) -> bool:
    step = max(node.step for node in nodes)
    lacks_a_part = any(node.gone_wrote is not None and node.gone_wrote < step for node in nodes)
    return bool(step) and not lacks_a_part and not any(node.out_of_time for node in nodes)


async def let_save_finish(session: Session, workers: list[Activity], timeout_s: float) -> None:
    """All nodes call this together, and return together."""
    deadline = time.monotonic() + timeout_s
    while await session.agree("save", save_state(workers, time.monotonic() >= deadline), bool, is_worth_waiting):
        await asyncio.sleep(_ASK_EVERY_S)
