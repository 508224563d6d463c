"""What the preparation has put into the cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.recipe.data import DataFile


@dataclass(frozen=True)
class Tokenised:
    file: DataFile
    folder: Path
    summary: dict[str, Any]


@dataclass(frozen=True)
class DataSplit:
    """The training or the evaluation data."""

    files: list[Tokenised]
    folder: Path
    summary: dict[str, Any]


@dataclass(frozen=True)
class PreparedData:
    train: DataSplit
    eval: DataSplit | None
    unit: str
    """What messages call one example."""
    limit: int
    steps_per_epoch: int
    total_steps: int
    labels: list[str]
    stop_ids: list[int]
