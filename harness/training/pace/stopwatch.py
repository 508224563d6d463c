"""Time a layer's calls, without their waits for other ranks, and compare with other nodes. This needs no Paddle."""

import contextlib
import functools
import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

QUEUE_WEIGHT = 0.2
"""How much the time counts in which this thread was ready, but another process had the core.

The kernel shares cores unevenly: beside two busy processes, one of two equal ranks took 1.4 times as long for minutes.
With this weight that is no alarm, but a rank that gets only a quarter of a core still is one.
"""
SIZES_PER_DOUBLING = 8
SIZES = 20 * SIZES_PER_DOUBLING
"""Inputs whose tokens differ by less than 9% have the same size. The last size has a million tokens."""


@dataclass
class LayerTimes:
    """The number of timed calls, and their total seconds, for each size."""

    calls: list[float] = field(default_factory=lambda: [0.0] * SIZES)
    seconds: list[float] = field(default_factory=lambda: [0.0] * SIZES)

    def add(self, tokens: int, seconds: float) -> None:
        size = min(round(math.log2(max(tokens, 1)) * SIZES_PER_DOUBLING), SIZES - 1)
        self.calls[size] += 1
        self.seconds[size] += seconds

    def time_for(self, other: "LayerTimes") -> float:
        """Return how long the calls of `other` would have taken here, or 0 if nothing was timed here.

        Ranks get batches of unequal length, and some always get the longer ones. Where a size was not seen here, the
        estimate errs on the long side: a smaller input takes no longer, and attention grows at most with the square.
        """
        seen, total_s = [size for size, calls in enumerate(self.calls) if calls], 0.0
        for size, calls in enumerate(other.calls):
            if calls and seen:
                nearest = min((abs(size - each), each) for each in seen)[1]
                growth = 4 ** (max(size - nearest, 0) / SIZES_PER_DOUBLING)
                total_s += calls * growth * self.seconds[nearest] / self.calls[nearest]
        return total_s


def slowness(own: LayerTimes, other_nodes: list[LayerTimes]) -> float | None:
    """Return how many times as long as the typical other node this rank needed, or None if that is not known."""
    expected = [seconds for node in other_nodes if (seconds := node.time_for(own))]
    return sum(own.seconds) / statistics.median(expected) if expected else None


class Stopwatch:
    """On a card, a call only queues work. `drain` waits until the queue is empty, and comes before each reading.

    So it does not matter whether a rank waits in the collective or later, nor whether it sleeps or spins meanwhile.
    """

    def __init__(self, drain: Callable[[], object] | None, clock: Callable[[], float] = time.perf_counter) -> None:
        self._drain, self._clock = drain, clock
        self.times = LayerTimes()
        self.share = 0.0 if drain else 1.0
        """The share of the calls that is timed. Ranks with the same share time the same calls, and so pause at once."""
        self.calls = 0
        self.cost_s = 0.0
        """What the timed calls in `times` have lost by draining."""
        self._credit = 0.0
        self._since: float | None = None
        self._seconds = 0.0
        self._readings = 0

    def start_anew(self) -> None:
        self.times, self.cost_s = LayerTimes(), 0.0

    def is_due(self) -> bool:
        """Count a call, and return whether to time it."""
        self.calls += 1
        self._credit += self.share
        if due := self._credit >= 1:
            self._credit %= 1
        return due

    def time(self, tokens: int, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._seconds, self._readings = 0.0, 0
        self._since = self._read()
        try:
            result = call(*args, **kwargs)
            ended = self._read()
            self.times.add(tokens, self._seconds + ended - self._since)
        finally:
            self._since = None
        if self._drain:
            # The queue is empty, so this reading shows what one costs. Filling the queue again costs as much.
            self.cost_s += (self._read() - ended) * 2 * self._readings
        return result

    def leaving_out(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a call that may wait for other ranks, so that the watch stands still during it."""

        @functools.wraps(call)
        def wait_for_ranks(*args: Any, **kwargs: Any) -> Any:  # harness/agent/health/stacks.py knows this name
            if self._since is None:
                return call(*args, **kwargs)
            self._seconds += self._read() - self._since
            self._since = None
            result = call(*args, **kwargs)
            self._since = self._read()
            return result

        return wait_for_ranks

    def _read(self) -> float:
        if self._drain:
            self._drain()
            self._readings += 1
        return self._clock()


def cpu_clock(schedstat: str = "/proc/thread-self/schedstat") -> Callable[[], float]:
    """Return a clock for a thread that computes on the CPU: the plain one if the kernel does not count its waits."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        descriptor = os.open(schedstat, os.O_RDONLY)

        def clock() -> float:
            queued_s = int(os.pread(descriptor, 80, 0).split()[1]) / 1e9
            return time.perf_counter() - (1 - QUEUE_WEIGHT) * queued_s

        clock()
        return clock
    return time.perf_counter
