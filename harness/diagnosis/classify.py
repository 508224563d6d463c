"""Work out why one worker failed, from its exit code and the end of its log."""

import re
import signal
from dataclasses import dataclass

from harness.diagnosis.failure import Failure
from harness.diagnosis.signatures import HOST_MEMORY_FIX, SHM_FIX, Signature, match_signature

EXCERPT_LINES = 24
_TAIL_LINES = 12
_TRACEBACK = "Traceback (most recent call last):"
_NOT_FATAL = re.compile("Exception (ignored|in thread)")
_PADDLE_SUMMARY = "Error Message Summary:"
_HANDLED_AFTER_LINES = 30
"""If a log continues for this many lines after a traceback, the exception is taken to have been handled."""
_CRASH_HEADERS = ("Fatal Python error:", "terminate called", "C++ Traceback (most recent call last):")
_CRASH_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Access to an undefined portion": "SIGBUS",
    "Aborted": "SIGABRT",
    "Process abort signal": "SIGABRT",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Erroneous arithmetic operation": "SIGFPE",
    "Termination signal": "SIGTERM",
}
_SIGNAL_FIXES = {
    "SIGKILL": "Something outside killed it, and no OOM kill was counted: check `dmesg -T` and the scheduler's events.",
    "SIGTERM": "Something outside stopped it. To stop a job cleanly, send SIGTERM to the agent.",
    "SIGBUS": SHM_FIX,
}
_NATIVE_FIX = "This stack called native code that crashed. If it recurs on one node, check its card and driver."


@dataclass(frozen=True)
class Raised:
    """A Python traceback in a log. `start` and `end` are its line indexes."""

    start: int
    end: int
    exception: str
    text: str
    """The exception's line and those that follow it."""
    lines: list[str]


def last_traceback(lines: list[str]) -> Raised | None:
    """Find the last traceback in a log. Skip those from other threads or clean-up code, which end no process."""
    for start in reversed(range(len(lines))):
        prefix, found, _ = lines[start].partition(_TRACEBACK)
        if not found or prefix.endswith("C++ ") or (start and _NOT_FATAL.search(lines[start - 1])):
            continue
        body = [line.removeprefix(prefix) for line in lines[start:]]  # PyTorch puts `[rank0]: ` before each line
        body = body[: next((index for index, line in enumerate(body) if _NOT_FATAL.search(line)), None)]
        at = next((index for index, line in enumerate(body) if index and line[:1].strip()), None)
        if at is None:
            continue
        exception, details_at = body[at].strip(), at + 1
        if exception.endswith(":") and _PADDLE_SUMMARY in body[at:]:  # the message follows a long C++ trace
            details_at = body.index(_PADDLE_SUMMARY, at) + 2
            exception = " ".join([exception, *(line.strip() for line in body[details_at : details_at + 3])])
        details = body[details_at : details_at + _TAIL_LINES]
        text = "\n".join([exception, *details])
        return Raised(start, start + details_at + len(details), exception[:500].strip(), text, body[: at + 1] + details)
    return None


def crash_signal(lines: list[str]) -> str | None:
    """Return the name of the fatal signal that a log reports, if any. Use this when there is no exit code."""
    for line in lines:
        if line.startswith(("Fatal Python error:", "FatalError:")):
            return next((name for text, name in _CRASH_SIGNALS.items() if text in line), None)
    return None


def signal_of(exit_code: int) -> str | None:
    """Return the name of the signal that an exit code stands for, or None."""
    # A shell reports its child's signal as 128 + N.
    number = -exit_code if exit_code < 0 else exit_code - 128 if exit_code in (132, 134, 135, 136, 137, 139) else 0
    try:
        return signal.Signals(number).name if number else None
    except ValueError:
        return f"signal {number}"


def classify(lines: list[str], exit_code: int | None, oom_killed: bool = False) -> Failure | None:
    """Build a worker's failure from its log and exit code. The caller fills in the node and rank.

    If there is no exit code and the log shows no failure, return None.
    """
    lines = [line for line in lines if line.strip()]
    name = crash_signal(lines) if exit_code is None else signal_of(exit_code)
    if name == "SIGKILL" and oom_killed:
        return Failure("host-oom", None, None, "was killed for lack of host memory", HOST_MEMORY_FIX, signal=name)
    if name:
        return _crashed(lines, name)
    raised = last_traceback(lines)
    tail = "\n".join(lines[-_TAIL_LINES:])
    if raised and len(lines) - raised.end < (_HANDLED_AFTER_LINES if exit_code is None else len(lines)):
        known = match_signature(raised.text)
        # A BKCL error is generic. The lines that the libraries print before it are more specific.
        earlier = match_signature("\n".join(lines[max(raised.start - 40, 0) : raised.start]))
        if known and "BKCL" in raised.text and earlier and not earlier.echo:
            known = earlier
        fix = "Correct what the traceback shows; the worker's log has the rest."
        return _failure("worker-error", f"raised {raised.exception}", fix, raised.lines, known, raised.exception)
    known = match_signature(tail)
    if exit_code is None and not known:
        return None
    ended = "failed" if exit_code is None else f"exited with code {exit_code}"
    return _failure("worker-error", ended, "Read the worker's log.", lines[-_TAIL_LINES:], known)


def _crashed(lines: list[str], name: str) -> Failure:
    start = next((index for index, line in enumerate(lines) if line.startswith(_CRASH_HEADERS)), len(lines))
    excerpt = lines[max(start - 3, 0) : start + EXCERPT_LINES - 3]
    current = next((index for index in range(start, len(lines)) if lines[index].startswith("Current thread")), None)
    if current and current > start + 6:  # other threads' stacks would crowd out the one that crashed
        excerpt = excerpt[:4] + lines[current : current + EXCERPT_LINES - 4]
    excerpt = [line for line in excerpt if not line.startswith("Extension modules:")]
    # A library that aborts prints its reason first. For other signals, the signal is the only information.
    known = match_signature("\n".join(lines[max(start - 12, 0) : start + 4])) if name == "SIGABRT" else None
    meaning = {"SIGSEGV": " (segmentation fault)", "SIGBUS": ", most often from a full /dev/shm"}.get(name, "")
    fix = _SIGNAL_FIXES.get(name, _NATIVE_FIX)
    # A rank that has already raised a follow-on error often crashes while it shuts down.
    raised = last_traceback(lines[:start])
    if raised and raised.end >= start and name in ("SIGSEGV", "SIGABRT"):
        earlier = match_signature(raised.text)
        known = earlier if earlier and earlier.echo else known
    if name == "SIGPIPE":
        known = match_signature("Broken pipe")
    return _failure("worker-signal", f"was killed by {name}{meaning}", fix, excerpt, known, signal_name=name)


def _failure(
    code: str,
    message: str,
    fix: str,
    lines: list[str],
    known: Signature | None,
    exception: str | None = None,
    signal_name: str | None = None,
) -> Failure:
    log = [line[:400] for line in lines[-EXCERPT_LINES:]]
    if not known:
        return Failure(code, None, None, message, fix, signal=signal_name, exception=exception, log=log)
    return Failure(
        known.code,
        None,
        None,
        f"{known.meaning}: it {message}",
        known.fix,
        signal=signal_name,
        exception=exception,
        log=log,
        retry=known.retry,
        echo=known.echo,
    )
