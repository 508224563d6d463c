"""Who trains, and what follows a failure when the job has spares or may shrink."""

from dataclasses import replace

import pytest

from harness.agent.lineup import Lineup, Reserve
from harness.agent.restart_policy import History, decide
from harness.diagnosis.failure import Failure
from netprobe.control.membership import Arrivals, Membership
from tests.rigs.commands import run_module

SPARE = Lineup(4, [3], patience_s=60)
SHRINKS = Lineup(4, [4, 2], patience_s=60)
STANDINGS = {"f": "fit", "s": "suspect", "u": "unfit"}

SEATINGS = {
    # lineup, each rank's standing (- is absent), seconds waited, who trained last (None: a start): who is seated
    "at the start the spare is seated too": (SPARE, "ffff", 0, None, [0, 1, 2, 3]),
    "a start waits for the spare": (SPARE, "fff-", 59, None, None),
    "but not for ever": (SPARE, "f-ff", 60, None, [0, 2, 3]),
    "a new run does not start shrunk": (SHRINKS, "fff-", 999, None, None),
    "an old run does": (replace(SHRINKS, resumes=True), "fff-", 60, None, [0, 1, 2]),
    "the others get a moment to come back": (SPARE, "f-ff", 1, [0, 1, 2], None),
    "a spare replaces a lost node": (SPARE, "f-ff", 2, [0, 1, 2], [0, 2, 3]),
    "a node that is back does not displace it": (SPARE, "ffff", 0, [0, 3, 2], [0, 2, 3]),
    "a suspect makes way": (SPARE, "fsff", 0, [0, 1, 2], [0, 2, 3]),
    "and is better than nobody": (SPARE, "fsf-", 2, [0, 3, 2], [0, 1, 2]),
    "an unfit node is not": (SPARE, "fuf-", 999, [0, 3, 2], None),
    "shrinking waits for a replacement": (SHRINKS, "ff-f", 59, [0, 1, 2, 3], None),
    "and then takes a count that works": (SHRINKS, "ff-f", 60, [0, 1, 2, 3], [0, 1]),
    "no wait if nobody can come": (SHRINKS, "fuff", 0, [0, 1, 2, 3], [0, 2]),
    "no second wait for the same count": (SHRINKS, "f--f", 2, [0, 1], [0, 3]),
    "never below min_nodes": (SHRINKS, "f---", 999, [0, 1], None),
    "growing": (SHRINKS, "ffff", 0, [0, 1], [0, 1, 2, 3]),
}


@pytest.mark.parametrize("case", SEATINGS.values(), ids=SEATINGS)
def test_the_seating(case):
    lineup, nodes, waited_s, last, seated = case
    standings = {rank: STANDINGS[letter] for rank, letter in enumerate(nodes) if letter != "-"}
    assert lineup.seat(Arrivals(standings, waited_s, last is not None), last or []) == seated


@pytest.mark.parametrize(
    ("before", "chosen", "after"),
    [
        ([], [0, 1], [0, 1]),
        ([0, 1, 2], [0, 2, 3], [0, 3, 2]),
        ([0, 1, 2], [0, 2], [0, 2]),
        ([0, 2], [0, 1, 2], [0, 2, 1]),
    ],
)
def test_a_node_keeps_its_position_where_it_can(before, chosen, after):
    assert Membership(0, before).followed_by(1, chosen, []).training == after


CRASH = Failure("worker-signal", 1, 1, "m", "f", step=7, signal="SIGSEGV")
DEAD = Failure("xpu-dead", 1, 1, "m", "f", retry=False)
RUNNING = History(started=True)
AFTER_CRASH = replace(RUNNING, last_failure=CRASH)
HAS_SPARE, CAN_SHRINK = Reserve(has_spare=True), Reserve(can_shrink=True)

DECISIONS = {
    "one crash": (CRASH, RUNNING, HAS_SPARE, [], "restart", "fit"),
    "the same node twice": (CRASH, AFTER_CRASH, HAS_SPARE, [], "replace", "suspect"),
    "that is no reason to shrink": (replace(CRASH, step=9), AFTER_CRASH, CAN_SHRINK, [], "restart", "fit"),
    "the spare fails alike": (replace(CRASH, node=3), AFTER_CRASH, HAS_SPARE, [], "stop", "fit"),
    "a dead card, even at the start": (DEAD, History(), HAS_SPARE, [], "replace", "unfit"),
    "a card that hung": (replace(DEAD, code="device-error"), RUNNING, HAS_SPARE, [], "replace", "unfit"),
    "a dead card and no spare": (DEAD, RUNNING, CAN_SHRINK, [], "shrink", "unfit"),
    "a dead card and no way out": (DEAD, RUNNING, Reserve(), [], "stop", "fit"),
    "a dead card on node 0": (replace(DEAD, node=0), RUNNING, HAS_SPARE, [], "stop", "fit"),
    "no restart left": (DEAD, replace(RUNNING, restarts=3), HAS_SPARE, [], "stop", "fit"),
    "a worker outlives SIGKILL": (replace(CRASH, node=0, retry=False), RUNNING, HAS_SPARE, [1], "replace", "unfit"),
    "a node is back": (CRASH, RUNNING, Reserve(can_grow=True), [], "grow", "fit"),
}


@pytest.mark.parametrize("case", DECISIONS.values(), ids=DECISIONS)
def test_the_decision(case):
    failure, history, reserve, stuck, action, standing = case
    decision = decide(failure, history, 3, reserve=reserve, stuck_nodes=stuck)
    assert (decision.action, decision.standing, decision.node) == (action, standing, None if standing == "fit" else 1)
    assert decision.history.restarts == history.restarts + (action != "stop")


@pytest.mark.parametrize(
    ("overrides", "code", "says"),
    [
        ("cluster.min_nodes=1 cluster.spares=1 parallel.pp=2 cluster.nnodes=5", 0, "trains on 4 or 2;"),
        ("cluster.min_nodes=2 parallel.sharding=4", 2, "cannot shrink from 4 nodes"),
        ("cluster.min_nodes=4 cluster.spares=1", 2, "more than the 3 nodes that train"),
        ("cluster.min_nodes=2 cluster.join_timeout=30", 2, "before it would shrink"),
        ("cluster.spares=4", 2, "none would train"),
        ("cluster.spares=1 recovery.max_restarts=0", 2, "Set recovery.max_restarts"),
    ],
)
def test_what_could_never_work_is_refused_at_the_start(overrides, code, says, tmp_path):
    words = ["cluster.nnodes=4", "cluster.nproc_per_node=1", "recovery.max_restarts=1", *overrides.split()]
    result = run_module("harness.run", "--dry-run", *words, "--", "true", cwd=tmp_path)
    assert (result.returncode, says in result.stdout) == (code, True), result.stdout
