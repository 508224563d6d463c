"""What all formats share: a record with its line, and the collection of a file's faults."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from harness.models.tokenizers.conversation import BadRecord
from netprobe.support.errors import InputError

MAX_FAULTS = 10
_YES = (1, "1", "1.0", "true", "True", "TRUE")
FLAG_VALUES = (*_YES, 0, "0", "0.0", "false", "False", "FALSE")
Parsed = TypeVar("Parsed")


Record = tuple[int, Any]
"""The line on which a record starts, and its value; a `BadRecord` if it could not be read."""


def parse_all(
    path: str, records: Iterable[Record], parse: Callable[[Any], Parsed], *, may_be_empty: bool = False
) -> Iterator[tuple[int, Parsed]]:
    """Parse each record. After a fault, read on to name more of them, then raise InputError."""
    faults: list[str] = []
    empty = True
    for line, value in records:
        empty = False
        try:
            if isinstance(value, BadRecord):
                raise value
            parsed = parse(value)
        except BadRecord as fault:
            faults.append(f"{path}:{line}: {fault}")
            if len(faults) == MAX_FAULTS:
                faults.append(f"Stopped reading after {MAX_FAULTS} broken records.")
                break
        else:
            if not faults:
                yield line, parsed
    if faults:
        raise InputError("\n".join(faults).encode(errors="backslashreplace").decode())
    if empty and not may_be_empty:
        raise InputError(f"{path}: the file holds no records.")


def describe(value: object) -> str:
    """A JSON value's kind, for messages."""
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "a number" if value == value else "NaN"
    return kinds.get(type(value), type(value).__name__)


def list_names(names: Iterable[object]) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") if shown else "none"


def as_text(value: object, name: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(f"{name} is {describe(value)}, but must be text in double quotes.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(value[error.start]):x}"
            raise BadRecord(f"{name} holds half a character ({half}), probably a cut emoji. Remove it.") from None
    return value


def as_list(value: object, name: str) -> list[Any]:
    """Return a list, also where an export has stored it as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRecord(f"{name} is text that does not hold a valid JSON list.") from None
    if not isinstance(value, list):
        raise BadRecord(f"{name} is {describe(value)}, but must be a list.")
    return value


def as_flag(value: object, name: str) -> bool:
    if value not in FLAG_VALUES:
        raise BadRecord(f"{name} is {str(value)[:40]!r}, but must be 1 (train on this reply) or 0 (do not).")
    return value in _YES


def is_empty(value: object) -> bool:
    """Whether a value says nothing: null, NaN, blank text, or an empty list or object."""
    return value.strip() in ("", "[]", "{}") if isinstance(value, str) else value in (None, [], {}) or value != value
