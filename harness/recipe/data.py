"""The recipe's `data` section."""

from pydantic import Field

from harness.recipe.fields import InputPath, Section


class Data(Section):
    """The records to train and evaluate on."""

    train: InputPath
    """The training file."""
    eval: InputPath | None = None
    """The evaluation file."""
    max_length: int = Field(default=8192, ge=2)
    """Tokens in one sequence."""
    packing: bool = True
    """Put several records in one sequence, without attention between them."""
    shuffle: bool = True
    """Shuffle in each epoch."""
