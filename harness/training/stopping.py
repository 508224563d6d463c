"""SIGTERM in a worker.

Until a step is done there is nothing to save, and the signal ends the process, even inside a blocking call of Paddle's.
From then on it sets a flag, which the ranks share at their next reduction, so that all stop at the same step.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator

_requested = threading.Event()


class Stopped(Exception):
    """All ranks have agreed to stop, and have saved."""


@contextlib.contextmanager
def importing_paddle() -> Iterator[None]:
    """Hold SIGTERM back while Paddle is imported, then remove its handler, which would print a C++ stack."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def defer() -> None:
    signal.signal(signal.SIGTERM, lambda *_: _requested.set())
    # Gloo and the store treat an interrupted system call as a broken connection.
    signal.siginterrupt(signal.SIGTERM, False)


def requested() -> bool:
    return _requested.is_set()
