"""Find the examples that make a step fail, by running parts of its batch. This needs no Paddle."""

from collections.abc import Callable, Collection, Generator
from dataclasses import replace
from typing import Any

from harness.data.batches import Sequence

TryBatch = Callable[[list[Sequence]], Generator[Any, None, str]]
"""Yields a global batch's micro-batches to the Trainer, which makes no update. Returns what was not finite, or ""."""
MOST_CULPRITS = 8


def only(sequences: list[Sequence], members: Collection[int]) -> list[Sequence]:
    """Return the batch with only these examples. Its counts of trained tokens stay those of the whole batch."""
    batch = []
    for sequence in sequences:
        kept = [index for index, member in enumerate(sequence.members) if member in members]
        examples = tuple(sequence.examples[index] for index in kept)
        part = replace(
            sequence,
            examples=examples,
            length=sum(map(len, examples)),
            members=tuple(sequence.members[index] for index in kept),
            forks=tuple(sequence.forks[index] for index in kept) if sequence.forks else (),
        )
        batch.append(part if kept else Sequence())
    return batch


def find_culprits(sequences: list[Sequence], try_batch: TryBatch) -> Generator[Any, None, list[int]]:
    """Halve a batch that fails, down to single examples, or to groups that fail only together.

    The result is empty if no example stands out, because each of many fails.
    """
    members = list(dict.fromkeys(member for sequence in sequences for member in sequence.members))
    found: list[list[int]] = []
    failing = [members]
    while failing and len(found) <= MOST_CULPRITS:
        group, halves = failing.pop(), []
        if middle := len(group) // 2:
            for half in (group[:middle], group[middle:]):
                if (yield from try_batch(only(sequences, set(half)))):
                    halves.append(half)
        failing += halves
        if not halves:
            found.append(group)
    if len(found) > MOST_CULPRITS or len(found) == len(members) > 2:
        return []
    return sorted(member for group in found for member in group)


def score_without_spread(sequences: list[Sequence], score: Callable[[list[Sequence]], list[int]]) -> None:
    """Score a batch whose scores are kept. `score` returns the examples whose scores are not finite.

    One example's NaN spreads to its neighbours, and a card can make a NaN by chance. If that score were kept, a sound
    example would fail in every later step, and get the blame. So each of them is scored again by itself.
    """
    culprits = 0
    for member in score(sequences):
        culprits += len(score(only(sequences, {member})))
        if culprits > MOST_CULPRITS:  # the cause is the model, so more passes would not help
            return
