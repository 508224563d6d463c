"""The agent's side of the card test: its deadline, the `xpu-dead` failure, and running it before a user's command."""

import asyncio
import socket
import time
from dataclasses import dataclass, replace
from pathlib import Path

from harness.agent.context import Context
from harness.agent.workers.children import Child, Children, Listener
from harness.agent.workers.environment import node_environment
from harness.agent.workers.launch import workers_python
from harness.diagnosis.classify import classify
from harness.diagnosis.failure import Failure
from harness.diagnosis.signatures import match_signature
from harness.protocol.job import Job
from netprobe.control.session import EXCHANGE_TIMEOUT_S, Session
from netprobe.exports import values_of
from netprobe.observe.host import has_xpu_paddle
from netprobe.observe.visibility import visibility_exports
from netprobe.preflight import Result
from netprobe.records.inventory import Card, Cards

PHASE = "card test"
TIMEOUT_S = 45.0
"""The kernel takes milliseconds. The rest is for the runtime's start, which all of a node's workers make at once."""
IMPORT_TIMEOUT_S = 180.0
_LOOK_S = 0.05
_PROGRAM = Path(__file__).parents[2] / "training/card_test.py"
_STARTED = "card test: started"
"""What that program prints once Paddle is imported."""


@dataclass(frozen=True)
class _Tested:
    failure: Failure | None


def timeout_s(hang_timeout_s: float) -> float:
    return min(TIMEOUT_S, hang_timeout_s)


def timed_out(card: Card, waited_s: float) -> Failure:
    return _dead(card, f"did not finish its test in {waited_s:g} s")


def blame_card(card: Card, failure: Failure) -> Failure:
    """Turn a failure during the card's test into `xpu-dead`, unless it has a known cause of its own."""
    from_outside = failure.code == "host-oom" or failure.signal in ("SIGKILL", "SIGTERM")
    if from_outside or match_signature(failure.exception or ""):
        return failure
    dead = _dead(card, f"failed its test: it {failure.message}")
    return replace(dead, signal=failure.signal, exception=failure.exception, log=failure.log)


def _dead(card: Card, what: str) -> Failure:
    fix = (
        "Reset the card or reboot the host; `dmesg -T | grep KLRM` may say what happened. Until then use another"
        " node, or leave the card out of XPU_VISIBLE_DEVICES."
    )
    return Failure("xpu-dead", None, None, f"{card.label} {what}", fix, retry=False)


def cards_to_test(context: Context, result: Result, job: Job, found: Cards) -> list[Card]:
    """List this node's cards in the order of local ranks, or none if there is to be no test."""
    if not _wanted(job):
        return []
    if context.options.sysroot:
        _say_not_checked(context, "with --sysroot they are only a description")
        return []
    by_index = {card.index: card for card in found.visible}
    indexes = result.verdict.assignments[job.node_rank].cards or range(job.shape.nproc_per_node)
    return [by_index.get(index, Card(index, "")) for index in indexes]


async def before_command(
    context: Context, session: Session, result: Result, job: Job, cards: list[Card]
) -> Failure | None:
    """Test the cards on all nodes, and return the first node's failure."""
    if not _wanted(job):
        return None
    env = node_environment(context.inherited, values_of(result.exports), "xpu", None)
    own = _Tested(await session.unless_ended(_test_in_processes(context, cards, env)) if cards else None)

    def first_failure(nodes: list[_Tested]) -> _Tested:
        return next((node for node in nodes if node.failure), own)

    longest_s = IMPORT_TIMEOUT_S + TIMEOUT_S + EXCHANGE_TIMEOUT_S
    return (await session.agree("card test", own, _Tested, first_failure, longest_s)).failure


def _wanted(job: Job) -> bool:
    return job.shape.device == "xpu" and job.recipe.cluster.card_test


def _say_not_checked(context: Context, reason: str) -> None:
    context.console.say_once(f"info [not-checked] node {context.place.rank}: the cards were not tested: {reason}")


async def _test_in_processes(context: Context, cards: list[Card], env: dict[str, str]) -> Failure | None:
    """Test each card in a process that sees no other, so that one dead card cannot hold up the rest."""
    python, search_path = await workers_python(context, context.recipe.command or [])
    if not has_xpu_paddle(search_path):
        _say_not_checked(context, "the test needs an XPU build of Paddle, and the command's Python has none")
        return None
    # Not `python FILE`: that would let the file's neighbours hide the modules that Paddle imports.
    command = [python, "-c", f"import runpy; runpy.run_path({str(_PROGRAM)!r}, run_name='__main__')"]
    testers = [
        Child(position, command, env | visibility_exports(env, [card.index]) | {"FLAGS_selected_xpus": "0"})
        for position, card in enumerate(cards)
    ]
    started_at: dict[int, float] = {}

    async def note_start(tester: Child, text: str) -> None:
        if _STARTED in text:
            started_at[tester.rank] = time.monotonic()

    children = Children(testers, Listener(note_start, lambda *_: None, lambda _: None), context.redactor)
    limit_s, import_deadline = timeout_s(context.recipe.recovery.hang_timeout), time.monotonic() + IMPORT_TIMEOUT_S

    def still_testing(tester: Child) -> bool:
        deadline = started_at[tester.rank] + limit_s if tester.rank in started_at else import_deadline
        return tester.exit_code is None and time.monotonic() < deadline

    try:
        await children.start()
        while any(map(still_testing, testers)):
            await asyncio.sleep(_LOOK_S)
        failures = []
        for card, tester in zip(cards, testers, strict=True):
            if tester.rank not in started_at:
                _say_not_checked(context, f"Paddle could not be imported ({''.join(list(tester.tail)[-1:])})")
            elif tester.exit_code is None:
                failures.append(timed_out(card, limit_s))
            elif tester.exit_code and (failure := classify(list(tester.tail), tester.exit_code)):
                failures.append(blame_card(card, failure))
    finally:
        await children.kill()
    if not failures:
        return None
    message = "; ".join(failure.message for failure in failures)
    return replace(failures[0], message=message, node=context.place.rank, hostname=socket.gethostname())
