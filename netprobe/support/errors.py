"""Exit codes, and the error and hints for input that the user can correct."""

from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    BAD_INPUT = 2
    PREFLIGHT_FAILED = 3
    TRAINING_FAILED = 4
    PEER_ABSENT = 75  # EX_TEMPFAIL: a scheduler may retry
    INTERRUPTED = 130
    TERMINATED = 143


class InputError(Exception):
    """Bad usage, recipe or data. The text names the place and the fix, and is printed without a traceback."""


def nearest_hint(word: str, choices: Iterable[str]) -> str:
    import difflib  # only a mistake pays for it

    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


class DamagedError(Exception):
    """A stored file or folder cannot be used. The text says why."""
