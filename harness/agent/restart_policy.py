"""What a job does after a failure. This is one pure function.

Node 0 calls it and sends the decision to all nodes. A lost node is the exception: it breaks the control channel, and it
may be node 0. Then each node that is left calls it with the history that node 0 last sent, so they still agree.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal

from harness.diagnosis.failure import Failure
from netprobe.support.errors import Exit


@dataclass(frozen=True)
class History:
    started: bool = False
    """Whether this job has started workers for its run. Before that, and in a test, every failure is final."""
    restarts: int = 0
    """Over the run's whole life."""
    forgiven: int = 0
    """The restarts that no longer count against `recovery.max_restarts`."""
    last_failure: Failure | None = None
    last_in_start_up: bool = False

    @property
    def used(self) -> int:
        return self.restarts - self.forgiven


@dataclass(frozen=True)
class Decision:
    action: Literal["restart", "wait", "stop"]
    """`wait` restarts once the lost node, or its replacement, has joined."""
    history: History
    """With this decision counted in."""
    exit_code: int = 0
    reason: str = ""
    """Why the job stops although it could be expected to restart."""


def decide(
    failure: Failure,
    history: History,
    max_restarts: int,
    *,
    node_lost: bool = False,
    in_start_up: bool = False,
    progressed: bool = False,
) -> Decision:
    """`progressed` says that the failed attempt ran for `recovery.forgive_after`, or saved a checkpoint."""
    history = replace(history, forgiven=history.restarts) if progressed else history
    if not history.started:
        return Decision("stop", history, _exit_code(failure))
    if reason := cannot_succeed(failure, history.last_failure):
        return Decision("stop", history, _exit_code(failure), reason)
    if in_start_up and history.last_in_start_up and _repeats(failure, history.last_failure):
        return Decision("stop", history, _exit_code(failure), "the same error came back at start-up")
    if history.used >= max_restarts:
        reason = f"all {max_restarts} restarts are used up" if max_restarts else "recovery.max_restarts is 0"
        return Decision("stop", history, _exit_code(failure), reason)
    counted = replace(history, restarts=history.restarts + 1, last_failure=failure, last_in_start_up=in_start_up)
    return Decision("wait" if node_lost else "restart", counted)


def cannot_succeed(failure: Failure, previous: Failure | None) -> str | None:
    """Say why a restart would fail in the same way, or return None if it may help."""
    if not failure.retry:
        return "a restart cannot cure this"
    if previous and failure.step is not None and not _from_outside(failure):
        kinds = [
            (each.code, each.step, each.signal, (each.exception or "").split(":")[0]) for each in (failure, previous)
        ]
        if kinds[0] == kinds[1]:
            return "the same error came back at the same step"
    return None


def _from_outside(failure: Failure) -> bool:
    """Whether its cause may lie outside the job, so that it says nothing about the next attempt."""
    outside = failure.code in ("node-lost", "worker-hang", "store-connection-cut", "storage-stalled")
    return outside or failure.echo or failure.signal in ("SIGKILL", "SIGTERM")


def _repeats(failure: Failure, previous: Failure | None) -> bool:
    """Compare the messages without their numbers, which may be process ids or ports."""
    if not previous or _from_outside(failure):
        return False
    return re.sub(r"[0-9]+", "", failure.message) == re.sub(r"[0-9]+", "", previous.message)


def _exit_code(failure: Failure) -> int:
    return int({"bad-input": Exit.BAD_INPUT, "node-lost": Exit.PEER_ABSENT}.get(failure.code, Exit.TRAINING_FAILED))
