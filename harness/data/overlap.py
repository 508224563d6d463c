"""Count the evaluation examples that are also trained on."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import xxhash

from harness.data.store import count_examples, read_lengths
from harness.protocol.events import Alive, emit

_BLOCK_EXAMPLES = 1 << 16


def count_shared(train: list[Path], evaluation: list[Path]) -> int:
    """Both are lists of token folders. Only the evaluation examples' hashes are kept in memory."""
    unseen = Counter(_hashes(evaluation))
    return sum(unseen.pop(example, 0) for example in _hashes(train))


def _hashes(folders: list[Path]) -> Iterator[int]:
    for folder in folders:
        count = count_examples(folder)
        with (folder / "tokens").open("rb") as tokens:
            for start in range(0, count, _BLOCK_EXAMPLES):
                emit(Alive())
                for length in read_lengths(folder, start, min(start + _BLOCK_EXAMPLES, count)).tolist():
                    yield xxhash.xxh3_64_intdigest(tokens.read(4 * length))
