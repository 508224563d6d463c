"""The classifier's output for one micro-batch, as an objective sees it."""

from typing import Any

import paddle

from harness.data.batches import NO_LOSS


class ClassPredictions:
    def __init__(self, logits: Any, labels: Any) -> None:
        self._logits, self._labels = logits, labels

    def cross_entropy(self) -> Any:
        """Return a sum, where the model's own loss is a mean: an epoch's last batch has rows without a record."""
        return paddle.nn.functional.cross_entropy(
            self._logits, self._labels, ignore_index=NO_LOSS, reduction="none"
        ).sum()

    def best(self) -> list[tuple[int, float]]:
        """Return each row's most likely class, and its probability."""
        return [(int(row.argmax()), float(row.max())) for row in paddle.nn.functional.softmax(self._logits).numpy()]
