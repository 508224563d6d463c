"""The rows of a CSV or TSV file, each with the line on which it starts."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from harness.data.readers.fields import plain_name
from harness.data.readers.records import Record
from harness.data.readers.text import MAX_RECORD_BYTES, TextFile
from harness.models.tokenizers.conversation import BadRecord
from netprobe.support.errors import InputError

_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_BLANK = " \t\n\x1a"  # Ctrl-Z ends the files of some Windows tools.
_SAMPLE_LINES = 200
_TITLE_ROWS = 10
Header = tuple[str, int, list[str]]
"""The separator, the header's line (0 if there is none), and the names of the columns."""
Chooser = Callable[[list[str]], Iterable[str | None] | None]
"""Given a row's cells as plain names, returns the columns to read, or None if the row is not the header."""


def read_table(
    file: TextFile, delimiters: str, choose: Chooser, without_header: Callable[[list[str]], Header]
) -> Iterator[Record]:
    """Yield each row as a dictionary. `without_header` gets the first lines if none of them is a header."""
    lines = file.lines()
    sample = list(islice(lines, _SAMPLE_LINES))
    if not "".join(sample).strip():
        return
    delimiter, header_line, names = _find_header(sample, delimiters, choose) or without_header(sample)
    plain = list(map(plain_name, names))
    if repeated := [name for name in choose(plain) or () if name and plain.count(name) > 1]:
        raise InputError(f"{file.path}:{header_line}: two columns are named {repeated[0]!r}. Rename one.")
    width = len(without_empty_end(names))
    for line, row in read_rows(chain(sample[header_line:], lines), delimiter, header_line, width):
        if isinstance(row, BadRecord):
            yield line, row
        elif len(row) < width:
            yield line, BadRecord(f"the row has {len(row)} of {width} columns. It is cut, or has another separator.")
        elif (count := len(without_empty_end(row))) > width:
            yield line, BadRecord(f"the row has {count} columns, not {width}. Put a text with {delimiter!r} in quotes.")
        elif [cell.strip() for cell in row] != names:  # Joined files repeat their header.
            yield line, dict(zip(names, row, strict=False))


def _find_header(sample: list[str], delimiters: str, choose: Chooser) -> Header | None:
    """Titles and Excel's `sep=` may stand above the header."""
    for number, line in enumerate(sample[:_TITLE_ROWS], 1):
        for delimiter in delimiters:
            for row in readable_rows([line], delimiter):
                if choose(list(map(plain_name, row))):
                    return delimiter, number, [cell.strip() for cell in row]
    return None


def readable_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    return [row for _, row in read_rows(iter(lines), delimiter) if isinstance(row, list)]


def without_empty_end(row: list[str]) -> list[str]:
    """Drop the empty cells at a row's end, which spreadsheets write for unused columns."""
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
