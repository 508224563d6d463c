"""The rows of a CSV or TSV file, each with the line on which it starts."""

import csv
import re
from collections.abc import Iterator
from itertools import chain

from harness.data.readers.text import MAX_RECORD_BYTES
from harness.models.tokenizers.conversation import BadRecord

_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_BLANK = " \t\n\x1a"  # Ctrl-Z ends the files of some Windows tools.


def without_empty_end(row: list[str]) -> list[str]:
    """Spreadsheets write separators for columns that hold nothing."""
    return row[: max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)]


def read_rows(
    lines: Iterator[str], delimiter: str, skipped: int = 0, width: int | None = None
) -> Iterator[tuple[int, list[str] | BadRecord]]:
    """Blank rows are left out. `skipped` lines came before these, and a row should have `width` cells."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    return _tab_rows(lines, skipped, width) if delimiter == "\t" else _csv_rows(lines, delimiter, skipped)


def _csv_rows(lines: Iterator[str], delimiter: str, skipped: int) -> Iterator[tuple[int, list[str] | BadRecord]]:
    trimmed = (line.rstrip(_BLANK) + "\n" for line in lines)
    reader = csv.reader(trimmed, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        line = skipped + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield line, BadRecord(f"a double quote is not closed, or not doubled inside a quoted text ({error}).")
            continue
        if any(map(str.strip, row)):
            yield line, row


def _tab_rows(lines: Iterator[str], number: int, width: int | None) -> Iterator[tuple[int, list[str] | BadRecord]]:
    """A line that has all its columns is a row. Any other is read by CSV's rules, where quotes hide tabs and newlines.

    Most TSV files quote nothing, so CSV's rules for every line would let a text that starts with a quote swallow rows.
    """
    for line in lines:
        number += 1
        if not line.strip(_BLANK):
            continue
        cells = line.rstrip("\n").split("\t")
        if not width or '"' not in line or len(without_empty_end(cells)) <= width <= len(cells):
            yield number, [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
            continue
        reader = csv.reader(chain([line], lines), csv.excel_tab, strict=True)
        try:
            yield number, next(reader)
        except csv.Error:
            yield number, BadRecord(f"the row has {len(cells)} columns, not {width}, or a double quote is not closed.")
        number += reader.line_num - 1
