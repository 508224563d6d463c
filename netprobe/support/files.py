"""Write a file or folder under another name, then rename it. Readers see all of it or nothing, also after a crash."""

import contextlib
import errno
import glob
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(final: Path, *, replace_folder: bool = False) -> Iterator[Path]:
    """Yield a path at which to make a file or folder. It becomes `final` if the block ends without an error.

    A file or an empty folder at `final` is replaced. A folder with content is an OSError, unless `replace_folder`.
    """
    with tempfile.TemporaryDirectory(
        ".partial", f".{final.name}.", final.parent, ignore_cleanup_errors=True
    ) as scratch:
        draft = Path(scratch, "new")
        yield draft
        if replace_folder and final.exists():
            final.rename(Path(scratch, "old"))
        publish(draft, final)


def remove_drafts(final: Path) -> None:
    """Remove the hidden folders that killed processes left on their way to `final`."""
    for path in final.parent.glob(f".{glob.escape(final.name)}*.partial"):
        if re.fullmatch(r"(\.[a-z0-9_]{8})?\.partial", path.name.removeprefix(f".{final.name}")):
            shutil.rmtree(path, ignore_errors=True)


def publish(draft: Path, final: Path) -> None:
    """Rename a finished file or folder to `final`. For a folder, also flush the rename to the disk."""
    draft.replace(final)
    for folder in (final, final.parent) if final.is_dir() else ():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems cannot flush a folder
                raise
        finally:
            os.close(descriptor)


def set_aside(path: Path, label: str = "") -> Path:
    """Rename `name.ext` to the first free `name<label>-<number>.ext`, and return that."""
    names = (path.with_stem(f"{path.stem}{label}-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def write_atomically(path: Path, text: str) -> None:
    with staged(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")
