"""Exit codes, and the error for input that the user can correct."""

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
