"""Record which nodes train in an attempt, and in which order."""

from dataclasses import dataclass, field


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

    @classmethod
    def of_all(cls, nnodes: int, generation: int = 0) -> "Membership":
        """Build a membership in which all nodes train, in the order of their ranks."""
        return cls(generation, list(range(nnodes)))

    def position(self, rank: int) -> int:
        return self.training.index(rank)
