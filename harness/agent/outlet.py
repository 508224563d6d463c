"""Write to standard output or error from a thread, so that a reader who has stopped reading holds nothing up."""

import contextlib
import os
import queue
import threading
import time
from typing import TextIO

FULL_BYTES = 2**20
STALLED_AFTER_S = 2.0
_PIECE_BYTES = 4096


class Outlet:
    """Keeps the order of all that it is given. The caller decides what to do while it is full."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[TextIO, bytes]] = queue.SimpleQueue()
        self._given_bytes = self._written_bytes = 0
        self._moved_at = time.monotonic()
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def full(self) -> bool:
        return self._given_bytes - self._written_bytes > FULL_BYTES

    @property
    def stalled(self) -> bool:
        return self._given_bytes > self._written_bytes and time.monotonic() - self._moved_at > STALLED_AFTER_S

    def put(self, text: str, stream: TextIO) -> None:
        data = text.encode(stream.encoding or "utf-8", "backslashreplace")
        if self._given_bytes == self._written_bytes:
            self._moved_at = time.monotonic()
        self._given_bytes += len(data)
        self._queue.put((stream, data))

    def drain(self) -> None:
        """Wait until all is written, or the reader has stalled."""
        while self._given_bytes > self._written_bytes and not self.stalled:
            time.sleep(0.002)

    def _work(self) -> None:
        while True:
            stream, data = self._queue.get()
            left = memoryview(data)
            # Not through Python's stream: a thread that is stuck in it would keep the process from exiting.
            with contextlib.suppress(OSError, ValueError):  # the reader has gone; the logs keep the output
                while left:
                    try:
                        left = left[os.write(stream.fileno(), left[:_PIECE_BYTES]) :]
                        self._moved_at = time.monotonic()
                    except BlockingIOError:  # another program has made the shared stream non-blocking
                        time.sleep(0.01)
            self._written_bytes += len(data)
