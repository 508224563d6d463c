"""Record which nodes train in an attempt, and in which order."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

Standing = Literal["fit", "suspect", "unfit"]
"""A suspect node trains only if no fit one can take its place. An unfit node does not train at all."""


@dataclass(frozen=True)
class Arrivals:
    """The nodes that have reached node 0 so far."""

    standings: dict[int, Standing]
    """By rank."""
    waited_s: float
    job_has_run: bool
    """Whether one of them was in an earlier session of this job."""


Seating = Callable[[Arrivals], list[int] | None]
"""Chooses the ranks that take part in a session, or returns None to wait for more. The other nodes stand by."""


@dataclass(frozen=True)
class Membership:
    """The nodes of one attempt. Node 0 decides this before each attempt.

    A node's *rank* is its name, and never changes: it names the node in messages and in the run's folder. Its
    *position* among the training nodes decides its workers' ranks, and so which part of the model they hold.
    """

    generation: int
    """Counts the job's restarts."""
    training: list[int]
    """The ranks of the nodes that train, in the order of their positions."""
    spares: list[int] = field(default_factory=list)
    """The ranks of the nodes that stand by."""

    def position(self, rank: int) -> int:
        return self.training.index(rank)

    def followed_by(self, generation: int, training: list[int], spares: list[int]) -> "Membership":
        """Build the next membership. A node keeps its position if it can, and a new node takes a free one."""
        kept = [rank if rank in training else None for rank in self.training[: len(training)]]
        others = iter(sorted(set(training) - set(kept)))
        return Membership(generation, [*(next(others) if rank is None else rank for rank in kept), *others], spares)
