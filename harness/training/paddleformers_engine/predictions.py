"""The model's output for one micro-batch, as an objective sees it."""

from collections import deque
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle

from harness.data.batches import Sequence, collate, locate_replies
from harness.data.store import Array
from harness.objectives.objective import Pairs, Replies


def output_of_head(outputs: Any) -> Any:
    """A pipeline passes it on as it is, and a whole model under the name `logits`."""
    return getattr(outputs, "logits", outputs)


class TokenPredictions:
    def __init__(self, losses: Any, sequences: list[Sequence], reference: Array | None) -> None:
        """`losses` has each position's cross entropy, by row."""
        self._losses, self._sequences, self._reference = losses, sequences, reference
        self.members = [member for sequence in sequences for member in sequence.members]
        """The numbers of the micro-batch's examples in their data set."""

    def in_float32(self) -> AbstractContextManager[Any]:
        return paddle.amp.auto_cast(enable=False)

    def cross_entropy(self) -> Any:
        with self.in_float32():
            return self._losses.sum()

    def pairs(self) -> Pairs:
        reply_of, tokens = locate_replies(self._sequences, self._losses.shape[1])
        weight = np.ones(len(tokens), np.float32)
        reference = np.zeros_like(tokens) if self._reference is None else self._reference[self.members]
        with self.in_float32():
            if self.members:
                sums = self._sum_each_reply(reply_of.ravel())
            else:  # A micro-batch of filling must take part in the backward pass. It gets one pair of no weight.
                tokens, reference, weight = np.ones((1, 2)), np.zeros((1, 2)), np.zeros(1, np.float32)
                sums = [self._losses.sum().reshape([1])] * 2

            def replies(side: int) -> Replies:
                tables = (paddle.to_tensor(table[:, side].astype(np.float32)) for table in (reference, tokens))
                return Replies(-paddle.concat(sums[side::2]), *tables)

            return Pairs(replies(0), replies(1), paddle.to_tensor(weight))

    def _sum_each_reply(self, reply_of: Array) -> list[Any]:
        """A mask for each reply would grow with the square of a packed sequence's length."""
        starts = np.flatnonzero(np.diff(reply_of, prepend=-2))
        runs = paddle.split(self._losses.reshape([-1]), np.diff(starts, append=len(reply_of)).tolist())
        return [run.sum(keepdim=True) for run, reply in zip(runs, reply_of[starts], strict=True) if reply >= 0]


class PredictionQueue:
    """Pairs each output of the model with its micro-batch's sequences, since the Trainer passes on only the labels."""

    def __init__(self) -> None:
        self._expected: deque[list[Sequence]] = deque()
        self._reference: Array | None = None

    def expect(self, micro_batches: list[list[Sequence]], reference: Array | None) -> None:
        """Name the micro-batches that come next. `reference` has their data set's `ReferenceScores.table`."""
        self._expected, self._reference = deque(micro_batches), reference

    def next_labels(self, positions: int) -> Array:
        """Return the labels of the micro-batch that is passing through the model. The head does not get them."""
        sequences = self._expected[0]
        return collate(sequences, positions // len(sequences))["labels"]

    def next_predictions(self, outputs: Any, labels: Any) -> TokenPredictions:
        losses = output_of_head(outputs).reshape(labels.shape)
        return TokenPredictions(losses, self._expected.popleft(), self._reference)
