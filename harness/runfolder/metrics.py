"""Read metrics.jsonl, keeping only the values that are safe to compute with."""

from pathlib import Path
from typing import Any

from harness.runfolder.paths import read_lines

Figures = dict[str, float]

_LARGEST = 1e100
"""Larger than any float32, but small enough that computing a plot's axis cannot overflow."""


def numbers_of(row: dict[str, Any]) -> Figures:
    """Leave out the values that are not finite numbers."""
    return {name: value for name, value in row.items() if type(value) in (int, float) and abs(value) < _LARGEST}


def read_metrics(path: Path) -> list[Figures]:
    """Return the rows that have a `step`."""
    return [row for row in map(numbers_of, read_lines(path)) if "step" in row]
