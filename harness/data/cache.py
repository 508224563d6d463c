"""Folders named after what they were made from, which several nodes may set out to build at once."""

import contextlib
import errno
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.runfolder.turns import take_turns
from netprobe.support.files import write_json


def build_once(folder: Path, build: Callable[[Path], dict[str, Any]], patience_s: float) -> dict[str, Any]:
    """The folder's summary. `build` fills a private folder and returns it; readers see all of that or nothing."""
    if (summary := _read_intact(folder)) is not None:
        return summary
    with take_turns(folder.with_name(f".{folder.name}.lock"), "preparing the data", patience_s):
        if (summary := _read_intact(folder)) is not None:
            return summary
        _remove_abandoned(folder, patience_s)
        partial = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}.partial")
        try:
            partial.mkdir(parents=True)
            summary = build(partial)
            summary["sizes"] = {file.name: file.stat().st_size for file in partial.iterdir()}
            write_json(partial / "summary.json", summary)
            if folder.exists() and _read_intact(folder) is None:
                shutil.rmtree(folder, ignore_errors=True)
            _publish(partial, folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return summary


def _publish(partial: Path, folder: Path) -> None:
    try:
        partial.rename(folder)
    except OSError as error:
        # Another node was first, with the same content.
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise


def _remove_abandoned(folder: Path, age_s: float) -> None:
    """Only by age: on some network file systems a lock does not keep other nodes out."""
    for partial in folder.parent.glob(f".{folder.name}.*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - max(path.stat().st_mtime for path in (partial, *partial.iterdir())) > age_s:
                shutil.rmtree(partial)


def _read_intact(folder: Path) -> dict[str, Any] | None:
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        return (
            summary if all((folder / name).stat().st_size == size for name, size in summary["sizes"].items()) else None
        )
    except (OSError, ValueError, KeyError):
        return None
