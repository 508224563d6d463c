"""One attempt: this node's workers, from their start until all nodes agree on how it ended."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from harness.agent.console import Console
from harness.agent.health.activity import Activity, NodeActivity, job_hangs
from harness.agent.health.evidence import WorkerInspector
from harness.agent.health.memory import Memory
from harness.agent.workers.children import Child, Children, Listener
from harness.diagnosis.failure import Failure
from harness.diagnosis.first_cause import RankState, Vitals, first_cause
from harness.protocol.events import Event
from harness.runfolder.status import WorkerStatus
from harness.runfolder.writer import Writer
from netprobe.control.session import Session
from netprobe.support.decoding import ProtocolError, decode
from netprobe.support.errors import Exit
from netprobe.support.waiting import cancel, first_of, in_thread

LOOK_S = 0.5
FOLLOW_ON_GRACE_S = 3.0
"""After a follow-on error, the rank that caused it gets this long to finish dying."""
BROKEN_STOP_GRACE_S = 10.0
"""Once a rank has gone without saving, the others cannot finish a checkpoint. They get this long to notice."""


class AttemptState(Enum):
    """The states of an attempt. Notices reach all nodes in one order, so all nodes go the same way.

        STARTING --> RUNNING --a node is told to stop--> STOPPING
                        |                                   |
                        | all workers have exited,          | all workers have exited,
                        | or one failed, or the job hangs   | or stop_timeout has passed
                        v                                   |
                    COLLECTING <----------------------------'
                        | each rank's state is noted, the workers are killed, and node 0 names the first cause
                        v
                      ENDED

    If the control session ends, the workers are killed too, and `run` raises SessionEnded.
    """

    STARTING = auto()
    RUNNING = auto()
    STOPPING = auto()
    COLLECTING = auto()
    ENDED = auto()


@dataclass(frozen=True)
class Rules:
    """How a workload's processes behave, and how long they may take."""

    on_cpu: bool
    hang_timeout_s: float
    stop_timeout_s: float
    reports_events: bool = False
    """The workers show progress by events. Their output then goes only to the logs, and is no sign of progress."""
    stops_together: bool = False
    """On SIGTERM all ranks save together and exit with 143. Exit code 0 then always means that the work is done."""
    deadline_s: float | None = None


@dataclass(frozen=True)
class Outcome:
    """With neither field set, the work is done."""

    failure: Failure | None = None
    stop_code: int | None = None


@dataclass(frozen=True)
class _Notice:
    done: bool = False
    failed_rank: int | None = None
    follow_on: bool = False
    hang: str | None = None
    stop_code: int | None = None


@dataclass(frozen=True)
class _NodeEnd:
    ranks: list[RankState] = field(default_factory=list)
    all_dead: bool = True
    store_cut: Failure | None = None


class Attempt:
    _children: Children

    def __init__(self, session: Session, rules: Rules, writer: Writer, console: Console) -> None:
        self._session, self._rules, self._writer, self._console = session, rules, writer, console
        self._memory = Memory()
        self._inspector = WorkerInspector(self._memory, writer, console.redactor, rules.hang_timeout_s)
        self._workers: dict[int, Activity] = {}
        self._time_to_collect: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._failed_ranks: list[int] = []
        """In the order in which node 0 heard of them."""
        self._nodes_done: set[int] = set()
        self._hang: str | None = None
        self._cause_known = False
        self._stop_notice: tuple[int, int] | None = None
        """The first node that was told to stop, and its exit code."""
        self.state = AttemptState.STARTING
        self.stop_code: int | None = None
        session.on_notice = self._on_notice

    @property
    def has_workers(self) -> bool:
        return self.state in (AttemptState.RUNNING, AttemptState.STOPPING)

    def request_stop(self, exit_code: int) -> None:
        self.stop_code = self.stop_code or exit_code
        self._announce(_Notice(stop_code=exit_code))

    async def run(
        self,
        workers: list[Child],
        on_event: Callable[[Child, Event], None],
        store_cut: Callable[[], Failure | None] = lambda: None,
    ) -> Outcome:
        """Start and supervise the workers. None is left when this returns or raises."""
        session = self._session
        self._workers = {child.rank: Activity(child, self._rules.reports_events) for child in workers}

        def take_event(child: Child, event: Event) -> None:
            self._workers[child.rank].note_event(event)
            on_event(child, event)

        self._children = Children(workers, Listener(self._on_output, take_event, self._on_exit), self._console.redactor)
        watching = asyncio.create_task(self._watch())
        try:
            await self._children.start()
            self.state = AttemptState.RUNNING
            self._stop_if_asked()
            await first_of(self._time_to_collect, session.ended, watching, self._children.bug)
            if watching.done():
                watching.result()
            self.state = AttemptState.COLLECTING
            ranks = await self._describe_ranks()
        finally:
            self.state = AttemptState.COLLECTING
            await cancel(watching)
            all_dead = await self._children.kill()
        outcome = await session.agree("outcome", _NodeEnd(ranks, all_dead, store_cut()), Outcome, self._judge)
        self.state, session.status = AttemptState.ENDED, None
        return outcome

    def _judge(self, ends: list[_NodeEnd]) -> Outcome:
        """Decide, on node 0, how the attempt ended."""
        ranks = [state for end in ends for state in end.ranks]
        # A user's script may well answer SIGTERM with exit code 0.
        if all(state.exit_code == 0 for state in ranks) and (self._rules.stops_together or not self.stop_code):
            return Outcome()
        if self.stop_code:
            return Outcome(stop_code=self.stop_code)
        store_cut = next((end.store_cut for end in ends if end.store_cut), None)
        failure = first_cause(ranks, self._failed_ranks, self._hang, store_cut)
        if stuck := [node for node, end in enumerate(ends) if not end.all_dead]:
            message = f"{failure.message}; a process on node {stuck[0]} outlived SIGKILL"
            fix = f"Node {stuck[0]} is stuck in a driver or a mount: reset its cards or reboot it. {failure.fix}"
            failure = replace(failure, message=message, fix=fix, retry=False)
        return Outcome(failure)

    async def _on_output(self, child: Child, text: str) -> None:
        self._workers[child.rank].note_output()
        await self._writer.log(child.rank, text)
        if not self._rules.reports_events and child.rank == min(self._workers):
            await self._console.show_output(text)

    def _on_exit(self, child: Child) -> None:
        if self._rules.stops_together and child.exit_code == Exit.TERMINATED:  # the signal went to a worker
            self.request_stop(Exit.TERMINATED)
        elif failure := self._inspector.failure_of(self._workers[child.rank]):
            self._announce(_Notice(failed_rank=child.rank, follow_on=failure.echo))
        if all(worker.child.exit_code is not None for worker in self._workers.values()):
            self._announce(_Notice(done=True))

    def _announce(self, notice: _Notice) -> None:
        if self.state not in (AttemptState.COLLECTING, AttemptState.ENDED):
            self._session.announce(notice)

    def _on_notice(self, node: int, value: Any) -> None:
        notice = decode(_Notice, value)
        is_stop = notice.stop_code in (Exit.TERMINATED, Exit.INTERRUPTED)
        if notice.stop_code and is_stop and not self._stop_notice and not self._time_to_collect.done():
            self._stop_notice, self.stop_code = (node, notice.stop_code), notice.stop_code
            self._stop_if_asked()
        if notice.failed_rank is not None:
            self._failed_ranks.append(notice.failed_rank)
            self._cause_known |= not notice.follow_on
            if not self.stop_code:
                self._collect_in(FOLLOW_ON_GRACE_S if notice.follow_on else 0)
            elif self._rules.stops_together:
                self._collect_in(BROKEN_STOP_GRACE_S)
        if notice.hang and not self.stop_code:
            self._hang = self._hang or notice.hang
            self._collect_in(0)
        if notice.done:
            self._nodes_done.add(node)
            if len(self._nodes_done) == self._session.place.nnodes:
                self._collect_in(0)

    def _stop_if_asked(self) -> None:
        if self.state is not AttemptState.RUNNING or not self._stop_notice:
            return
        self.state, grace_s = AttemptState.STOPPING, self._rules.stop_timeout_s
        self._console.say(f"node {self._stop_notice[0]} was told to stop; the workers get up to {grace_s:g} s to save")
        # A shell does not pass the signal on. A trainer's data loaders must not get it.
        program = next(iter(self._workers.values())).child.command[0]
        self._children.terminate(whole_group=program.endswith("sh"))
        self._collect_in(grace_s)

    def _collect_in(self, delay_s: float) -> None:
        def collect() -> None:
            if not self._time_to_collect.done():
                self._time_to_collect.set_result(None)

        asyncio.get_running_loop().call_later(delay_s, collect)

    async def _watch(self) -> None:
        rules, workers, started = self._rules, list(self._workers.values()), time.monotonic()
        activity = NodeActivity(workers, rules.on_cpu, rules.hang_timeout_s)
        while True:
            await asyncio.sleep(LOOK_S)
            vitals = await in_thread(lambda: Vitals(*self._memory.use_and_limit(), *activity.look()))
            self._session.status = vitals
            if self._writer.status_is_due:
                rows = [vars(WorkerStatus(w.child.rank, w.child.pid, w.phase, w.step)) for w in workers]
                self._writer.status("running", workers=rows, **vars(vitals))
            for worker in filter(self._inspector.hanging_card, workers):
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
            return [self._inspector.state_of(worker) for worker in workers]
        return await self._inspector.states_with_stacks(workers)
