"""Choose the nodes that train, in a job that has spares or may shrink. These are pure functions."""

from collections.abc import Mapping
from dataclasses import dataclass

from netprobe.control.membership import Arrivals, Standing

SETTLE_S = 2.0
"""How long the nodes that trained get to come back, before a spare takes the place of one."""


@dataclass(frozen=True)
class Reserve:
    """What the job could do now, apart from a restart on the same nodes."""

    has_spare: bool = False
    can_shrink: bool = False
    can_grow: bool = False


@dataclass(frozen=True)
class Lineup:
    nnodes: int
    """All nodes, with the spares."""
    counts: list[int]
    """The numbers of nodes that the job can train on, largest first."""
    patience_s: float
    """How long to wait for a node that the job can do without."""
    resumes: bool = False
    """Whether the run began in an earlier job. A new run does not start on fewer nodes."""

    def seat(self, arrivals: Arrivals, last: list[int]) -> list[int] | None:
        """Return the ranks for the next preflight, or None to wait. `last` are those of the last attempt."""
        standings, waited_s = arrivals.standings, arrivals.waited_s
        usable = [rank for rank, standing in standings.items() if standing != "unfit"]
        count, all_here = self._largest(len(usable)), len(standings) == self.nnodes
        if not count:
            return None
        if not arrivals.job_has_run:  # the spares take part in the first preflight
            enough = count == self.counts[0] or self.resumes
            return sorted(usable) if all_here or (enough and waited_s >= self.patience_s) else None
        shrinks = count < (len(last) or self.counts[0])
        if waited_s < (0 if all_here else self.patience_s if shrinks else SETTLE_S):
            return None
        usable.sort(key=lambda rank: (rank != 0, standings[rank] != "fit", rank not in last, rank))
        return sorted(usable[:count])

    def training(self, seated: list[int]) -> list[int]:
        return seated[: self._largest(len(seated))]

    def reserve(self, training: int, standing_by: Mapping[int, Standing]) -> Reserve:
        """`training` counts the nodes that train now."""
        usable = training + sum(standing != "unfit" for standing in standing_by.values())
        return Reserve("fit" in standing_by.values(), bool(self._largest(usable - 1)), self._largest(usable) > training)

    def _largest(self, nodes: int) -> int:
        return next((count for count in self.counts if count <= nodes), 0)
