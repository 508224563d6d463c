"""Ask a job to stop through its folder, which works from any machine that sees it.

A request has a new id each time. An agent obeys only an id that was not there when it started. So no clocks are
compared, and an old request never stops a later job.
"""

import contextlib
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from harness.runfolder.paths import RunFolder, read_as
from netprobe.support.errors import InputError
from netprobe.support.files import write_json

STOP_VERSION = 1
LOOK_EVERY_S = 2.0


@dataclass(frozen=True)
class StopNote:
    """The request in the run's folder, or a node's answer in its own."""

    id: str
    exit_code: int | None = None
    """In an answer, once that node's agent has ended."""
    version: int = STOP_VERSION


def request_stop(folder: RunFolder) -> str:
    """Write a request, and return its id."""
    request = StopNote(secrets.token_hex(8))
    try:
        write_json(folder.stop_request, vars(request))
    except OSError as error:
        raise InputError(f"cannot write {folder.stop_request}: {error.strerror}; run this as the job's user") from None
    return request.id


def latest_request(folder: RunFolder) -> str | None:
    """Return the id of the latest request, or "" if there was none. Return None if that cannot be read."""
    try:
        return note.id if (note := _read_fresh(folder.stop_request)) else ""
    except (OSError, InputError):
        return None


def answer(folder: RunFolder, node_rank: int, note: StopNote) -> None:
    with contextlib.suppress(OSError):
        folder.node(node_rank).mkdir(exist_ok=True)
        write_json(folder.stop_answer(node_rank), vars(note))


def answers(folder: RunFolder, request_id: str) -> dict[int, StopNote]:
    found = {}
    for rank in folder.node_ranks():
        with contextlib.suppress(OSError, InputError):
            if (note := _read_fresh(folder.stop_answer(rank))) and note.id == request_id:
                found[rank] = note
    return found


def _read_fresh(path: Path) -> StopNote | None:
    """NFS remembers for up to a minute that a file was absent. Opening its folder makes the client ask again."""
    with contextlib.suppress(FileNotFoundError), os.scandir(path.parent):
        return read_as(StopNote, path, STOP_VERSION)
    return None
