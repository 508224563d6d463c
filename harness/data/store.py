"""The arrays in the cache, which the preparation writes and every rank maps into memory.

A *token folder* holds the examples of one data file:

| file | type | holds |
|---|---|---|
| `tokens` | uint32 | all examples end to end; the top bit marks a trained token, or a classifier's second text |
| `ends` | int64 | where each example ends in `tokens` |
| `targets` | int32 | each example's number of trained tokens, or its class as an index into the folder's own labels |
| `forks` | 2 x int32 | each example's `Fork` if the examples are pairs of replies, else nothing |
| `records` | text | only for prediction: each example's record, as a line of JSON |

A *data set folder* names token folders, numbers their examples through, and groups them into sequences: `members`
(int64) lists examples, and `ends` (int64) says where each sequence ends in that list.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data.tokenise import MARK as MARK
from harness.data.tokenise import Fork
from netprobe.support.errors import InputError

CACHE_VERSION = 4
Array = NDArray[Any]


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / "summary.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: the data cache is damaged ({error}). Run the job again to rebuild it.") from None


def map_array(path: Path, dtype: str) -> Array:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def count_examples(token_folder: Path) -> int:
    return (token_folder / "ends").stat().st_size // 8


def read_lengths(token_folder: Path, start: int, stop: int) -> Array:
    """Read the lengths of some examples. Unlike a mapped file, this leaves nothing in memory."""
    before = min(start, 1)
    ends = np.fromfile(token_folder / "ends", "<i8", stop - start + before, offset=8 * (start - before))
    return np.diff(ends, prepend=0)[before:]


class TokenFolder:
    def __init__(self, folder: Path) -> None:
        self.summary = read_summary(folder)
        self.tokens = map_array(folder / "tokens", "<u4")
        self.ends = map_array(folder / "ends", "<i8")
        self.targets = map_array(folder / "targets", "<i4")
        self._forks = map_array(folder / "forks", "<i4").reshape(-1, 2)

    def __len__(self) -> int:
        return len(self.ends)

    def lengths(self) -> Array:
        return np.diff(self.ends, prepend=0).astype(np.int32)

    def example(self, index: int) -> Array:
        return self.tokens[self.ends[index - 1] if index else 0 : self.ends[index]]

    def fork(self, index: int) -> Fork | None:
        return Fork(*self._forks[index].tolist()) if len(self._forks) else None
