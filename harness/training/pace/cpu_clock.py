"""The clock for a rank that computes on the CPU."""

import contextlib
import os
import time
from collections.abc import Callable

QUEUE_WEIGHT = 0.2
"""How much the time counts in which this thread was ready, but another process had the core.

The kernel shares cores unevenly: beside two busy processes, one of two equal ranks took 1.4 times as long for minutes.
With this weight that is no alarm, but a rank that gets only a quarter of a core still is one.
"""


def cpu_clock(schedstat: str = "/proc/thread-self/schedstat") -> Callable[[], float]:
    """Return a clock for the calling thread. It is the plain one if the kernel does not count the time in its queue."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        descriptor = os.open(schedstat, os.O_RDONLY)

        def clock() -> float:
            queued_s = int(os.pread(descriptor, 80, 0).split()[1]) / 1e9
            return time.perf_counter() - (1 - QUEUE_WEIGHT) * queued_s

        clock()
        return clock
    return time.perf_counter
