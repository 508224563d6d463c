"""Check that all nodes share the output folder: node 0 creates a marker file there, and the others look for it."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

PATIENCE_S = 1.5
"""How long to wait for the marker file. A network file system may show a new file late."""


@contextlib.contextmanager
def marked(folder: Path | None) -> Iterator[str]:
    """Create a marker file in the folder, yield its name, and remove it afterwards."""
    if folder is None:
        yield ""
        return
    mark = folder / f".shared-{os.urandom(8).hex()}"
    with contextlib.suppress(OSError):  # a full disk has its own finding
        mark.touch()
    try:
        yield mark.name
    finally:
        with contextlib.suppress(OSError):
            mark.unlink()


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
