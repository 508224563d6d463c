"""The recipe's `data` section."""

import codecs
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from harness.recipe.fields import InputPath, Section


def _check_encoding(name: str) -> str:
    if name != "auto":
        try:
            "".encode(codecs.lookup(name).name)
        except (LookupError, ValueError):
            raise ValueError("not a text encoding; try utf-8, gb18030, big5 or cp1252") from None
    return name


def _check_labels(labels: list[str]) -> list[str]:
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise ValueError(f"{repeated[0]!r} is listed twice")
    return labels


def _as_files(value: object) -> object:
    items = value if isinstance(value, list) else [value]
    return [item if isinstance(item, dict | DataFile) else {"path": item} for item in items]


class DataFile(Section):
    """One file of records. A plain path stands for `{path: ...}`."""

    path: InputPath
    """JSON lines or a JSON array; for classification also CSV or TSV. It may be gzipped."""
    weight: float = Field(default=1, gt=0, le=1000)
    """How often an epoch holds each record: 2 is twice, 0.5 is a seeded half of the records."""


DataFiles = Annotated[list[DataFile], Field(min_length=1), BeforeValidator(_as_files)]


class Columns(Section):
    """Classification: the columns or JSON fields to read, where their names are not among the usual ones."""

    text: str | None = None
    """The text."""
    text_pair: str | None = None
    """The second text of a pair."""
    label: str | None = None
    """The class."""


class Data(Section):
    """The records to train and evaluate on."""

    train: DataFiles
    """The training file, or a list of files, each a path or `{path, weight}`."""
    eval: DataFiles | None = None
    """The evaluation file, or a list of files."""
    max_length: int = Field(default=8192, ge=2, le=2**24)
    """Tokens in one sequence. For classification, the model's positions are the limit."""
    too_long: Literal["truncate", "skip", "error"] = "truncate"
    """What happens to a record beyond `max_length`. Such records are always counted and reported."""
    packing: bool = True
    """Put several chat records in one sequence, without attention between them."""
    shuffle: bool = True
    """Shuffle in each epoch."""
    encoding: Annotated[str, AfterValidator(_check_encoding)] = "auto"
    """The files' text encoding. `auto` recognises UTF-8, UTF-16, UTF-32 and GB18030."""
    chat_template: InputPath | None = None
    """A Jinja file to use in place of the model's chat template."""
    columns: Columns = Field(default_factory=Columns)
    labels: Annotated[list[str], Field(min_length=2), AfterValidator(_check_labels)] | None = None
    """Classification: the class names in order. Unless given: the model's if they fit, else those of `train`."""
