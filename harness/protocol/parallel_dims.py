"""How a job's workers divide the batch and the model among themselves."""

from dataclasses import dataclass
from typing import NamedTuple


class Coordinates(NamedTuple):
    dp: int
    sharding: int = 0
    pp: int = 0
    tp: int = 0

    def holds_same(self, other: "Coordinates", *, sharded: bool) -> bool:
        """Whether both ranks hold the same part of the weights, or of the state that is `sharded`."""
        return (self.pp, self.tp) == (other.pp, other.tp) and (not sharded or self.sharding == other.sharding)


@dataclass(frozen=True)
class ParallelDims:
    world_size: int
    sharding: int = 1
    pp: int = 1
    tp: int = 1

    @property
    def dp(self) -> int:
        return self.replicas // self.sharding

    @property
    def replicas(self) -> int:
        """Copies of the model that each take a part of the batch."""
        return self.world_size // (self.tp * self.pp)

    def copies(self, *, sharded: bool, split: bool) -> int:
        """Count the ranks that hold the same values of a tensor. `split` means that tensor parallelism cuts it."""
        return (self.dp if sharded else self.replicas) * (1 if split else self.tp)
