"""Read a saved log, or standard input, in one pass. It may be compressed, in any encoding, and of any size."""

import codecs
import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from harness.diagnosis.excerpts import LONGEST_LINE, Excerpts
from harness.recipe.encoding import UTF_8, guess_encoding
from netprobe.support.errors import InputError
from netprobe.support.redact import Redactor
from netprobe.support.terminal import show

STANDARD_INPUT = Path("-")
_BLOCK_BYTES = 2**20
_TAIL_LINES = 2000
_LEARNT_CHARACTERS = 2**16
_GZIP_START = b"\x1f\x8b"


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_log(path: Path, redactor: Redactor) -> list[str]:
    """Return the log's end and the lines around its errors, with secrets masked."""
    excerpts = Excerpts(_TAIL_LINES)
    try:
        with _open(path) as file:
            for lines in _blocks_of_lines(file, path):
                if max(map(len, lines), default=0) > LONGEST_LINE:
                    # Such a line will be cut, maybe between a name and its secret.
                    redactor.learn(line[:_LEARNT_CHARACTERS] for line in lines if len(line) > LONGEST_LINE)
                    lines = [redactor.text(line) if len(line) > LONGEST_LINE else line for line in lines]
                excerpts.add(lines)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name_of(path)}: {getattr(error, 'strerror', None) or error}") from None
    lines = [line.replace("\xa0", " ").lstrip("\ufeff") for line in excerpts.lines()]
    redactor.learn(lines)
    return redactor.text("\n".join(lines)).splitlines()


@contextlib.contextmanager
def _open(path: Path) -> Iterator[io.BufferedIOBase]:
    with open(0 if path == STANDARD_INPUT else path, "rb", closefd=path != STANDARD_INPUT) as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_START) else file


def _blocks_of_lines(file: io.BufferedIOBase, path: Path) -> Iterator[list[str]]:
    head = file.read(_BLOCK_BYTES)
    if not head and path == STANDARD_INPUT:
        raise InputError("standard input is empty; give a run's folder or logs, or pipe a log in")
    if (encoding := guess_encoding(head).if_sure_else(UTF_8)) != UTF_8:
        show(f"note: {name_of(path)} is not UTF-8, and was read as {encoding.upper()}.", sys.stderr)
    unfinished = ""
    for block in codecs.iterdecode(chain([head], iter(lambda: file.read(_BLOCK_BYTES), b"")), encoding, "replace"):
        text = unfinished + block
        end = max(text.rfind("\n"), text.rfind("\r")) + 1 or (len(text) if len(text) > _BLOCK_BYTES else 0)
        unfinished = text[end:]
        yield text[:end].splitlines()
    yield unfinished.splitlines()
