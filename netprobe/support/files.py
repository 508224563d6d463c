"""Files that other processes poll."""

import json
import os
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old content or the new, also after a crash or on a full disk."""
    # Containers that share a disk often share process ids too.
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")
