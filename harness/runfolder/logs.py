"""Append to a worker's log, which has a limit so that a script that never stops printing cannot fill the disk."""

from pathlib import Path

PART_BYTES = 256 * 2**20


def append_to_log(path: Path, text: str) -> None:
    """When the log is full, it becomes `.first` the first time and `.previous` later, and a new one begins."""
    with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(text)
        full = file.tell() >= PART_BYTES
    if full:
        first, previous = path.with_name(f"{path.name}.first"), path.with_name(f"{path.name}.previous")
        path.replace(previous if first.exists() else first)
        path.write_text(f"fleet-harness: this log was full. Its start is in {first.name}.\n", encoding="utf-8")
