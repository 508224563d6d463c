"""What follows a failure, as a table."""

from dataclasses import replace

import pytest

from harness.agent.restart_policy import History, cannot_succeed, decide
from harness.agent.run_record import merge_histories
from harness.diagnosis.failure import Failure

ERROR = Failure("worker-error", 0, 0, "m", "f", step=7, exception="KeyError: 'x'")
KILLED = replace(ERROR, code="worker-signal", signal="SIGKILL", exception=None)
LOST = Failure("node-lost", 1, None, "m", "f")
LOST_TO_MEMORY = replace(LOST, code="host-oom")
BAD_INPUT = replace(ERROR, code="bad-input", retry=False)
DAMAGED = replace(ERROR, code="checkpoint-damaged", exception=None)
FRESH = History(started=True)

CASES = {
    # failure, history, max_restarts: action, exit code, restarts afterwards, part of the reason
    "a first error": (ERROR, FRESH, 3, "restart", 0, 1, ""),
    "the last restart": (KILLED, replace(FRESH, restarts=2), 3, "restart", 0, 3, ""),
    "all restarts are used": (KILLED, replace(FRESH, restarts=3), 3, "stop", 4, 3, "all 3 restarts are used up"),
    "earlier ones are forgiven": (KILLED, replace(FRESH, restarts=5, forgiven=3), 3, "restart", 0, 6, ""),
    "none is allowed": (ERROR, FRESH, 0, "stop", 4, 0, "recovery.max_restarts is 0"),
    "the same error again": (ERROR, replace(FRESH, last_failure=ERROR), 3, "stop", 4, 0, "the same error"),
    "that error, further on": (replace(ERROR, step=9), replace(FRESH, last_failure=ERROR), 3, "restart", 0, 1, ""),
    "killed twice at one step": (KILLED, replace(FRESH, last_failure=KILLED), 3, "restart", 0, 1, ""),
    "bad input": (BAD_INPUT, FRESH, 3, "stop", 2, 0, "cannot cure"),
    "a damaged checkpoint needs no restart to be left": (DAMAGED, FRESH, 0, "restart", 0, 1, ""),
    "the same one, saved anew": (DAMAGED, replace(FRESH, last_failure=DAMAGED), 3, "stop", 4, 0, "the same error"),
    "a lost node": (LOST, FRESH, 3, "wait", 0, 1, ""),
    "a lost node, and no restart left": (LOST, FRESH, 0, "stop", 75, 0, "is 0"),
    "a node that ran out of memory": (LOST_TO_MEMORY, FRESH, 3, "wait", 0, 1, ""),
    "that, and no restart left": (LOST_TO_MEMORY, FRESH, 0, "stop", 4, 0, "is 0"),
    "an error in the smoke test": (ERROR, History(), 3, "stop", 4, 0, ""),
    "a node lost before any run": (LOST, History(), 3, "stop", 75, 0, ""),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_decision(case):
    failure, history, max_restarts, action, exit_code, restarts, reason = case
    decision = decide(failure, history, max_restarts, node_lost=failure in (LOST, LOST_TO_MEMORY))
    assert (decision.action, decision.exit_code, decision.history.restarts) == (action, exit_code, restarts)
    assert reason in decision.reason if reason else not decision.reason
    assert decision.history.last_failure == (history.last_failure if action == "stop" else failure)


def test_a_replaced_node_0_learns_the_history_from_the_others():
    stayed = History(started=True, restarts=2, forgiven=1, last_failure=LOST)
    assert merge_histories([History(), stayed]) == stayed


def test_what_cannot_succeed_is_not_retried():
    error = Failure("worker-error", 0, 0, "m", "f", step=7, exception="KeyError: 'x'")
    killed = replace(error, code="worker-signal", signal="SIGKILL", exception=None)
    assert cannot_succeed(error, replace(error, rank=1))
    assert cannot_succeed(replace(error, retry=False), None)
    assert not cannot_succeed(error, None)
    assert not cannot_succeed(error, replace(error, step=3))
    assert not cannot_succeed(killed, killed)


AT_START = replace(ERROR, step=None, message="raised OSError: port 8091")


@pytest.mark.parametrize(
    ("first", "second", "both_in_start_up", "action"),
    [
        (AT_START, replace(AT_START, message="raised OSError: port 8092"), True, "stop"),
        (AT_START, replace(AT_START, message="raised KeyError"), True, "restart"),
        (AT_START, AT_START, False, "restart"),
        (replace(KILLED, step=None), replace(KILLED, step=None), True, "restart"),
    ],
)
def test_a_second_failure_at_start_up(first, second, both_in_start_up, action):
    history = decide(first, FRESH, 3, in_start_up=both_in_start_up).history
    assert decide(second, history, 3, in_start_up=True).action == action


def test_progress_forgives_the_earlier_restarts_but_allows_none_where_none_is_allowed():
    after = decide(KILLED, replace(FRESH, restarts=3), 3, progressed=True)
    assert (after.action, after.history.restarts, after.history.used) == ("restart", 4, 1)
    assert decide(KILLED, FRESH, 0, progressed=True).action == "stop"
