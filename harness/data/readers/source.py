"""What every open data file has, whatever its format."""

import json
import os
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

from harness.recipe.data import Columns
from netprobe.support.errors import InputError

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
        self.legacy = False
        """Read as the first release did, so that a run which it began can resume."""
        self.is_wanted: Callable[[object], bool] | None = None
        """Chooses among the parsed records, if a share of them is held out."""
        self.for_prediction = False
        """A record then needs no reply and no label."""
        self.as_written = ""
        """For prediction: the record that was read last, as a JSON object."""
        self._refusals: list[str] = []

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

    def refuse(self, message: str) -> None:
        """Note a fault that the first release did not see. For a run that it began, this is only a warning."""
        message = message.encode(errors="backslashreplace").decode()
        if self.legacy:
            self.warnings.append(f"THIS RUN MAY TRAIN ON MISREAD RECORDS, as the release that began it did. {message}")
        else:
            self._refusals.append(message)

    def raise_refusals(self) -> None:
        if self._refusals:
            raise InputError("\n".join(self._refusals))
