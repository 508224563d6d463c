"""Read metrics.jsonl, keeping only the values that are safe to compute with."""

from pathlib import Path

from harness.runfolder.paths import read_lines

Figures = dict[str, float]

_LARGEST = 1e100
"""Larger than any float32, but small enough that computing a plot's axis cannot overflow."""


def read_metrics(path: Path) -> list[Figures]:
    """Return the rows that have a `step`. Values that are not finite numbers are left out of their row."""
    rows = (
        {name: value for name, value in row.items() if type(value) in (int, float) and abs(value) < _LARGEST}
        for row in read_lines(path)
    )
    return [row for row in rows if "step" in row]
