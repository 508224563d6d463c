"""Open a data file as text, whatever compression and encoding it was saved with."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import IO, cast

from harness.data.readers.records import RecordFile
from harness.recipe.encoding import BYTE_ORDER_MARKS, UTF_8, guess_encoding
from netprobe.support.errors import InputError

MAX_RECORD_BYTES = 64 << 20
BLOCK_BYTES = 1 << 18
_SAMPLE_CHARACTERS = 16
_COMMON_ENCODINGS = ("gb18030", "big5", "cp1252")

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"PAR1": "a Parquet file inside gzip. Unpack it",
    b"ARROW1": "an Arrow file. Convert it to JSON lines",
    b"\xff\xff\xff\xff": "an Arrow file. Convert it to JSON lines",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh9": "compressed with bzip2. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
}
# What the decoder leaves for a byte that it cannot read, so that the error can name its line.
_UNDECODED = "\udcff"
codecs.register_error("harness-mark", lambda error: (_UNDECODED, cast(UnicodeDecodeError, error).end))


class TextFile(RecordFile):
    """A text file, read by lines or by blocks. Every kind of line ending becomes a newline."""

    def __init__(self, path: str, raw: IO[bytes], content: IO[bytes], encoding: str) -> None:
        super().__init__(path, raw)
        self._encoding = encoding
        self._text = io.TextIOWrapper(content, encoding, errors="harness-mark")

    def rewind(self) -> None:
        self._text.seek(0)

    def start(self) -> str:
        """Return the first block of text that is not blank. Reading then starts from the top again."""
        while (block := self._text.read(BLOCK_BYTES)) and not (block := block.lstrip("\ufeff \t\n")):
            pass
        self.rewind()
        return block

    def head(self) -> str:
        """Like `start`, for a file that must hold records."""
        if (block := self.start()).startswith("```"):
            raise InputError(f"{self.path}:1: the file starts with a Markdown fence. Remove the lines with ```.")
        return block

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: self._text.readline(MAX_RECORD_BYTES + 2), ""), 1):
            if len(line) > MAX_RECORD_BYTES // 4 and len(line.encode(errors="replace")) > MAX_RECORD_BYTES + 1:
                raise self.too_large(number)
            self._check_decoded(line, number)
            # Files joined with `cat` keep a byte order mark each.
            yield line.lstrip("\ufeff")

    def line_parts(self, size: int) -> Iterator[tuple[int, str]]:
        """Yield each line with its number. A line of more than `size` characters comes in several parts."""
        number = 1
        while part := self._text.readline(size):
            self._check_decoded(part, number)
            yield number, part.lstrip("\ufeff").rstrip("\x1a")
            number += part.endswith("\n")

    def block(self, size: int, line: int) -> str:
        text = self._text.read(size)
        self._check_decoded(text, line)
        return text

    def too_large(self, line: int) -> InputError:
        return InputError(f"{self.path}:{line}: a record is larger than {MAX_RECORD_BYTES >> 20} MiB. Split it.")

    def _check_decoded(self, text: str, line: int) -> None:
        if _UNDECODED in text:
            at = text.index(_UNDECODED)
            line += text.count("\n", 0, at)
            sample = (
                text[max(at - _SAMPLE_CHARACTERS, 0) : at + _SAMPLE_CHARACTERS].strip().replace(_UNDECODED, "\ufffd")
            )
            raise InputError(
                f"{self.path}:{line}: these bytes are not {self._encoding.upper()}: {sample!r}. If the line is damaged "
                "or cut off, repair it. If the file has another encoding, save it as UTF-8, or name that encoding, as "
                "in data.encoding: gb18030."
            )


def open_binary(path: str) -> IO[bytes]:
    try:
        return open(path, "rb")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None


@contextlib.contextmanager
def open_text(path: str, encoding: str = "auto") -> Iterator[TextFile]:
    with contextlib.ExitStack() as stack:
        raw = content = stack.enter_context(open_binary(path))
        try:
            if _start(raw).startswith(b"\x1f\x8b"):
                content = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=raw)))
            _refuse_other_formats(path, _start(content))
            encoding, warnings = _choose_encoding(path, content, encoding)
            file = TextFile(path, raw, content, encoding)
            file.warnings = warnings
            yield file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path}: the gzip file is cut off or damaged ({error}). Copy it again.") from None
        except UnicodeEncodeError:  # from the caller's own output, not from this file
            raise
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


def _choose_encoding(path: str, content: IO[bytes], named: str) -> tuple[str, list[str]]:
    """Return the encoding to read with, and the warnings about it. A byte order mark wins over `data.encoding`."""
    if named != "auto" and not _start(content).startswith(BYTE_ORDER_MARKS):
        return named, []
    start = content.read(BLOCK_BYTES)
    content.seek(0)
    encoding, is_sure = guess_encoding(start)
    if not is_sure:
        raise _unclear_encoding(path, start, encoding)
    if encoding == UTF_8:
        return encoding, []
    return encoding, [
        f"{path}: this file is not UTF-8, and was read as {encoding.upper()}. If that is wrong, set data.encoding."
    ]


def _unclear_encoding(path: str, start: bytes, likeliest: str) -> InputError:
    """Show the first bytes that are not UTF-8 in several encodings, so that the user can pick the right one."""
    at = max(start.decode(UTF_8, "harness-mark").find(_UNDECODED), 0)
    before = start.decode(UTF_8, "replace")[:at]
    lead = before[max(before.rfind("\n") + 1, at - _SAMPLE_CHARACTERS) :].encode()
    sample = lead + start[len(before.encode()) :][: 2 * _SAMPLE_CHARACTERS].splitlines()[0]
    readings = [
        f"\n  data.encoding: {name:<12} # {sample.decode(name, 'replace')!r}"
        for name in dict.fromkeys((likeliest, *_COMMON_ENCODINGS))
    ]
    return InputError(
        f"{path}:{before.count(chr(10)) + 1}: these bytes are not UTF-8, and the file's encoding is unclear. If the "
        "line is damaged, repair it. If not, save the file as UTF-8, or set the encoding that reads right:"
        + "".join(readings)
    )
