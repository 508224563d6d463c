"""This rank's micro-batches of a global batch."""

import math
from collections.abc import Iterator
from typing import Any

import paddle

from harness.data.batches import Sequence, collate
from harness.protocol.job import Job
from harness.training.paddleformers_engine.trainer import MicroBatch
from harness.training.ranks import Ranks

# Few distinct shapes keep a card's memory from fragmenting.
LENGTH_MULTIPLE = {"xpu": 128, "cpu": 8}


class Feeder:
    def __init__(self, job: Job, ranks: Ranks, config: Any) -> None:
        self._ranks, self._config = ranks, config
        self._size = job.recipe.train.micro_batch_size
        self._multiple = math.lcm(LENGTH_MULTIPLE[job.shape.device], ranks.dims.tp)

    def split(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        """Return the sequences of each of this rank's micro-batches, longest first."""
        mine = self._ranks.share_of(sequences)
        return [mine[start : start + self._size] for start in range(0, len(mine), self._size)]

    def share(self, sequences: list[Sequence]) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches as the model's inputs."""
        groups = self.split(sequences)
        for group in groups:
            # A pipeline sends all micro-batches of a step in one shape.
            yield self._micro_batch(group, (groups[0] if self._ranks.dims.pp > 1 else group)[0].length)

    def _micro_batch(self, sequences: list[Sequence], longest: int) -> MicroBatch:
        length = math.ceil(max(longest, 1) / self._multiple) * self._multiple
        self._config.max_sequence_length = length  # sequence parallelism takes the shape from here
        return {name: paddle.to_tensor(array) for name, array in collate(sequences, length).items()}
