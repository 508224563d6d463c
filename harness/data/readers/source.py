"""What every open data file has, whatever its format."""

import os
from typing import IO

from harness.recipe.data import Columns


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

    @property
    def position(self) -> int:
        """How many of the file's `size` bytes have been read."""
        return self._raw.tell()

    def has_suffix(self, *suffixes: str) -> bool:
        return self.path.lower().removesuffix(".gz").endswith(suffixes)
