"""A classifier's scores. `sums["confusion"]` counts the records of each pair of true and predicted class."""

from collections import Counter
from collections.abc import Mapping
from statistics import fmean
from typing import Any

MOST_MATRIX_CLASSES = 1000


def _by_class(confusion: Mapping[tuple[int, int], int]) -> dict[int, dict[str, float]]:
    """Score each class that occurs or is predicted. A share of nothing is 0."""
    actual: Counter[int] = Counter()
    predicted: Counter[int] = Counter()
    for (true, guess), count in confusion.items():
        actual[true] += count
        predicted[guess] += count
    right = {index: confusion.get((index, index), 0) for index in sorted({*actual, *predicted})}
    return {
        index: {
            "precision": count / max(predicted[index], 1),
            "recall": count / max(actual[index], 1),
            "f1": 2 * count / (actual[index] + predicted[index]),
            "support": actual[index],
        }
        for index, count in right.items()
    }


def figures(sums: Mapping[str, Any], count: int) -> dict[str, float]:
    right = sum(records for (true, guess), records in sums["confusion"].items() if true == guess)
    macro_f1 = fmean(scores["f1"] for scores in _by_class(sums["confusion"]).values())
    return {"loss": sums["loss"] / count, "accuracy": right / count, "f1": macro_f1}


def details(sums: Mapping[str, Any], classes: list[str]) -> dict[str, Any]:
    confusion, indices = sums["confusion"], range(len(classes))
    scores, unseen = _by_class(confusion), {"precision": 0.0, "recall": 0.0, "f1": 0.0, "support": 0}
    matrix = None
    if len(classes) <= MOST_MATRIX_CLASSES:
        matrix = [[confusion.get((true, guess), 0) for guess in indices] for true in indices]
    return {"classes": {classes[index]: scores.get(index, unseen) for index in indices}, "confusion_matrix": matrix}
