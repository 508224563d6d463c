"""Choosing an epoch's examples, and grouping them into sequences."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Literal

import numpy as np

from harness.data.store import Array
from harness.protocol.events import Alive, emit

# Sequences that still take examples. Sorting by length would pack a little tighter, but make each sequence one-sided.
OPEN_SEQUENCES = 128
_BLOCK = 1 << 16

Packing = Literal["never", "mixed", "tight"]
"""`mixed` packs examples in their shuffled order. `tight` sorts them by length first, and needs bounded memory."""


def times_chosen(count: int, weight: float) -> tuple[int, int]:
    """Return how often an epoch holds a whole file of `count` examples, and how many of them it holds once more."""
    return divmod(max(round(count * weight), 1), count)


def choose(counts: list[int], weights: list[float], seed: int) -> Array:
    """List each file's examples `weight` times, numbered through all files. A fraction takes a seeded sample."""
    chosen, first = [], 0
    for file, (count, weight) in enumerate(zip(counts, weights, strict=True)):
        passes, rest = times_chosen(count, weight)
        chosen += [np.arange(first, first + count)] * passes
        if rest:
            chosen.append(first + np.sort(np.random.RandomState([seed, file, 1]).permutation(count)[:rest]))
        first += count
    return np.concatenate(chosen)


def pack(examples: Array, lengths: Array, limit: int, *, keep_order: bool) -> tuple[Array, Array]:
    """Return the examples grouped by sequence, and where each sequence ends among them."""
    assignments = _best_fit(lengths[examples], limit, 1 if keep_order else OPEN_SEQUENCES)
    sequence_of = np.fromiter(assignments, np.int32, len(examples))
    return examples[np.argsort(sequence_of, kind="stable")], np.cumsum(np.bincount(sequence_of))


def pack_tightly(lengths: Array, limit: int) -> tuple[Array, Array]:
    """As `pack`, but take the longest examples first, so that the short ones fill the gaps. Returns indices."""
    longest_first = np.argsort(-lengths, kind="stable")
    sequence_of = np.fromiter(_best_fit(lengths[longest_first], limit, len(lengths)), np.int32, len(lengths))
    return longest_first[np.argsort(sequence_of, kind="stable")], np.cumsum(np.bincount(sequence_of))


def _best_fit(lengths: Array, limit: int, most_open: int) -> Iterator[int]:
    """Yield each example's sequence: the fullest open one that has room. One beyond `limit` gets its own."""
    open_sequences: list[tuple[int, int]] = []  # room, number
    count = 0
    for start in range(0, len(lengths), _BLOCK):
        for length in lengths[start : start + _BLOCK].tolist():
            at = bisect_left(open_sequences, (length, 0))
            if at < len(open_sequences):
                room, number = open_sequences.pop(at)
            else:
                room, number, count = limit, count, count + 1
                if len(open_sequences) == most_open:
                    del open_sequences[0]
            insort(open_sequences, (room - length, number))
            yield number
        emit(Alive())
