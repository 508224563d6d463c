"""Find the encoding of a user's text file. Recipes, data, templates and logs all come here."""

import codecs
import contextlib
from pathlib import Path
from typing import NamedTuple

UTF_8 = "utf-8"
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# chardet 7 gives wrong guesses a confidence near zero, and one sentence of Chinese in a line of JSON about 0.2.
_LEAST_CONFIDENCE = 0.1


class Guess(NamedTuple):
    encoding: str
    is_sure: bool

    def if_sure_else(self, encoding: str) -> str:
        return self.encoding if self.is_sure else encoding


def guess_encoding(start: bytes) -> Guess:
    """Return the encoding of a file that starts with these bytes."""
    # Valid UTF-8 needs no guess, and chardet takes some of it for UTF-7, for HZ or for binary data.
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in codecs.getincrementaldecoder(UTF_8)().decode(start):
            return Guess(UTF_8, True)

    import chardet  # Here, so that a job with UTF-8 files does not wait for the import.

    found = chardet.detect(start)
    return Guess(codecs.lookup(found["encoding"] or UTF_8).name, found["confidence"] >= _LEAST_CONFIDENCE)


def _decode(content: bytes, encoding: str) -> str:
    # Ctrl-Z ends the files of some Windows tools.
    return content.decode(encoding).lstrip("\ufeff").rstrip("\x1a")


def decode(content: bytes) -> tuple[str, str]:
    """Return the text of a file of settings, and its encoding. Raises UnicodeError if it is not text."""
    # A recipe has no key for its own encoding, and often too few words to guess by. Most of our users have GB18030.
    encoding = guess_encoding(content).if_sure_else("gb18030")
    return _decode(content, encoding), encoding


def read_text(path: Path | str) -> str:
    """Read a file whose text the model will learn. Raises UnicodeError unless its encoding is clear."""
    content = Path(path).read_bytes()
    return _decode(content, guess_encoding(content).if_sure_else(UTF_8)).replace("\r\n", "\n").replace("\r", "\n")


def encoding_notice(path: Path | str, encoding: str) -> str:
    """The warning for a file that `data.encoding` does not apply to, such as a recipe."""
    return (
        f"{path}: this file is not UTF-8, and was read as {encoding.upper()}. If that is wrong, save it as UTF-8; "
        "data.encoding applies only to files of records."
    )
