"""Decide whether this node holds the others back, from the `Pace` that each of its workers reports for each round."""

import statistics
from collections import defaultdict, deque
from dataclasses import dataclass

from harness.agent.console import Console
from harness.runfolder.writer import Writer
from netprobe.support.terminal import paint, printable

CODE = "node-slow"
SLOW = 1.4
"""A rank is slow in a round if it needs this many times as long as the other nodes."""
ROUNDS = 6
SLOW_ROUNDS = 5
"""So many of the last `ROUNDS` must be slow. One long pause, or a busy neighbour for a moment, is no alarm."""
FIX = "Look for other processes, a CPU limit or a hot card on that host (`top`, `xpu-smi`), or replace the node."


@dataclass(frozen=True)
class Slowness:
    hostname: str
    rank: int | None = None
    """The rank that is slow, or None if the node keeps pace again."""
    factor: float = 1.0


class SlownessWatch:
    def __init__(self, hostname: str) -> None:
        self._hostname = hostname
        self._factors: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=ROUNDS))
        self._is_slow = False

    def note(self, rank: int, factor: float) -> Slowness | None:
        """Take a rank's result for one round. Return the news if the node has become slow, or keeps pace again."""
        self._factors[rank].append(factor)
        slow_rounds = {rank: sum(each >= SLOW for each in factors) for rank, factors in self._factors.items()}
        if self._is_slow and not any(slow_rounds.values()):
            self._is_slow = False
            return Slowness(self._hostname)
        if not self._is_slow and slow_rounds[rank] >= SLOW_ROUNDS:
            self._is_slow = True
            return Slowness(self._hostname, rank, statistics.median(self._factors[rank]))
        return None


def report_slowness(node: int, slowness: Slowness, console: Console, writer: Writer) -> None:
    where = printable(f"node {node} ({slowness.hostname})")
    if slowness.rank is None:
        console.say(f"{where} keeps pace with the other nodes again")
        writer.timeline("cleared", code=CODE, node=node)
        return
    message = (
        f"holds the other nodes back: rank {slowness.rank} needs about {slowness.factor:.1f} times as long as they do"
        " for the same work, not counting waits"
    )
    console.say(f"{paint(f'warning [{CODE}]', 'warning', console.colour)} {where}: {message}\n  fix: {FIX}")
    writer.timeline("warning", code=CODE, node=node, hostname=slowness.hostname, where=where, message=message, fix=FIX)
