"""A worker's turn: one number that grows with each micro-batch. In a hang, the rank with the lowest is behind.

It is kept in a small local file, and not sent as an event. Events are thinned out, so the last one may be old, and a
worker that hangs cannot send another.
"""

import contextlib
import os
from pathlib import Path

_BYTES = 8


def turn_file(heartbeat_file: Path) -> Path:
    return heartbeat_file.with_name(f"{heartbeat_file.name}.turn")


def read_turn(heartbeat_file: Path | None) -> int | None:
    """Return the worker's turn, or None if it keeps none."""
    with contextlib.suppress(OSError):
        if heartbeat_file and len(data := turn_file(heartbeat_file).read_bytes()) == _BYTES:
            return int.from_bytes(data, "little")
    return None


class TurnWriter:
    """In a process that no agent started, it does nothing. Nor may a full disk end the training here."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            if heartbeat_file := os.environ.get("HARNESS_HEARTBEAT_FILE"):
                self._descriptor = os.open(turn_file(Path(heartbeat_file)), os.O_WRONLY | os.O_CREAT, 0o600)

    def write(self, turn: int) -> None:
        with contextlib.suppress(OSError):
            if self._descriptor is not None:
                os.pwrite(self._descriptor, turn.to_bytes(_BYTES, "little"), 0)
