"""What the last layer's logits become: the loss over reply tokens, or the next token of a sample."""

from typing import Any

import paddle
from paddleformers.nn.criterion.interface import CriterionLayer

from harness.data.batches import NO_LOSS


def _logits(outputs: Any) -> Any:
    return getattr(outputs, "logits", outputs)


class ReplyLoss(paddle.nn.Layer):
    """A micro-batch's summed loss times `scale`. The library's mean would let a short reply count as much as a long."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._mean = CriterionLayer(config)
        self._sums: list[Any] = []
        self.scale = 1.0

    def forward(self, outputs: Any, labels: Any) -> Any:
        count = (labels != NO_LOSS).sum()
        # A micro-batch of filling has no mean, yet must take part in the backward pass: lend it labels of no weight.
        labels = paddle.where(count > 0, labels, paddle.zeros_like(labels))
        mean, _ = self._mean(_logits(outputs), labels)
        with paddle.amp.auto_cast(enable=False):
            total = mean.astype("float32") * count.astype("float32")
            self._sums.append(total.detach())
            return total * self.scale

    def take_sum(self) -> float:
        """Over the micro-batches since the last call. Zero on all pipeline stages but the last."""
        sums, self._sums = self._sums, []
        return paddle.add_n(sums).item() if sums else 0.0


class BestToken(paddle.nn.Layer):
    """In place of a loss: at each labelled position, the best logit in this rank's part of the vocabulary."""

    def __init__(self, tp_rank: int) -> None:
        super().__init__()
        self._tp_rank = tp_rank
        self.best: list[tuple[float, int]] = []

    def forward(self, outputs: Any, labels: Any) -> Any:
        logits = paddle.gather_nd(_logits(outputs), paddle.nonzero(labels != NO_LOSS)).astype("float32")
        tokens = logits.argmax(-1) + self._tp_rank * logits.shape[-1]
        self.best = list(zip(logits.max(-1).tolist(), tokens.tolist(), strict=True))
        return paddle.zeros([], "float32")
