"""What every open data file has, whatever its format."""

import json
import os
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

from harness.recipe.data import Columns

Parsed = TypeVar("Parsed")


class RecordFile:
    """An open data file, how the recipe wants it read, and the warnings about it."""

    def __init__(self, path: str, raw: IO[bytes]) -> None:
        self.path, self._raw = path, raw
        self.size = os.fstat(raw.fileno()).st_size
        self.warnings: list[str] = []
        """Complete once all records are read."""
        self.columns = Columns()
        self.ignored_fields: list[str] = []
        self.classes: list[str] = []
        """The names in `data.labels`."""
        self.is_wanted: Callable[[object], bool] | None = None
        """Chooses among the parsed records, if a share of them is held out."""
        self.for_prediction = False
        """A record then needs no reply and no label."""
        self.as_written = ""
        """For prediction: the record that was read last, as a JSON object."""

    def wanted(self, records: Iterator[tuple[int, Parsed]]) -> Iterator[tuple[int, Parsed]]:
        is_wanted = self.is_wanted
        return (record for record in records if is_wanted(record[1])) if is_wanted else records

    def remember(self, record: object) -> None:
        if not isinstance(record, dict):
            record = {"messages" if isinstance(record, list) else "text": record}
        self.as_written = json.dumps(record, ensure_ascii=False, default=str)

    @property
    def position(self) -> int:
        """How many of the file's `size` bytes have been read."""
        return self._raw.tell()

    def has_suffix(self, *suffixes: str) -> bool:
        return self.path.lower().removesuffix(".gz").endswith(suffixes)
