"""The classifier's output for one micro-batch, as an objective sees it."""

from typing import Any

import numpy as np
import paddle

from harness.data.batches import NO_LOSS
from harness.models.tensor_files import Array


class ClassPredictions:
    def __init__(self, logits: Any, labels: Any) -> None:
        self._logits, self._labels = logits, labels

    def cross_entropy(self) -> Any:
        """Return a sum, where the model's own loss is a mean: an epoch's last batch has rows without a record."""
        return paddle.nn.functional.cross_entropy(
            self._logits, self._labels, ignore_index=NO_LOSS, reduction="none"
        ).sum()

    def class_counts(self) -> Array:
        """Count, for each class: its records, its predictions, and the right predictions."""
        labels, predicted = self._labels.numpy(), self._logits.argmax(-1).numpy()
        real = labels != NO_LOSS
        groups = (labels[real], predicted[real], labels[real & (labels == predicted)])
        return np.stack([np.bincount(group, minlength=self._logits.shape[-1]) for group in groups])
