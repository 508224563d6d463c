"""Format and print text for a terminal: colours, tables, and removal of control characters."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from typing import TextIO

_COLOURS = {"error": "1;31", "warning": "1;33", "info": "36", "ok": "1;32"}


def printable(text: str) -> str:
    """Remove escape sequences and control characters. Use it on text that comes from a peer or a log."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, level: str, colour: bool) -> str:
    """Colour the text for its level, if `colour` is true."""
    return f"\x1b[{_COLOURS[level]}m{text}\x1b[0m" if colour else text


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return printable("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def show(text: str, stream: TextIO | None = None, end: str = "\n") -> None:
    """Print text, and ignore a closed pipe. So `| head` changes neither what a command does nor its exit code."""
    stream = stream or sys.stdout
    try:
        print(text, end=end, file=stream, flush=True)
    except (BrokenPipeError, ConnectionResetError):
        discard(stream)


def discard(stream: TextIO) -> None:
    """Redirect a stream to /dev/null. This also drops its buffered text, which Python would try to write at exit."""
    with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
