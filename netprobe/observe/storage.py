"""Check that all nodes share the output folder: node 0 creates a marker file there, and the others look for it."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from netprobe.support.waiting import first_of, in_thread

_WRITE_TIMEOUT_S = 60.0
PATIENCE_S = 1.5
"""How long to wait for the marker file. A network file system may show a new file late."""


@contextlib.asynccontextmanager
async def marked(folder: Path | None) -> AsyncIterator[str]:
    """Create a mark file in `folder`, yield its name, and remove it. Threads do this, since the folder may stall."""
    if folder is None:
        yield ""
        return
    mark = folder / f".shared-{os.urandom(8).hex()}"
    await first_of(in_thread(_try, mark.touch), timeout_s=_WRITE_TIMEOUT_S)
    try:
        yield mark.name
    finally:
        await first_of(in_thread(_try, mark.unlink), timeout_s=_WRITE_TIMEOUT_S)


def _try(change: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):  # a full disk has a finding of its own
        change()


def sees_mark(folder: Path, mark: str) -> bool:
    """Return whether the marker file appears in the folder.

    Its name comes from the network, so it is only compared with the folder's listing and is never opened.
    """
    deadline = time.monotonic() + PATIENCE_S
    with contextlib.suppress(OSError):
        while mark not in os.listdir(folder):
            if time.monotonic() > deadline:
                return False
            os.utime(folder)  # makes an NFS client drop its cached listing
            time.sleep(0.1)
        return True
    return False
