"""A layer's times by the size of its input, and how one rank's times compare with those of other nodes."""

import math
import statistics
from dataclasses import dataclass, field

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
