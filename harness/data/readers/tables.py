"""The rows of a CSV or TSV file, each with the line on which it starts."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice

from harness.data.readers.text import MAX_RECORD_BYTES
from harness.models.tokenizers.conversation import BadRecord

_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_MOST_LINES_OF_A_TSV_ROW = 1000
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


def _tab_rows(lines: Iterator[str], number: int, width: int | None) -> Iterator[tuple[int, list[str]]]:
    """Most TSV files quote nothing, and a stray quote must not swallow the next rows.

    So quotes count only round a whole cell, and hide a tab or a line break only in a row that is otherwise broken.
    """
    ahead: deque[str] = deque()
    while (line := ahead.popleft() if ahead else next(lines, None)) is not None:
        number += 1
        if not line.strip(_BLANK):
            continue
        cells = line.rstrip("\n").split("\t")
        if width and '"' in line and not len(without_empty_end(cells)) <= width <= len(cells):
            ahead.extend(islice(lines, _MOST_LINES_OF_A_TSV_ROW - len(ahead)))
            if quoted := _quoted_row([line, *ahead], width):
                yield number, quoted[0]
                for _ in range(quoted[1] - 1):
                    ahead.popleft()
                    number += 1
                continue
        yield number, [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]


def _quoted_row(lines: list[str], width: int) -> tuple[list[str], int] | None:
    reader = csv.reader(lines, delimiter="\t", strict=True)
    try:
        row = next(reader)
    except csv.Error:
        return None
    return (row, reader.line_num) if len(without_empty_end(row)) == width else None
