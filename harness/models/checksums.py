"""Checksums that find damaged bytes. They are many times as fast as a disk, and no defence against forgery."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

CHECKSUM_LENGTH = 16


def checksum(data: Any) -> str:
    """`data` is anything that holds bytes in one block."""
    return xxhash.xxh3_64(data).hexdigest()


def file_checksum(path: Path, on_progress: Callable[[], None] = lambda: None) -> str:
    content = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            content.update(block)
            on_progress()
    return content.hexdigest()
