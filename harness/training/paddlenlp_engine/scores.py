"""Evaluation figures from counts that add up over batches and ranks."""

import numpy as np

from harness.models.tensor_files import Array


def count(labels: Array, predictions: Array, classes: int) -> Array:
    """For each class: its records, its predictions, and the right ones. Filling rows have a negative label."""
    real = labels >= 0
    groups = (labels[real], predictions[real], labels[real & (labels == predictions)])
    return np.stack([np.bincount(group, minlength=classes) for group in groups])


def scores(counts: Array) -> dict[str, float]:
    """F1 is the macro average over the classes that occur or are predicted."""
    actual, predicted, right = counts
    occurs = actual + predicted > 0
    return {
        "eval_accuracy": float(right.sum() / actual.sum()),
        "eval_f1": float(np.mean(2 * right[occurs] / (actual + predicted)[occurs])),
    }
