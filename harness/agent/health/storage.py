"""Watch the run's folder during an attempt, through the agent's own writes to it."""

import asyncio
import time
from typing import Any

from harness.diagnosis.failure import Failure
from harness.runfolder.writer import Writer
from netprobe.support.host_name import host_name
from netprobe.support.waiting import first_of

STALLED_AFTER_S = 10.0
_BLAMED_FOR_S = 60.0
"""After a stall has ended, time-outs among the ranks are still taken to come from it for this long."""


class StorageWatch:
    def __init__(self, writer: Writer, hang_timeout_s: float, timeout_s: float) -> None:
        self._writer, self._timeout_s = writer, timeout_s
        self._stalled_after_s = min(STALLED_AFTER_S, max(hang_timeout_s / 4, 2))  # before a hang would be
        self._stalled_at: float | None = None
        self.answers = True

    @property
    def is_lost(self) -> bool:
        """Whether waiting no longer helps."""
        return self._writer.folder_is_gone or self._writer.stalled_s > self._timeout_s

    def look(self) -> bool:
        """Update `answers`, and return whether it has changed."""
        before, self.answers = self.answers, self._writer.stalled_s < self._stalled_after_s
        if not self.answers:
            self._stalled_at = time.monotonic()
        return before != self.answers

    async def wait(self, unless: "asyncio.Future[Any]") -> None:
        """Wait until the folder answers or is lost."""
        while not (self.answers or self.is_lost or await first_of(unless, timeout_s=0.1)):
            self.look()

    def failure(self) -> Failure | None:
        """Describe what is wrong with the folder, or was a moment ago. `retry` says whether it is back."""
        folder = self._writer.folder.root
        if self._writer.folder_is_gone:
            message = f"{folder} is no longer on the file system that the job began on; its mount has gone"
            fix = "Mount it again, and run the same command. What the workers wrote since lies below the mount point."
        elif self.is_lost:
            message = f"{folder} has not answered for {self._timeout_s:g} s (cluster.join_timeout)"
            fix = "Repair its mount or its server, and run the same command again."
        elif self._stalled_at and time.monotonic() - self._stalled_at < _BLAMED_FOR_S:
            message = f"{folder} did not answer for a while, and the ranks gave up waiting for each other"
            fix = "It answers again. If this happens often, check its server and the network to it."
        else:
            return None
        node = self._writer.node_rank
        return Failure("storage-stalled", node, None, message, fix, host_name(), retry=not self.is_lost)
