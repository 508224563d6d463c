"""Classification records, from JSON, CSV or TSV: a text, perhaps a second one, and a label."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from harness.data.readers.json_records import read_json
from harness.data.readers.records import Record, as_text, describe, list_names, parse_all
from harness.data.readers.tables import read_rows, without_empty_end
from harness.data.readers.text import TextFile
from harness.models.tokenizers.conversation import BadRecord
from harness.recipe.data import Columns
from netprobe.support.errors import InputError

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
_NO_VALUE = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)|NaN|nan|-?inf|NULL|null|n/a|N/A|\\N")
_FLOAT = re.compile(r"-?\d{1,15}(\.\d+|(\.\d+)?[eE][-+]\d\d?)")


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
    is_json = re.match(r"""\[?\s*\{\s*["']""", file.head()) or named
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
    if not name or _NO_VALUE.fullmatch(name):
        raise BadRecord(f"the label is missing{f' ({name})' if name else ''}. Fill it in, or remove the record.")
    if name.isdecimal() and not name.isascii():
        return unicodedata.normalize("NFKC", name)
    if _FLOAT.fullmatch(name) and float(name).is_integer():
        return str(int(float(name)))
    return name.lower() if name.lower() in ("true", "false") else name


def _read_table(file: TextFile, columns: Columns) -> Iterator[Record]:
    lines = file.lines()
    sample = list(islice(lines, _SAMPLE_LINES))
    if not "".join(sample).strip():
        return
    delimiter, header_line, names = _find_header(sample, columns) or _guess_columns(file.path, sample, columns)
    plain = list(map(_plain, names))
    if repeated := [name for name in _choose(plain, columns) or () if name and plain.count(name) > 1]:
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


def _readable_rows(lines: list[str], delimiter: str) -> list[list[str]]:
    return [row for _, row in read_rows(iter(lines), delimiter) if isinstance(row, list)]


def _find_header(sample: list[str], columns: Columns) -> tuple[str, int, list[str]] | None:
    """The first row that names a text and a label; titles and Excel's `sep=` may stand above it."""
    for number, line in enumerate(sample[:_TITLE_ROWS], 1):
        for delimiter in _DELIMITERS:
            for row in _readable_rows([line], delimiter):
                if _choose(map(_plain, row), columns):
                    return delimiter, number, [cell.strip() for cell in row]
    return None


def _widest_agreement(sample: list[str]) -> tuple[str, list[list[str]]]:
    """The separator under which most rows have the same number of columns, and those rows."""
    best: tuple[str, list[list[str]]] = ("\t", [])
    for delimiter in _DELIMITERS:
        by_width = defaultdict(list)
        for row in map(without_empty_end, _readable_rows(sample, delimiter)):
            if len(row) > 1:
                by_width[len(row)].append(row)
        if len(rows := max(by_width.values(), key=len, default=[])) > len(best[1]):
            best = delimiter, rows
    return best


def _guess_columns(path: str, sample: list[str], columns: Columns) -> tuple[str, int, list[str]]:
    """PaddleNLP's files have no header: text, perhaps a second text, then the label. Others put the label first."""
    delimiter, rows = _widest_agreement(sample)
    if not rows or columns != Columns() or len(rows[0]) > 3:
        raise InputError(f"{path}:1: {_unknown_columns(rows[0] if rows else [sample[0].strip()], columns)}")
    firsts, lasts = (Counter(row[side].strip() for row in rows) for side in (0, -1))
    label_first = (len(firsts), 2 * sum(map(len, firsts))) < (len(lasts), sum(map(len, lasts)))
    labels, own = (firsts, rows[0][0].strip()) if label_first else (lasts, rows[0][-1].strip())
    others = set(labels) - {own}
    only_word = not own.lstrip("-").isdigit() and others and all(label.lstrip("-").isdigit() for label in others)
    only_single = len(rows) >= 4 * len(labels) and all(labels[label] > 1 for label in others)
    named = any(_plain(cell) in (*_LABELS, *_TEXTS) for cell in rows[0])
    if labels[own] == 1 and (only_word or only_single or named):
        raise InputError(
            f"{path}:1: {own[:40]!r} is no other row's label. If this row is a record, check it, and put a header "
            f"above it. If it is the header: {_unknown_columns(rows[0], columns)}"
        )
    texts = ["text", "text_pair"][: len(rows[0]) - 1]
    return delimiter, 0, ["label", *texts] if label_first else [*texts, "label"]
