"""What all formats share: a record with its line, and the collection of a file's faults."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from harness.models.tokenizers.conversation import BadRecord
from netprobe.support.errors import InputError

MAX_FAULTS = 10
Parsed = TypeVar("Parsed")


Record = tuple[int, Any]
"""The line on which a record starts, and its value; a `BadRecord` if it could not be read."""


def parse_all(path: str, records: Iterable[Record], parse: Callable[[Any], Parsed]) -> Iterator[tuple[int, Parsed]]:
    """Goes on after a fault, so that one run names several; raises at the end if there was any."""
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
    if empty:
        raise InputError(f"{path}: the file holds no records.")


def describe(value: object) -> str:
    """A JSON value's kind, for messages."""
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
    return kinds.get(type(value), "a number")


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
