"""Let nodes that share a disk take turns at work that only one of them needs to do."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from harness.protocol.events import Alive, Note, emit

_POLL_S = 0.05


@contextlib.contextmanager
def take_turns(lock: Path, waiting_for: str, patience_s: float) -> Iterator[bool]:
    """Wait up to `patience_s` for the lock, and yield whether it is held.

    The lock only avoids duplicate work. So the block also runs after a timeout, or if the file system has no locks.
    """
    with contextlib.ExitStack() as stack:
        held = False
        with contextlib.suppress(OSError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            held = _lock(stack.enter_context(lock.open("a")).fileno(), waiting_for, patience_s)
        yield held


def _lock(descriptor: int, waiting_for: str, patience_s: float) -> bool:
    start, announced = time.monotonic(), False
    while (waited := time.monotonic() - start) < patience_s:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if waited > 5 and not announced:
            emit(Note(f"waiting for another process to finish {waiting_for}"))
            announced = True
        emit(Alive())  # the holder's own agent notices if that process stalls
        time.sleep(_POLL_S)
    return False
