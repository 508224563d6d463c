"""Find the encoding of a user's text file. Recipes, data, templates and logs all come here."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

UTF_8 = "utf-8"
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# Western text must not be taken for Chinese, so its code page competes. It is never chosen: almost any bytes are valid
# in it, so a damaged UTF-8 file would be read too.
_WESTERN = "cp1252"
_CODE_PAGES = ["gb18030", "cp950", "cp949", "cp932", _WESTERN]
_SAMPLE_BYTES = 1 << 14
_WORD_BEYOND_ASCII = re.compile(rb"[a-z]{0,6}[\x80-\xff][\x30-\xff]*")


def guess_encoding(blocks: Iterator[bytes]) -> str:
    """Return the encoding of a file, given as blocks that end between characters. If none fits, return UTF-8."""
    head = next(blocks, b"")
    if b"\0" in head[:_SAMPLE_BYTES] or head.startswith(BYTE_ORDER_MARKS[1:]):
        sample, candidates = _whole_units(head), _UNICODE
    else:
        sample, candidates = _words_beyond_ascii(chain([head], blocks)), _CODE_PAGES
        if head.startswith(codecs.BOM_UTF8) or sample.decode(UTF_8, "ignore").encode() == sample:
            return UTF_8

    from charset_normalizer import from_bytes  # Here, so that a job with UTF-8 files does not wait for the import.

    # A few words are often valid in several encodings. GB18030 wins a close contest, as most of our users have it.
    lead = {"gb18030": 0.105 if len(sample) > 16 else 0.25}
    # The library looks for a language only in a text of some length.
    repeats = 1 if candidates is _UNICODE else 1 + 512 // len(sample)
    matches = from_bytes(sample * repeats, cp_isolation=candidates, threshold=1 if candidates is _UNICODE else 0.5)
    best = max(matches, key=lambda match: match.coherence - match.chaos + lead.get(match.encoding, 0), default=None)
    return codecs.lookup(best.encoding).name if best and best.encoding != _WESTERN else UTF_8


def _whole_units(head: bytes) -> bytes:
    """Cut the start of a UTF-16 or UTF-32 file where no character is split."""
    if len(head) <= _SAMPLE_BYTES:
        return head
    return head[: next((end for end in range(_SAMPLE_BYTES, 0, -4) if head[end - 1] < 0x30), _SAMPLE_BYTES)]


def _words_beyond_ascii(blocks: Iterator[bytes]) -> bytes:
    """ASCII is the same in every candidate, and the JSON around a few Chinese words would hide them."""
    sample = bytearray()
    for word in chain.from_iterable(_WORD_BEYOND_ASCII.finditer(block) for block in blocks if not block.isascii()):
        sample += word[0] + b" "
        if len(sample) > _SAMPLE_BYTES:
            break
    return bytes(sample)


def decode(content: bytes) -> tuple[str, str]:
    """Return the text of a small file and its encoding. Raises UnicodeError if the bytes are not text."""
    encoding = guess_encoding(iter([content]))
    # Ctrl-Z ends the files of some Windows tools.
    return content.decode(encoding).lstrip("\ufeff").rstrip("\x1a"), encoding


def read_text(path: Path | str) -> str:
    """Like `Path.read_text`, in the encoding that the file has."""
    return decode(Path(path).read_bytes())[0].replace("\r\n", "\n").replace("\r", "\n")


def encoding_notice(path: Path | str, encoding: str) -> str:
    """The warning for a file that `data.encoding` does not apply to, such as a recipe."""
    return (
        f"{path}: this file is not UTF-8, and was read as {encoding.upper()}. If that is wrong, save it as UTF-8; "
        "data.encoding applies only to files of records."
    )
