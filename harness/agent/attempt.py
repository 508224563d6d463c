"""One attempt: this node's workers, from their start until all nodes agree on how it ended."""

import asyncio
import math
import signal
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from harness.agent.console import Console
from harness.agent.health.activity import Activity, NodeActivity, job_hang
from harness.agent.health.evidence import WorkerInspector
from harness.agent.health.hang_limit import HangLimit
from harness.agent.health.save_in_flight import let_save_finish
from harness.agent.health.slowness import Slowness, SlownessWatch, report_slowness
from harness.agent.health.storage import StorageWatch
from harness.agent.outcome import Heard, NodeEnd, Outcome, judge
from harness.agent.workers.children import Child, Children, Listener
from harness.agent.workers.leftovers import Leftovers
from harness.diagnosis.failure import Failure
from harness.diagnosis.first_cause import RankState, Vitals
from harness.diagnosis.signatures import WARNINGS, render_warning, warnings_in
from harness.protocol.events import Checkpoint, Event, Pace, Signalled, StopsItself
from harness.runfolder.status import WorkerStatus
from harness.runfolder.writer import Writer
from netprobe.control.session import EXCHANGE_TIMEOUT_S, Session
from netprobe.observe.memory import Memory
from netprobe.records.settings import DEFAULT_JOIN_TIMEOUT_S
from netprobe.support.decoding import ProtocolError, decode
from netprobe.support.errors import Exit
from netprobe.support.host_name import host_name
from netprobe.support.waiting import cancel, first_of, in_thread

LOOK_S = 0.5
PAUSED_AFTER_S = 10.0
"""A look that comes this late shows that the agent itself did not run, as when a scheduler suspends the whole job."""
FOLLOW_ON_GRACE_S = 3.0
"""After a follow-on error, the rank that caused it gets this long to finish dying."""
SCRIPT_START_UP_S = 120.0
"""A script does not report its first step, so a failure this soon counts as one at start-up."""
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
    is_script: bool = False
    """The workers are a user's command. It may end before its processes do, and may save in a stop."""
    learns_hang_limit: bool = False
    """`hang_timeout_s` holds only until the step times are known."""
    deadline_s: float | None = None
    forgive_after_s: float = math.inf
    storage_timeout_s: float = DEFAULT_JOIN_TIMEOUT_S


@dataclass(frozen=True)
class _Notice:
    done: bool = False
    progressed: bool = False
    give_up: bool = False
    storage_answers: bool | None = None
    """Sent when this changes on a node."""
    failed_rank: int | None = None
    follow_on: bool = False
    hang: str | None = None
    slowness: Slowness | None = None
    warning: str | None = None
    """The code of a warning in a worker's output."""
    stop_code: int | None = None
    stops_itself: bool = False


class Attempt:
    _children: Children
    _leftovers: Leftovers

    def __init__(self, session: Session, rules: Rules, writer: Writer, console: Console, generation: int = 0) -> None:
        self._generation = generation
        self._session, self._rules, self._writer, self._console = session, rules, writer, console
        self._memory = Memory()
        self._inspector = WorkerInspector(self._memory, writer, console.redactor, rules.hang_timeout_s, rules.on_cpu)
        self._workers: dict[int, Activity] = {}
        self._time_to_collect: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._failed_ranks: list[int] = []
        """In the order in which node 0 heard of them."""
        self._nodes_done: set[int] = set()
        self._hang: str | None = None
        self._cause_known = False
        self._stop_notice: tuple[int, int] | None = None
        """The first node that was told to stop, and its exit code."""
        self._stops_itself = False
        """Some rank of the script calls `harness.api.should_stop`. It may need all the others for its save."""
        self.state = AttemptState.STARTING
        self.stop_code: int | None = None
        self.progressed = False
        """It ran long enough, or saved a checkpoint, for the earlier restarts to be forgiven. Node 0 says when."""
        self._started_at = time.monotonic()
        self._storage = StorageWatch(writer, rules.hang_timeout_s, rules.storage_timeout_s)
        self._stalled_nodes: set[int] = set()
        self._excused_at = -math.inf
        """When a fault that is no hang last kept the workers from making progress."""
        self._slowness = SlownessWatch(host_name())
        self._warnings_heard: set[str] = set()
        self._wrappers: set[asyncio.Task[None]] = set()
        session.on_notice = self._on_notice

    @property
    def has_workers(self) -> bool:
        return self.state in (AttemptState.RUNNING, AttemptState.STOPPING)

    def survivors(self) -> list[int]:
        """List the processes that were killed and still live, as one does that is stuck in a driver or a mount."""
        return [] if self.state is AttemptState.STARTING else self._children.survivors()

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
        session, rules = self._session, self._rules
        self._workers = {
            child.rank: Activity(child, rules.reports_events, HangLimit(rules.hang_timeout_s, rules.learns_hang_limit))
            for child in workers
        }

        def take_event(child: Child, event: Event) -> None:
            self._workers[child.rank].note_event(event)
            on_event(child, event)
            if isinstance(event, Checkpoint):
                self._note_progress()
            if isinstance(event, Pace) and (news := self._slowness.note(child.rank, event.factor)):
                self._announce(_Notice(slowness=news))
            if isinstance(event, StopsItself):
                self._stops_itself = True
                self._announce(_Notice(stops_itself=True))
            if isinstance(event, Signalled):
                self.request_stop(Exit.TERMINATED)

        self._children = Children(workers, Listener(self._on_output, take_event, self._on_exit), self._console.redactor)
        self._leftovers = Leftovers(self._children, workers)
        watching = asyncio.create_task(self._watch())
        try:
            await self._children.start()
            self.state = AttemptState.RUNNING
            self._stop_if_asked()
            await first_of(self._time_to_collect, session.ended, watching, self._children.bug)
            if watching.done():
                watching.result()
            self.state = AttemptState.COLLECTING
            left = await self._describe_leftovers()
            ranks = [replace(state, left_running=left.get(state.rank, "")) for state in await self._describe_ranks()]
            if rules.stops_together and not session.ended.done():
                has_time = not (self._hang or self.stop_code or self._storage.is_lost)
                await let_save_finish(session, list(self._workers.values()), rules.stop_timeout_s * has_time)
            await self._storage.wait(session.ended)  # a worker cannot even be killed while its write is stuck
        finally:
            self.state = AttemptState.COLLECTING
            await cancel(watching, *self._wrappers)
            await self._children.kill()
            for pid in self.survivors():
                self._console.warn(f"process {pid} on node {self._writer.node_rank} outlived SIGKILL")
        await self._writer.flush()  # this also looks whether the folder is still there
        end = NodeEnd(ranks, self.survivors(), store_cut(), self._storage.failure())
        timeout_s = EXCHANGE_TIMEOUT_S + self._rules.storage_timeout_s * bool(self._stalled_nodes)
        outcome = await session.agree("outcome", end, Outcome, self._judge, timeout_s)
        self.state, session.status = AttemptState.ENDED, None
        return outcome

    def _judge(self, ends: list[NodeEnd]) -> Outcome:
        early = self._rules.reports_events or time.monotonic() - self._started_at < SCRIPT_START_UP_S
        heard = Heard(self._failed_ranks, self._hang, self.stop_code, early and not self.progressed)
        return judge(ends, heard, stops_together=self._rules.stops_together, is_script=self._rules.is_script)

    def _note_progress(self) -> None:
        if self._session.hub and not self.progressed:
            self._announce(_Notice(progressed=True))

    async def _on_output(self, child: Child, text: str) -> None:
        self._workers[child.rank].note_output()
        for warning in warnings_in(text):
            if warning.code not in self._warnings_heard:
                self._announce(_Notice(warning=warning.code))
        await self._writer.log(child.rank, text)
        if not self._rules.reports_events and child.rank == min(self._workers):
            await self._console.show_output(text)

    def _on_exit(self, child: Child) -> None:
        if self._rules.stops_together and child.exit_code == Exit.TERMINATED:  # the signal went to a worker
            self.request_stop(Exit.TERMINATED)
        elif failure := self._inspector.failure_of(self._workers[child.rank]):
            self._announce(_Notice(failed_rank=child.rank, follow_on=failure.echo))
        if self.state is AttemptState.STOPPING and not self._rules.stops_together:
            self._wait_for(self._wait_for_group(child))
        elif self._rules.is_script and all(worker.child.exit_code == 0 for worker in self._workers.values()):
            self._wait_for(self._leftovers.wait())
        else:
            self._announce_if_done()

    def _wait_for(self, processes_end: Coroutine[Any, Any, None]) -> None:
        """This node is not done until then."""

        def on_end(task: "asyncio.Task[None]") -> None:
            self._wrappers.discard(task)
            self._announce_if_done()

        task = asyncio.create_task(processes_end)
        task.add_done_callback(on_end)
        self._wrappers.add(task)

    async def _wait_for_group(self, child: Child) -> None:
        """A wrapper may end at once on SIGTERM, while the script that it started still has to save."""
        if not (self._signals_groups or self._stops_itself):
            child.signal_group(signal.SIGTERM)
        while child.signal_group(0):
            await asyncio.sleep(0.05)

    def _announce_if_done(self) -> None:
        if not self._wrappers and all(worker.child.exit_code is not None for worker in self._workers.values()):
            self._announce(_Notice(done=True))

    @property
    def _signals_groups(self) -> bool:
        """A shell does not pass SIGTERM on, so its whole group gets it. A trainer's data loaders must not get it."""
        return next(iter(self._workers.values())).child.command[0].endswith("sh")

    def _announce(self, notice: _Notice) -> None:
        if self.state not in (AttemptState.COLLECTING, AttemptState.ENDED):
            self._session.announce(notice)

    def _on_notice(self, node: int, value: Any) -> None:
        notice = decode(_Notice, value)
        self._stops_itself |= notice.stops_itself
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
        if notice.hang and not self.stop_code and not self._stalled_nodes:
            self._hang = self._hang or notice.hang
            self._collect_in(0)
        if notice.slowness:
            report_slowness(node, notice.slowness, self._console, self._writer)
        if notice.warning and notice.warning not in self._warnings_heard:
            self._note_warning(node, notice.warning)
        self.progressed |= notice.progressed
        if notice.storage_answers is not None:
            self._note_storage(node, notice.storage_answers)
        if notice.give_up:
            self._collect_in(0)
        if notice.done:
            self._nodes_done.add(node)
            if len(self._nodes_done) == len(self._session.seated):
                self._collect_in(0)

    def _note_warning(self, node: int, code: str) -> None:
        self._warnings_heard.add(code)
        for warning in (each for each in WARNINGS if each.code == code):
            where = f"node {node}"
            self._console.say_once(render_warning(warning, where))
            self._writer.timeline("warning", code=code, node=node, where=where, message=warning.meaning)

    def _note_storage(self, node: int, answers: bool) -> None:
        folder = self._writer.folder.root
        self._excuse_wait()
        if answers:
            self._stalled_nodes.discard(node)
            self._console.say(f"node {node}: {folder} answers again")
        else:
            self._stalled_nodes.add(node)
            patience = f"the job waits for up to {self._rules.storage_timeout_s:g} s"
            self._console.say(f"warning [storage-stalled] node {node}: {folder} does not answer; {patience}")

    def _excuse_wait(self) -> None:
        """The time until now counts neither towards a hang nor as the length of a step."""
        self._excused_at = time.monotonic()
        for worker in self._workers.values():
            worker.limit.skip_current()

    def _stop_if_asked(self) -> None:
        if self.state is not AttemptState.RUNNING or not self._stop_notice:
            return
        self.state, grace_s = AttemptState.STOPPING, self._rules.stop_timeout_s
        self._console.say(f"node {self._stop_notice[0]} was told to stop; the workers get up to {grace_s:g} s to save")
        for stop_file in {worker.child.stop_file for worker in self._workers.values()}:
            try:
                if stop_file:
                    stop_file.touch()
            except OSError:  # the signal reaches `should_stop` too
                self._stops_itself = False
        if not self._stops_itself:
            self._children.terminate(whole_group=self._signals_groups)
        if self._wrappers:  # the scripts have just ended, and what they left behind gets the time too
            for worker in self._workers.values():
                self._wait_for(self._wait_for_group(worker.child))
        self._collect_in(grace_s)

    def _collect_in(self, delay_s: float) -> None:
        def collect() -> None:
            if not self._time_to_collect.done():
                self._time_to_collect.set_result(None)

        asyncio.get_running_loop().call_later(delay_s, collect)

    async def _watch(self) -> None:
        rules, workers, started = self._rules, list(self._workers.values()), time.monotonic()
        activity = NodeActivity(workers, rules.on_cpu)
        looked_at = started

        def look() -> Vitals:
            memory = self._memory.use_and_limit()
            return Vitals(*memory, *activity.look(), self._generation, activity.limit_s, activity.reports_steps)

        while True:
            await asyncio.sleep(LOOK_S)
            self._session.status = vitals = await in_thread(look)
            if time.monotonic() - looked_at > PAUSED_AFTER_S:
                self._excuse_wait()
            looked_at = time.monotonic()
            if self._writer.status_is_due:
                rows = [vars(WorkerStatus(w.child.rank, w.child.pid, w.phase, w.step)) for w in workers]
                self._writer.status("running", workers=rows, **vars(vitals))
            for worker in filter(self._inspector.hanging_card, workers):
                self._announce(_Notice(failed_rank=worker.child.rank))
            hang, age_s = activity.stuck_worker(), time.monotonic() - started
            if age_s > rules.forgive_after_s:
                self._note_progress()
            if self._storage.look():
                self._announce(_Notice(storage_answers=self._storage.answers))
            if self._storage.is_lost:
                self._announce(_Notice(give_up=True))
            if self._session.hub:
                hang = job_hang(self._all_vitals()) or hang
            if self._stalled_nodes or looked_at - self._excused_at < vitals.hang_limit_s:
                hang = None
            if rules.deadline_s and age_s > rules.deadline_s:
                hang = f"the stage was not done in {rules.deadline_s:g} s"
            if hang:
                self._announce(_Notice(hang=hang))

    def _all_vitals(self) -> list[Vitals]:
        assert self._session.hub
        try:
            statuses = self._session.hub.statuses()
            reported = [decode(Vitals, statuses.get(node)) for node in self._session.seated]
        except ProtocolError:  # a node has not looked at its workers yet
            return [Vitals()]
        return [vitals if vitals.generation == self._generation else Vitals() for vitals in reported]

    async def _describe_leftovers(self) -> dict[int, str]:
        """A stop does not reach daemons, so they have no part in it."""
        if not self._rules.is_script:
            return {}
        names = await in_thread(lambda: self._leftovers.describe(with_daemons=not self.stop_code))
        return {rank: self._console.redactor.text(text)[:1000] for rank, text in names.items()}

    async def _describe_ranks(self) -> list[RankState]:
        workers = list(self._workers.values())
        if self._cause_known or self.stop_code or self._session.ended.done():
            return [self._inspector.state_of(worker) for worker in workers]
        return await self._inspector.states_with_stacks(workers)
