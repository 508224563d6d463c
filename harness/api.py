"""What your own training script can tell the harness, and ask it. docs/guides/own-script.md shows it in use.

Outside a job every function does nothing, so the script also runs alone. This file needs only the standard library.
"""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from pathlib import Path
    from typing import SupportsFloat, SupportsInt

__all__ = ["heartbeat", "output_dir", "report", "restart_count", "should_stop"]

_HEARTBEAT_GAP_S = 0.5
_MOST_FIGURES = 50


class _ApiState:
    pipe: int | None = None
    sent_at = -_HEARTBEAT_GAP_S
    step: int | None = None
    reported_at = 0.0
    catches_stops = False
    signalled = False
    passed_signal_on = False
    warned = False


def report(step: SupportsInt, **figures: SupportsFloat) -> None:
    """Say that `step` is done, with figures such as `loss=0.5`. A figure is a number, or a tensor of one element.

    Rank 0's figures go to metrics.jsonl, the report and Prometheus. Any rank's call counts as progress.
    """
    if not _in_job():
        return
    numbers, step = _numbers(figures), int(step)
    now = time.monotonic()
    if _ApiState.step is not None and step > _ApiState.step:
        numbers.setdefault("seconds", now - _ApiState.reported_at)
    _ApiState.step, _ApiState.reported_at = step, now
    _send("report", step=step, figures=numbers)


def heartbeat() -> None:
    """Say that this rank is working. Call it in long work between two reports, such as an evaluation."""
    if _in_job() and time.monotonic() - _ApiState.sent_at >= _HEARTBEAT_GAP_S:
        _send("alive")


def should_stop() -> bool:
    """Return whether the job has been told to stop. The script should then save, and exit.

    After the first call, a stop no longer ends the script before `recovery.stop_timeout`. Ranks learn of a stop at
    slightly different times, so let them agree, for example with an all-reduce.
    """
    if not _in_job():
        return False
    if not _ApiState.catches_stops:
        _ApiState.catches_stops = True
        _catch_sigterm()
        _send("stops itself")
    if _ApiState.signalled and not _ApiState.passed_signal_on:
        _ApiState.passed_signal_on = True
        _send("signalled")
    return _ApiState.signalled or os.path.exists(os.environ.get("HARNESS_STOP_FILE", ""))


def restart_count() -> int:
    """Return how often the job has been restarted after a failure. It is 0 outside a job."""
    return int(os.environ.get("HARNESS_RESTART_COUNT") or 0)


def output_dir() -> Path | None:
    """Return the run's folder, or None outside a job."""
    from pathlib import Path

    folder = os.environ.get("HARNESS_OUTPUT_DIR")
    return Path(folder) if folder else None


def _in_job() -> bool:
    return "HARNESS_EVENTS_PIPE" in os.environ


def _numbers(figures: dict[str, SupportsFloat]) -> dict[str, float | None]:
    """A wrong figure must not end a long job. JSON has no NaN, so one that is not finite becomes null."""
    numbers: dict[str, float | None] = {}
    for name, figure in figures.items():
        try:
            value = float(figure)
        except (TypeError, ValueError, OverflowError, RuntimeError, AssertionError):  # the last two are tensors'
            _warn_once(f"the figure {name} is not one number, and is left out")
            continue
        if len(numbers) < _MOST_FIGURES:
            numbers[name] = value if abs(value) < float("inf") else None
        else:
            _warn_once(f"a report has at most {_MOST_FIGURES} figures, so {name} is left out")
    return numbers


def _warn_once(text: str) -> None:
    if not _ApiState.warned:
        _ApiState.warned = True
        print(f"warning: harness.api: {text}", file=sys.stderr)


def _catch_sigterm() -> None:
    """The agent asks with a file. But a scheduler may send SIGTERM to every process of the job."""
    import signal
    import threading

    earlier = signal.getsignal(signal.SIGTERM)
    process = os.getpid()

    def note(number: int, frame: object) -> None:
        if os.getpid() != process:  # a forked data loader, which its parent ends with this signal
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        _ApiState.signalled = True
        if callable(earlier):
            earlier(number, None)

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, note)
        signal.siginterrupt(signal.SIGTERM, False)  # gloo takes an interrupted call for a broken connection


def _send(event: str, **fields: object) -> None:
    import json

    _ApiState.sent_at = time.monotonic()
    line = json.dumps({"event": event, **fields}).encode() + b"\n"
    try:
        if _ApiState.pipe is None:
            _ApiState.pipe = _open_pipe()
        while line:
            line = line[os.write(_ApiState.pipe, line) :]
    except OSError as error:
        _warn_once(f"the agent cannot be reached ({error.strerror}), so nothing is reported")


def _open_pipe() -> int:
    """A wrapper may have closed the inherited descriptor, and its number may now be one of the script's own files."""
    inode, _, agents_end = os.environ["HARNESS_EVENTS_PIPE"].partition(" ")
    for path in (f"/proc/self/fd/{os.environ.get('HARNESS_EVENTS_FD')}", agents_end):
        if os.path.islink(path) and os.readlink(path) == f"pipe:[{inode}]":
            if path != agents_end:
                return os.dup(int(os.path.basename(path)))
            return os.open(path, os.O_WRONLY)
    raise OSError(0, "its pipe is not visible from this process")
