"""The model's output for one micro-batch, as an objective sees it."""

from collections import deque
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.utils.sequence_parallel_utils import GatherOp
from paddleformers.nn.criterion.interface import CriterionLayer
from paddleformers.nn.criterion.sft_loss import sft_preprocess_inputs
from paddleformers.transformers.tensor_parallel_utils import fused_head_and_loss_fn

from harness.data.batches import NO_LOSS, Sequence, locate_replies
from harness.data.store import Array
from harness.objectives.objective import Pairs, Replies


def logits_of(outputs: Any) -> Any:
    return getattr(outputs, "logits", outputs)


class TokenPredictions:
    def __init__(
        self, criterion: Any, outputs: Any, labels: Any, sequences: list[Sequence], reference: Array | None
    ) -> None:
        self._criterion, self._outputs, self._labels = criterion, logits_of(outputs), labels
        self._sequences, self._reference = sequences, reference
        self.members = [member for sequence in sequences for member in sequence.members]
        """The numbers of the micro-batch's examples in their data set."""

    def in_float32(self) -> AbstractContextManager[Any]:
        return paddle.amp.auto_cast(enable=False)

    def cross_entropy(self) -> Any:
        count = (self._labels != NO_LOSS).sum()
        # A micro-batch of filling has no mean, but must take part in the backward pass. It gets labels of no weight.
        labels = paddle.where(count > 0, self._labels, paddle.zeros_like(self._labels))
        mean, _ = self._criterion(self._outputs, labels)
        with self.in_float32():
            return mean.astype("float32") * count.astype("float32")

    def pairs(self) -> Pairs:
        losses = self._token_losses()
        reply_of, tokens = locate_replies(self._sequences, self._labels.shape[1])
        weight = np.ones(len(tokens), np.float32)
        reference = np.zeros_like(tokens) if self._reference is None else self._reference[self.members]
        if not self.members:
            # A micro-batch of filling must take part in the backward pass. It gets one pair of no weight.
            tokens, reference, weight = np.ones((1, 2)), np.zeros((1, 2)), np.zeros(1, np.float32)

        def replies(side: int) -> Replies:
            wanted = np.arange(side, 2 * len(tokens), 2, dtype=np.int32)
            mask = paddle.to_tensor(reply_of.reshape(1, -1)) == paddle.to_tensor(wanted.reshape(-1, 1))
            # A matrix product would be shorter, but a P800 computes that in TF32, with three decimal digits.
            sums = (mask.astype("float32") * losses.reshape([1, -1])).sum(1)
            return Replies(
                -sums, *(paddle.to_tensor(table[:, side].astype(np.float32)) for table in (reference, tokens))
            )

        with self.in_float32():
            return Pairs(replies(0), replies(1), paddle.to_tensor(weight))

    def _token_losses(self) -> Any:
        """Return each position's cross entropy in float32, and 0 where there is no label."""
        criterion, config = self._criterion, self._criterion.config
        logits, labels, hidden, weight, bias, transposed = sft_preprocess_inputs(criterion, self._outputs, self._labels)
        if logits is not None:
            logits = logits.reshape([*labels.shape, -1]) if logits.ndim == 2 else logits
            return criterion.loss_func(logits.astype("float32"), labels.unsqueeze(-1)).astype("float32")
        # With `use_fused_head_and_loss_fn`, the model stops before its head, and the logits are computed in parts.
        return fused_head_and_loss_fn(
            GatherOp.apply(hidden) if config.sequence_parallel else hidden,
            weight,
            bias,
            labels,
            None,
            transposed,
            config.vocab_size,
            config.tensor_model_parallel_size,
            config.tensor_parallel_output,
            False,
            criterion.loss_subbatch_sequence_length if criterion.use_subbatch else labels.shape[1],
            return_token_loss=True,
            ignore_index=NO_LOSS,
        )


class PredictionQueue:
    """Pairs each output of the model with its micro-batch's sequences, since the Trainer passes on only the labels."""

    def __init__(self, config: Any) -> None:
        self._criterion = CriterionLayer(config)
        self._expected: deque[list[Sequence]] = deque()
        self._reference: Array | None = None

    def expect(self, micro_batches: list[list[Sequence]], reference: Array | None) -> None:
        """Name the micro-batches that come next. `reference` has their data set's `ReferenceScores.table`."""
        self._expected, self._reference = deque(micro_batches), reference

    def next_predictions(self, outputs: Any, labels: Any) -> TokenPredictions:
        return TokenPredictions(self._criterion, outputs, labels, self._expected.popleft(), self._reference)
