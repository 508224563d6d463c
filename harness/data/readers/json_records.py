"""JSON lines, a JSON array, or indented objects one after another, read as a stream."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from harness.data.readers.fields import plain_name
from harness.data.readers.messages import PAIRS
from harness.data.readers.records import Record
from harness.data.readers.text import BLOCK_BYTES, MAX_RECORD_BYTES, TextFile
from harness.models.tokenizers.conversation import BadRecord
from netprobe.support.errors import InputError

_COMMENT_MARKS = ("#", "//", "/*")
_SPACE = re.compile(r"[\s\ufeff]*")
# An error this near the end of the text read so far may only mean that the rest is still to come.
_LONGEST_TOKEN = 16


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if record[key] != value:
                raise BadRecord(f"the field {key[:40]!r} appears twice with different values. Keep one.")
    return record


# Not strict: a raw tab inside a string can mean nothing else.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)


def read_json(file: TextFile, *, lines_of_turns: bool = False) -> Iterator[Record]:
    """With `lines_of_turns`, a line that is a list may be one conversation, and not a list of records."""
    head = file.head()
    if head.startswith(_COMMENT_MARKS):
        raise InputError(f"{file.path}:1: the file starts with a comment, which JSON does not have. Remove it.")
    is_array = head.startswith("[") and not (lines_of_turns and _starts_with_conversation(head))
    is_indented = re.match(r"\{[^\n]*[\[{,] *\n[ \t]+[\"{]|\{ *\n", head)
    return _Stream(file, lines_of_turns).records() if is_array or is_indented else _read_lines(file)


def _starts_with_conversation(head: str) -> bool:
    if re.match(r'\[ *\{ *"(role|from|content)"[^\n]*\] *(\n|$)', head):
        return True
    line, _, rest = head.partition("\n")
    try:
        turns = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return False
    if not turns or not all(map(_is_turn, turns)):
        return False
    # One line alone may also be an array of records. Only Qianfan's turns have their response in a list.
    if any(isinstance(turn.get("response"), list) for turn in turns) or not any(map(_is_record, turns)):
        return True
    return bool(rest.strip())


def _is_turn(value: object) -> bool:
    return _is_record(value) or (isinstance(value, dict) and {"role", "content"} <= set(map(plain_name, value)))


def _is_record(value: object) -> bool:
    """Whether this is a turn that could also be a whole record: a prompt with its reply."""
    pairs = (*PAIRS, ("prompt", "chosen"))
    return isinstance(value, dict) and any(set(map(plain_name, value)).issuperset(pair) for pair in pairs)


def _read_lines(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        # Ctrl-Z ends the files of some Windows tools.
        if text := line.strip().rstrip("\x1a"):
            try:
                yield number, _DECODER.decode(text)
            except (ValueError, RecursionError, BadRecord) as error:
                yield number, _explain(error, text)


def _explain(error: Exception, record: str) -> BadRecord:
    if isinstance(error, BadRecord):
        return error
    if not isinstance(error, json.JSONDecodeError):
        return BadRecord("the record is nested too deeply, or holds an endless number.")
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return BadRecord(f"not valid JSON at column {error.colno}, near {near!r}: {_likely_slip(error, record)}.")


def _likely_slip(error: json.JSONDecodeError, record: str) -> str:
    before, after = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos :].lstrip()
    if after.startswith("'") or (after.startswith(("True", "False", "None")) and _is_python(record)):
        return "it has single quotes or other Python syntax. Write it with json.dumps, not str or print"
    if after.startswith(tuple("“”‘’，：｛｝")):
        return f"{after[0]} is typographic or full-width punctuation. Use its ASCII form"
    if after.startswith(_COMMENT_MARKS):
        return "JSON has no comments. Remove it"
    if error.msg == "Extra data" and after == ",":
        return "the line ends with a comma. Remove it, or put [ and ] round all records"
    if error.msg == "Extra data" and after.startswith("{"):
        return "two records share a line. Give each its own"
    if not after or error.msg.startswith("Unterminated"):
        return "the record is cut off, or a line break in its text is not written as \\n"
    if "trailing comma" in error.msg or (before == "," and after[0] in "]}"):
        return "there is a comma before a closing bracket. Remove it"
    if "escape" in error.msg:
        return "a backslash in text must be doubled"
    if "delimiter" in error.msg and before == '"':
        return 'a comma is missing, or a quote in the text is not written as \\"'
    if not record.startswith(("{", "[")):
        return "a record starts with {, so this is the rest of the line above, or a file of another format"
    return error.msg.lower()


def _is_python(record: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.literal_eval(record[:BLOCK_BYTES])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return False
    return True


class _Stream:
    """Reads records that may span lines. It stops at the first fault, as the next record cannot be found then."""

    def __init__(self, file: TextFile, may_hold_turns: bool) -> None:
        self._file, self._may_hold_turns = file, may_hold_turns
        self._arrays = 0
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        try:
            while character := self._peek():
                if character == "[":
                    yield from self._array()
                else:
                    yield self._value()
        except BadRecord as fault:
            yield self._line, fault

    def _array(self) -> Iterator[Record]:
        self._advance(self._at + 1)
        self._arrays += 1
        while (character := self._peek()) != "]":
            if not character:
                raise BadRecord("the file ends before its closing ]. It was probably cut off.")
            record = self._value()
            if self._arrays > 1 and self._may_hold_turns and _is_record(record[1]):
                raise BadRecord(
                    "a second list of prompts starts here. If each list is one conversation, write it as "
                    '{"messages": [...]}. If they are lists of records, save each in a file of its own.'
                )
            yield record
            if (character := self._peek()) == ",":
                self._advance(self._at + 1)
            elif character not in ("]", ""):
                raise BadRecord(f"a comma is missing between two records, before {character!r}.")
        self._advance(self._at + 1)

    def _value(self) -> Record:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if unfinished and self._read_more():
                    continue
                record = self._text[self._at :]
                self._advance(error.pos)
                raise _explain(error, record) from None
            except (ValueError, RecursionError) as error:
                raise _explain(error, "") from None
            line = self._line
            if end - self._at > MAX_RECORD_BYTES:
                raise self._file.too_large(line)
            self._advance(end)
            return line, value

    def _peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > MAX_RECORD_BYTES:
            raise self._file.too_large(self._line)
        # Doubling keeps the repeated parsing of a large record linear.
        more = self._file.block(max(BLOCK_BYTES, len(rest)), self._line + rest.count("\n"))
        if more:
            self._text, self._at = rest + more, 0
        return bool(more)
