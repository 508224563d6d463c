"""What a kind of training supplies, and what an engine gives it in return."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from harness.data.batches import Sequence
    from harness.data.packing import Packing
    from harness.data.readers.text import TextFile
    from harness.data.store import TokenFolder
    from harness.data.writer import ExampleWriter
    from harness.recipe.data import Data
    from harness.recipe.training import Train

Tensor = Any
"""A Paddle tensor. An objective uses only its methods and operators."""


class Predictions(Protocol):
    """What the model predicts for one micro-batch."""

    def cross_entropy(self) -> Tensor:
        """Return the sum of the cross entropy over all labels."""


def summed_cross_entropy(predictions: Predictions, train: Train) -> dict[str, Tensor]:
    return {"loss": predictions.cross_entropy()}


def means(sums: Mapping[str, Any], count: int) -> dict[str, float]:
    return {name: total / count for name, total in sums.items()}


@dataclass(frozen=True, kw_only=True)
class Objective:
    """How records become tokens, batches, a loss and figures."""

    name: str

    # From records to tokens
    read: Callable[[TextFile, Data], Iterable[object]]
    """Parse a file's records. This needs no tokenizer."""
    load_tokenizer: Callable[[Path, Data], Any]
    """Load the tokenizer from the model's folder."""
    tokenise: Callable[[TextFile, Any, ExampleWriter], dict[str, Any]]
    """Give the writer a file's examples, and return what to add to the file's summary in the cache."""
    show_example: Callable[[Any, TokenFolder], str]
    """Describe a file's first example for `--dry-run`, with the tokenizer's help."""
    least_length: int = 2
    """The smallest `data.max_length` that leaves room for any text."""
    has_classes: bool = False
    """Whether each example has a class, in place of tokens to predict."""

    # From examples to batches
    packing: Packing
    """How examples share a sequence if `data.packing` is on."""

    # From a model's predictions to a loss and figures
    measure: Callable[[Any, Train], dict[str, Tensor]] = summed_cross_entropy
    """Return the sums of `loss` and of the other figures over one micro-batch's `Predictions`."""
    sums: tuple[str, ...] = ("loss",)
    """The keys of that result. Pipeline stages that compute no loss must know them too."""
    count: Callable[[Sequence], int]
    """Count what a sequence adds to the loss's denominator: its trained tokens, or its records."""
    figures: Callable[[Mapping[str, Any], int], dict[str, float]] = means
    """Turn the sums and the count of a whole evaluation into its figures."""
