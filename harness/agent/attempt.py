"""One attempt: this node's workers from their start until all nodes agree on how it ended."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from harness.agent.context import Context
from harness.agent.health.activity import Activity, NodeActivity, job_hangs
from harness.agent.health.evidence import WorkerInspector
from harness.agent.health.memory import Memory
from harness.agent.workers.children import Child, Children, Event, Listener
from harness.diagnosis.failure import Failure
from harness.diagnosis.first_cause import RankState, Vitals, first_cause
from netprobe.control.session import Session
from netprobe.records.inventory import Card
from netprobe.support.decoding import ProtocolError, decode
from netprobe.support.errors import Exit
from netprobe.support.waiting import cancel, first_of, in_thread

LOOK_S = 0.5
ECHO_GRACE_S = 3.0
"""After an echo, how long the rank that caused it gets to finish dying."""
BROKEN_STOP_GRACE_S = 10.0
"""Once a rank is gone without saving, the others cannot finish a checkpoint."""


@dataclass(frozen=True)
class Rules:
    built_in: bool
    """The workers report events, and their raw output stays in the logs."""
    on_cpu: bool
    hang_timeout_s: float
    stop_timeout_s: float
    deadline_s: float | None = None


@dataclass(frozen=True)
class Outcome:
    failure: Failure | None = None
    stop_code: int | None = None


@dataclass(frozen=True)
class _Notice:
    done: bool = False
    failed_rank: int | None = None
    echo: bool = False
    hang: str | None = None
    stop_code: int | None = None


@dataclass(frozen=True)
class _NodeEnd:
    ranks: list[RankState] = field(default_factory=list)
    all_dead: bool = True
    store_cut: Failure | None = None


class Attempt:
    """Make it before the exchange that lets the nodes start: from then on, notices may come."""

    def __init__(self, context: Context, session: Session, rules: Rules) -> None:
        self._context, self._session, self._rules = context, session, rules
        self._memory = Memory()
        self._evidence = WorkerInspector(context, self._memory)
        self._workers: dict[int, Activity] = {}
        self._children: Children | None = None
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._heard: list[int] = []
        self._nodes_done: set[int] = set()
        self._hang: str | None = None
        self._cause_known = False
        self._stopping = False
        self._settled = False
        self.stop_code: int | None = None
        self.cards_under_test: list[Card] = []
        """By local rank: the card that each worker tests before its work."""
        session.on_notice = self._on_notice

    @property
    def supervising(self) -> bool:
        return self._children is not None and not self._settled

    def request_stop(self, exit_code: int) -> None:
        self.stop_code = self.stop_code or exit_code
        self._announce(_Notice(stop_code=exit_code))

    async def run(
        self,
        workers: list[Child],
        on_event: Callable[[Child, Event], None],
        store_cut: Callable[[], Failure | None] = lambda: None,
    ) -> Outcome:
        """No worker is left when it returns, or raises SessionEnded."""
        context, session = self._context, self._session
        for child, card in zip(workers, self.cards_under_test, strict=False):
            child.card = card
        self._workers = {
            child.rank: Activity(child, context.heartbeat_file(child.rank), self._rules.built_in) for child in workers
        }

        def take_event(child: Child, event: Event) -> None:
            self._workers[child.rank].note_event(event)
            on_event(child, event)

        listener = Listener(self._on_output, take_event, self._on_exit)
        self._children = children = Children(workers, listener, context.redactor)
        watching = asyncio.create_task(self._watch())
        try:
            await children.start()
            if self.stop_code:
                self._terminate()
            await first_of(self._over, session.ended, watching)
            if watching.done():
                watching.result()
            self._settled = True
            ranks = await self._describe_ranks()
        finally:
            self._settled = True
            await cancel(watching)
            all_dead = await children.kill()
        outcome = await session.agree("outcome", _NodeEnd(ranks, all_dead, store_cut()), Outcome, self._decide)
        session.status = None
        return outcome

    def _decide(self, ends: list[_NodeEnd]) -> Outcome:
        ranks = [state for end in ends for state in end.ranks]
        # A script may well answer SIGTERM with 0; the built-in trainer does so only if it has finished.
        if all(state.exit_code == 0 for state in ranks) and (self._rules.built_in or not self.stop_code):
            return Outcome()
        if self.stop_code:
            return Outcome(stop_code=self.stop_code)
        failure = first_cause(ranks, self._heard, self._hang, next((e.store_cut for e in ends if e.store_cut), None))
        if stuck := [node for node, end in enumerate(ends) if not end.all_dead]:
            message = f"{failure.message}; a process on node {stuck[0]} outlived SIGKILL"
            fix = f"Node {stuck[0]} is stuck in a driver or a mount: reset its cards or reboot it. {failure.fix}"
            failure = replace(failure, message=message, fix=fix, retry=False)
        return Outcome(failure)

    async def _on_output(self, child: Child, text: str) -> None:
        self._workers[child.rank].note_output()
        await self._context.writer.log(child.rank, text)
        if not self._rules.built_in and child.rank == min(self._workers):
            await self._context.console.show_output(text)

    def _on_exit(self, child: Child) -> None:
        if self._rules.built_in and child.exit_code == Exit.TERMINATED:  # the signal went to a worker, and all saved
            self.request_stop(Exit.TERMINATED)
        elif failure := self._evidence.failure_of(self._workers[child.rank]):
            self._announce(_Notice(failed_rank=child.rank, echo=failure.echo))
        if all(worker.child.exit_code is not None for worker in self._workers.values()):
            self._announce(_Notice(done=True))

    def _announce(self, notice: _Notice) -> None:
        if not self._settled:
            self._session.announce(notice)

    def _on_notice(self, node: int, value: Any) -> None:
        notice = decode(_Notice, value)
        if notice.stop_code in (Exit.TERMINATED, Exit.INTERRUPTED) and not self._over.done():
            self._begin_stop(node, notice.stop_code)
        if notice.failed_rank is not None:
            self._heard.append(notice.failed_rank)
            self._cause_known |= not notice.echo
            if not self.stop_code:
                self._end_in(ECHO_GRACE_S if notice.echo else 0)
            elif self._rules.built_in:
                self._end_in(BROKEN_STOP_GRACE_S)
        if notice.hang and not self.stop_code:
            self._hang = self._hang or notice.hang
            self._end_in(0)
        if notice.done:
            self._nodes_done.add(node)
            if len(self._nodes_done) == self._session.place.nnodes:
                self._end_in(0)

    def _begin_stop(self, node: int, exit_code: int) -> None:
        if not self._stopping:
            self._stopping, self.stop_code = True, exit_code
            grace_s = self._rules.stop_timeout_s
            self._context.console.say(f"node {node} was told to stop; the workers get up to {grace_s:g} s to save")
            self._terminate()
            self._end_in(grace_s)

    def _terminate(self) -> None:
        if self._children:
            # A shell does not pass the signal on; a trainer's data loaders must not get it.
            program = next(iter(self._workers.values())).child.command[0]
            self._children.terminate(whole_group=program.endswith("sh"))

    def _end_in(self, delay_s: float) -> None:
        asyncio.get_running_loop().call_later(delay_s, self._end)

    def _end(self) -> None:
        if not self._over.done():
            self._over.set_result(None)

    async def _watch(self) -> None:
        rules, started = self._rules, time.monotonic()
        activity = NodeActivity(list(self._workers.values()), rules.on_cpu, rules.hang_timeout_s)
        while True:
            await asyncio.sleep(LOOK_S)
            self._session.status = await in_thread(lambda: Vitals(*self._memory.use_and_limit(), *activity.look()))
            self._context.note_workers(list(self._workers.values()), self._session.status)
            for worker in self._workers.values():
                if self._evidence.hanging_card(worker):
                    self._announce(_Notice(failed_rank=worker.child.rank))
            hang, age_s = activity.stuck_worker(), time.monotonic() - started
            # Just after a restart, the nodes' latest beats may still describe the attempt that hung.
            old_enough = age_s > rules.hang_timeout_s
            if self._session.hub and old_enough and job_hangs(self._all_vitals(), rules.hang_timeout_s):
                hang = f"no rank made progress for {rules.hang_timeout_s:g} s"
            if rules.deadline_s and age_s > rules.deadline_s:
                hang = f"the stage was not done in {rules.deadline_s:g} s"
            if hang:
                self._announce(_Notice(hang=hang))

    def _all_vitals(self) -> list[Vitals]:
        assert self._session.hub
        try:
            return [decode(Vitals, status) for status in self._session.hub.statuses().values()]
        except ProtocolError:  # a node has not looked at its workers yet
            return [Vitals()]

    async def _describe_ranks(self) -> list[RankState]:
        workers = list(self._workers.values())
        if self._cause_known or self.stop_code or self._session.ended.done():
            return [self._evidence.state_of(worker) for worker in workers]
        return await self._evidence.states_with_stacks(workers)
