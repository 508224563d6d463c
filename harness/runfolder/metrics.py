"""metrics.jsonl, as figures that are safe to compute with."""

from pathlib import Path

from harness.runfolder.paths import read_lines

Figures = dict[str, float]

_LARGEST = 1e100
"""Beyond any float32, and far enough from infinity to compute an axis."""


def read_metrics(path: Path) -> list[Figures]:
    """Every row has a `step`. A value that is no finite number is left out of its row."""
    rows = (
        {name: value for name, value in row.items() if type(value) in (int, float) and abs(value) < _LARGEST}
        for row in read_lines(path)
    )
    return [row for row in rows if "step" in row]
