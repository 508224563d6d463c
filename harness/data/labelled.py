"""Classification records, from JSON, CSV or TSV: a text, perhaps a second one, and a label."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from harness.data.json_records import read_json
from harness.data.records import BadRecord, Record, as_text, describe, list_names, parse_all
from harness.data.text import MAX_RECORD_BYTES, TextFile
from harness.recipe.data import Columns
from netprobe.errors import InputError

_PAIRS = (
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("query", "title"),
    ("question", "sentence"),
)
_TEXTS = ("text", "text_a", "sentence", "review", "content", "comment", "query", "title", "文本", "内容", "评论")
_LABELS = ("label", "labels", "class", "category", "target", "sentiment", "标签", "类别")
_DELIMITERS = "\t,;|"
_SAMPLE_LINES = 200
_TITLE_ROWS = 10
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)|NaN|nan|NULL|null|\\N")


class Labelled(NamedTuple):
    text: str
    pair: str | None
    label: str


class _Fields(NamedTuple):
    text: str
    pair: str | None
    label: str


def read_labelled(file: TextFile, columns: Columns) -> Iterator[tuple[int, Labelled]]:
    named = file.path.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
    is_json = named or re.match(r"""\[?\s*\{\s*["']""", file.head())
    records = read_json(file) if is_json else _read_table(file, columns)
    return parse_all(file.path, records, lambda record: _parse(record, columns))


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _choose(names: Iterable[str], columns: Columns) -> _Fields | None:
    known = set(names)
    label = _plain(columns.label) if columns.label else next((name for name in _LABELS if name in known), None)
    if columns.text:
        text, pair = _plain(columns.text), None
    else:
        pairs = (candidate for candidate in _PAIRS if known.issuperset(candidate))
        text, pair = next(pairs, (next((name for name in _TEXTS if name in known), ""), None))
    pair = _plain(columns.text_pair) if columns.text_pair else pair
    return _Fields(text, pair, label) if label in known and text in known and (not pair or pair in known) else None


def _unknown_columns(names: Iterable[str], columns: Columns) -> str:
    wanted = list_names(filter(None, (columns.text or "text", columns.text_pair, columns.label or "label")))
    return f"looked for {wanted}, and found {list_names(names)}. Name the right ones in data.columns (text, label)."


def _parse(record: object, columns: Columns) -> Labelled:
    if not isinstance(record, dict):
        raise BadRecord(f'the record is {describe(record)}, but must be an object such as {{"text": .., "label": ..}}.')
    values = {_plain(name): value for name, value in record.items()}
    if not (fields := _choose(values, columns)):
        raise BadRecord(_unknown_columns(record, columns))
    pair = values[fields.pair] if fields.pair else None
    return Labelled(
        as_text(values[fields.text], fields.text).strip(),
        None if pair is None else as_text(pair, str(fields.pair)).strip() or None,
        label_name(values[fields.label]),
    )


def label_name(value: object) -> str:
    """One spelling for a class, whether a spreadsheet, pandas or JSON wrote it: 1, "1" and 1.0 are the same."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise BadRecord(f"the label is {describe(value)}, but a record has exactly one class.")
    name = "" if value is None else as_text(str(value), "the label").strip()
    if not name or _SPREADSHEET_ERROR.fullmatch(name):
        raise BadRecord(f"the label is missing{f' ({name})' if name else ''}. Fill it in, or remove the record.")
    if whole := re.fullmatch(r"(-?\d+)\.0+", name):
        return whole[1]
    return name.lower() if name.lower() in ("true", "false") else name


def _read_table(file: TextFile, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines = file.lines()
    sample = list(islice(lines, _SAMPLE_LINES))
    if not "".join(sample).strip():
        return
    delimiter, header_line, names = _find_header(sample, columns) or _guess_columns(file.path, sample, columns)
    if repeated := [
        name for name in _choose(map(_plain, names), columns) or () if list(map(_plain, names)).count(name or "\0") > 1
    ]:
        raise InputError(f"{file.path}:{header_line}: two columns are named {repeated[0]!r}. Rename one.")
    for line, row in _rows(chain(sample[header_line:], lines), delimiter, header_line):
        if isinstance(row, BadRecord):
            yield line, row
        elif len(row) < len(names) - _unnamed_at_end(names) or any(map(str.strip, row[len(names) :])):
            advice = "Put a text that holds the separator in double quotes." if len(row) > len(names) else "Is it cut?"
            yield line, BadRecord(f"the row has {len(row)} columns where {len(names)} are expected. {advice}")
        elif any(map(str.strip, row[len(names) - _unnamed_at_end(names) :])):
            yield line, BadRecord("the row has a value in a column without a name. Is a separator in its text?")
        elif [cell.strip() for cell in row] != names:  # Joined files repeat their header.
            yield line, dict(zip(names, row, strict=False))


def _unnamed_at_end(names: list[str]) -> int:
    return next(count for count, name in enumerate(reversed(names)) if name)


def _rows(lines: Iterator[str], delimiter: str, skipped: int) -> Iterator[tuple[int, list[str] | BadRecord]]:
    if delimiter == "\t":
        yield from _tab_rows(lines, skipped)
        return
    reader = csv.reader(
        (line.rstrip(" \t\n\x1a") + "\n" for line in lines), delimiter=delimiter, strict=True, skipinitialspace=True
    )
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


def _tab_rows(lines: Iterator[str], skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Most TSV files quote nothing, so a quote counts only where it encloses a whole cell as a spreadsheet's does."""
    for number, line in enumerate(lines, skipped + 1):
        if line.strip(" \t\n\x1a"):
            cells = line.rstrip("\n").split("\t")
            yield number, [c[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', c) else c for c in cells]


def _find_header(sample: list[str], columns: Columns) -> tuple[str, int, list[str]] | None:
    """The first row that names a text and a label; titles and Excel's `sep=` may stand above it."""
    for number, line in enumerate(sample[:_TITLE_ROWS], 1):
        for delimiter in _DELIMITERS:
            for _, row in _rows(iter([line]), delimiter, 0):
                if isinstance(row, list) and _choose(map(_plain, row), columns):
                    return delimiter, number, [cell.strip() for cell in row]
    return None


def _guess_columns(path: str, sample: list[str], columns: Columns) -> tuple[str, int, list[str]]:
    """PaddleNLP's files have no header: text, perhaps a second text, then the label. Others put the label first."""
    first = next(line for line in sample if line.strip())
    delimiter = next((delimiter for delimiter in _DELIMITERS if delimiter in first), "\t")
    rows = [row for _, row in _rows(iter(sample), delimiter, 0) if isinstance(row, list)]
    if not rows or columns != Columns() or len(rows[0]) not in (2, 3):
        raise InputError(f"{path}:1: {_unknown_columns(first.strip().split(delimiter), columns)}")
    rows = [row for row in rows if len(row) == len(rows[0])]
    firsts, lasts = (Counter(row[side].strip() for row in rows) for side in (0, -1))
    label_first = (len(firsts), sum(map(len, firsts))) < (len(lasts), sum(map(len, lasts)))
    labels, own = (firsts, rows[0][0].strip()) if label_first else (lasts, rows[0][-1].strip())
    others = set(labels) - {own}
    only_word = not own.lstrip("-").isdigit() and others and all(label.lstrip("-").isdigit() for label in others)
    only_single = len(rows) >= 4 * len(labels) and all(labels[label] > 1 for label in others)
    named = any(_plain(cell) in (*_LABELS, *_TEXTS) for cell in rows[0])
    if labels[own] == 1 and (only_word or only_single or named):
        raise InputError(
            f"{path}:1: this looks like a header, but {_unknown_columns(rows[0], columns)} "
            "If it is a record, put a header above it."
        )
    texts = ["text", "text_pair"][: len(rows[0]) - 1]
    return delimiter, 0, ["label", *texts] if label_first else [*texts, "label"]
