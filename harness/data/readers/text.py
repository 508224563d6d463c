"""Opening a data file as text, whatever compression and encoding it was saved with."""

import codecs
import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, cast

from netprobe.support.errors import InputError

MAX_RECORD_BYTES = 64 << 20
BLOCK_BYTES = 1 << 18

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # starts like UTF-16's, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PAR1": "a Parquet file. Convert it to JSON lines",
    b"ARROW1": "an Arrow file. Convert it to JSON lines",
    b"\xff\xff\xff\xff": "an Arrow file. Convert it to JSON lines",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
}
_GB_CHARACTER = re.compile(rb"[\x81-\xfe](?:[0-9][\x81-\xfe][0-9]|[\x40-\xfe])")
_COMMON_GB_CHARACTER = re.compile(rb"[\xa1-\xa3\xa8\xb0-\xd7][\xa1-\xfe]|[\x81-\xfe][0-9][\x81-\xfe][0-9]")
# What the decoder leaves for a byte that it cannot read, so that the error can name its line.
_UNDECODED = "\udcff"
codecs.register_error("harness-mark", lambda error: (_UNDECODED, cast(UnicodeDecodeError, error).end))


class TextFile:
    """Lines and blocks with any line ending read as a newline, and how far into the file they are."""

    def __init__(self, path: str, raw: IO[bytes], content: IO[bytes], encoding: str) -> None:
        self.path, self._raw, self._encoding = path, raw, encoding
        self._text = io.TextIOWrapper(content, encoding, errors="harness-mark")
        self.size = os.fstat(raw.fileno()).st_size

    @property
    def position(self) -> int:
        return self._raw.tell()

    def rewind(self) -> None:
        self._text.seek(0)

    def head(self) -> str:
        """The first text in the file."""
        while (block := self._text.read(BLOCK_BYTES)) and not (block := block.lstrip("\ufeff \t\n")):
            pass
        self.rewind()
        if block.startswith("```"):
            raise InputError(f"{self.path}:1: the file starts with a Markdown fence. Remove the lines with ```.")
        return block

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: self._text.readline(MAX_RECORD_BYTES + 2), ""), 1):
            if len(line) > MAX_RECORD_BYTES // 4 and len(line.encode(errors="replace")) > MAX_RECORD_BYTES + 1:
                raise self.too_large(number)
            self._check_decoded(line, number)
            # Files joined with `cat` keep a byte order mark each.
            yield line.lstrip("\ufeff")

    def block(self, size: int, line: int) -> str:
        text = self._text.read(size)
        self._check_decoded(text, line)
        return text

    def too_large(self, line: int) -> InputError:
        return InputError(f"{self.path}:{line}: a record is larger than {MAX_RECORD_BYTES >> 20} MiB. Split it.")

    def _check_decoded(self, text: str, line: int) -> None:
        if _UNDECODED in text:
            line += text.count("\n", 0, text.index(_UNDECODED))
            raise InputError(
                f"{self.path}:{line}: these bytes are not {self._encoding.upper()}. If the line is damaged or cut off, "
                "repair it. If the file has another encoding, save it as UTF-8 or set data.encoding (cp1252, say)."
            )


@contextlib.contextmanager
def open_text(path: str, encoding: str = "auto") -> Iterator[TextFile]:
    with contextlib.ExitStack() as stack:
        try:
            raw = content = cast(IO[bytes], stack.enter_context(open(path, "rb")))
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
        try:
            if _start(raw).startswith(b"\x1f\x8b"):
                content = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=raw)))
            start = _start(content)
            _refuse_other_formats(path, start)
            marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
            yield TextFile(path, raw, content, marked or (_detect(content) if encoding == "auto" else encoding))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path}: the gzip file is cut off or damaged ({error}). Copy it again.") from None
        except UnicodeError as error:
            raise InputError(f"{path}: cannot be read as {encoding} ({error}). Correct data.encoding.") from None


def _start(content: IO[bytes]) -> bytes:
    start = content.read(4096)
    content.seek(0)
    return start


def _refuse_other_formats(path: str, start: bytes) -> None:
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InputError(f"{path}: this is {what}.")
    if start[257:263] in (b"ustar\0", b"ustar "):
        raise InputError(f"{path}: this is a tar archive. Unpack it, and name the files in it.")


def _detect(content: IO[bytes]) -> str:
    """UTF-8, unless the first text beyond ASCII is clearly something else."""
    start = _start(content)
    if start.count(0) > len(start) // 50:
        # UTF-16 without a mark: the zero byte of tabs, commas and newlines shows the order.
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    sample = b""
    while len(sample) < BLOCK_BYTES and (block := content.read(BLOCK_BYTES) + content.readline(BLOCK_BYTES)):
        if not block.isascii():
            sample += block
    content.seek(0)
    as_utf8 = sample.decode("utf-8", "harness-mark")
    damaged = as_utf8.count(_UNDECODED)
    readable = len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - damaged
    if damaged <= readable:
        return "utf-8"
    # Latin-1 and Big5 often decode as GB18030 too, but to rare characters.
    characters = _GB_CHARACTER.findall(sample)
    common = sum(bool(_COMMON_GB_CHARACTER.fullmatch(character)) for character in characters)
    return "gb18030" if 2 * common > len(characters) else "utf-8"
