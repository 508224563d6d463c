"""Failures that a worker can explain itself."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path


class TrainingFailure(Exception):
    def __init__(self, code: str, message: str, fix: str, *, retry: bool = False) -> None:
        super().__init__(message)
        self.code, self.message, self.fix, self.retry = code, message, fix, retry


@contextlib.contextmanager
def writing(what: Path) -> Iterator[None]:
    """Turn the error of a full disk or quota into the failure `disk-full`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise TrainingFailure(
            "disk-full",
            f"cannot write {what}: {error.strerror}. Earlier checkpoints are untouched",
            "free some space or lower train.keep_checkpoints, then run the same command again",
        ) from None
