"""Let nodes that share a disk take turns at work that only one of them needs to do."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from harness.protocol.events import Note, emit

_QUIET_WAIT_S = 5.0


@contextlib.contextmanager
def take_turns(path: Path, waiting_for: str, patience_s: float) -> Iterator[None]:
    """Hold a lock on `path`. It only saves work, so the block also runs where locks fail, or after `patience_s`."""
    from filelock import FileLock, Timeout  # the agent imports this module, and never locks

    lock = FileLock(path)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # Timeout is an OSError too
            try:
                held.enter_context(lock.acquire(min(_QUIET_WAIT_S, patience_s)))
            except Timeout:
                emit(Note(f"waiting for another process to finish {waiting_for}"))
                held.enter_context(lock.acquire(max(patience_s - _QUIET_WAIT_S, 0)))
        yield
