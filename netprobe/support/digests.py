"""Short names for content, by which caches and runs are told apart."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from netprobe.support.errors import InputError


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def file_digest(path: Path | str, on_progress: Callable[[], None] = lambda: None) -> str:
    """Hash a file's content. `on_progress` is called after each MiB."""
    content = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                content.update(block)
                on_progress()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    return content.hexdigest()[:20]
