"""One node's life: check, join, probe, train, and again after a failure, until there is an exit code."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable
from dataclasses import asdict, replace
from typing import BinaryIO, TypeVar

from harness.agent import shutdown
from harness.agent.attempt import Attempt, Outcome, Rules
from harness.agent.context import Context
from harness.agent.health import card_test
from harness.agent.inputs import check_inputs, identity_of, preflight_settings
from harness.agent.preparation import prepare
from harness.agent.training import SharedInputError, Training
from harness.diagnosis.failure import Failure, render_failure
from harness.diagnosis.first_cause import lost_node, suspect_the_path
from harness.protocol.job import Job, Shape, resolve_shape
from harness.runfolder.lock import lock_node_folder
from harness.runfolder.state import Stage
from netprobe.control.greeting import Credentials, Ending
from netprobe.control.session import Session
from netprobe.control.session_errors import SessionEnded
from netprobe.observe.node import Inventory
from netprobe.preflight import Result, run_preflight
from netprobe.probe.reservations import Reservations
from netprobe.records.findings import exit_code
from netprobe.records.inventory import Cards, Node
from netprobe.render import render_findings, render_verdict
from netprobe.report import Report, unjoined_report
from netprobe.support.errors import Exit, InputError
from netprobe.support.waiting import cancel, first_of, in_thread

T = TypeVar("T")

OWN_INPUT_GRACE_S = 10.0
"""Nodes mostly have the same input, so one that hears of a peer's fault looks a little longer for its own."""


class Agent:
    def __init__(self, context: Context) -> None:
        self._context, self._console = context, context.console
        self._credentials = Credentials.from_env(context.inherited, context.recipe.name)
        self._session = self._new_session()
        self._settings = preflight_settings(context, {})
        self._training = Training(context, {})
        self._inventory: Inventory | None = None
        self._attempt: Attempt | None = None
        self._preparing: asyncio.Future[Job] | None = None
        self._lock: BinaryIO | None = None
        self._hostnames: list[str] = []
        self._stop_code: int | None = None
        self.last_words = ""
        """Why it failed, as plain text."""

    def stop(self, code: int) -> None:
        """The first signal lets the workers save. A second Ctrl-C does not wait for that."""
        insisted = self._stop_code is not None and code == Exit.INTERRUPTED
        self._stop_code = self._stop_code or code
        if self._attempt and self._attempt.supervising and not insisted:
            self._attempt.request_stop(code)
        else:
            self._session.interrupt(Ending([], self._stop_code))

    async def run(self) -> int:
        try:
            code = await self._run()
        except InputError as error:
            code = self._refuse(error)
        finally:
            await cancel(*filter(None, [self._preparing]))
        if self._lock:
            state: Stage = "stopped" if code > 128 else "failed" if code else "finished"
            self._training.record_end(state)
            self._context.writer.timeline(
                "end", exit_code=int(code), mode=self._context.options.mode, message=self.last_words
            )
            self._context.note_status(state, exit_code=int(code))
        await self._context.writer.flush()
        await self._session.close()
        await shutdown.finish(self._context, code, self.last_words, wrote_folder=self._lock is not None)
        return code

    async def _run(self) -> int:
        context = self._context
        if context.options.mode == "train":
            identity = await in_thread(identity_of, context.recipe)
            self._settings = preflight_settings(context, identity)
            self._training = Training(context, identity)
            if self._training.is_finished():
                self._console.say(f"this run is finished; its model is in {context.folder.model}")
                return Exit.DONE
        while True:
            try:
                return await self._run_session()
            except SessionEnded as ended:
                if (code := await self._after_ending(ended.ending)) is not None:
                    return code
            await self._session.close()
            if self._stop_code:
                return self._stop_code
            self._session = self._new_session()

    def _new_session(self) -> Session:
        return Session(self._context.place, self._credentials, self._console.say)

    async def _run_session(self) -> int:
        context, session = self._context, self._session
        node = await self._observe()
        if not self._preparing and self._cards_look_right(node.cards):
            self._start_preparing(node.cards)
        await self._while_preparing(session.join(context.recipe.cluster.join_timeout))
        await session.unless_ended(in_thread(self._take_lock, context.place.nnodes > 1))
        while True:
            with contextlib.closing(Reservations()) as reservations:
                preflight = run_preflight(session, node, self._settings, context.inherited, reservations)
                result = await self._while_preparing(preflight)
                self._record_preflight(result.report)
                if not result.report.ok or context.options.mode == "preflight-only":
                    return exit_code(result.report.findings)
                job = await session.unless_ended(self._preparing or self._start_preparing(node.cards))
                outcome = await self._work(result, job, node.cards)
            if not outcome.failure:
                return outcome.stop_code or Exit.DONE
            if not self._may_restart_after(suspect_the_path(outcome.failure, result.verdict.intercepted)):
                return Exit.BAD_INPUT if outcome.failure.code == "bad-input" else Exit.TRAINING_FAILED
            node = await self._observe()

    async def _work(self, result: Result, job: Job, found: Cards) -> Outcome:
        job = job.model_copy(update={"shared_storage": result.verdict.shared_storage})
        if self._context.options.mode == "smoke":
            from harness.agent.smoke import run_smoke_test

            return await run_smoke_test(self._context, self._session, result, job, self._new_attempt)
        cards = card_test.cards_to_test(self._context, result, job, found)
        if job.recipe.command:
            if failure := await card_test.before_command(self._context, self._session, result, job, cards):
                return Outcome(failure)
            cards = []
        job = job.model_copy(update={"test_cards": bool(cards)})
        attempt = self._new_attempt(self._training.rules(job))
        attempt.cards_under_test = cards
        return await self._training.attempt(self._session, attempt, result, job)

    def _new_attempt(self, rules: Rules) -> Attempt:
        self._attempt = Attempt(self._context, self._session, rules)
        return self._attempt

    async def _observe(self) -> Node:
        if self._training.started:  # the workers that were just killed may still hold their cards' memory
            self._settings = replace(self._settings, ignore=[*self._settings.ignore, "xpu-busy"])
        self._inventory = self._inventory or Inventory(self._context.place, self._settings, self._context.inherited)
        return await self._session.unless_ended(self._inventory.read_node())

    def _shape(self, cards: Cards) -> Shape:
        return resolve_shape(self._context.recipe, self._context.place.nnodes, cards)

    def _cards_look_right(self, cards: Cards) -> bool:
        """If not, preflight has the better explanation, so the inputs are checked after it."""
        shape = self._shape(cards)
        if self._context.options.mode == "preflight-only":
            return False
        parallel = self._context.recipe.parallel
        fits = shape.world_size % (parallel.tp * parallel.pp * parallel.sharding) == 0 or shape.nnodes == 1
        return shape.device == "cpu" or (len(cards.visible) == cards.usable >= shape.nproc_per_node and fits)

    def _start_preparing(self, cards: Cards) -> "asyncio.Future[Job]":
        context = self._context
        job = Job(recipe=context.recipe, shape=self._shape(cards), node_rank=context.place.rank)
        for warning in check_inputs(context, job.shape, cards):
            self._console.warn(warning)

        async def prepared() -> Job:
            if context.recipe.command or context.options.mode == "smoke":
                return job
            return job.model_copy(update={"prepared": await prepare(context, job)})

        self._preparing = asyncio.ensure_future(prepared())
        return self._preparing

    async def _while_preparing(self, work: Awaitable[T]) -> T:
        """A broken record does not wait for the other nodes to arrive."""
        task = asyncio.ensure_future(work)
        try:
            if self._preparing and await first_of(task, self._preparing) and not task.done():
                self._preparing.result()
            return await task
        finally:
            await cancel(task)

    def _take_lock(self, wait_for_own: bool = False) -> None:
        context = self._context
        job = f"{self._credentials.job_id} at {context.place.master}"
        self._lock = self._lock or lock_node_folder(context.folder, context.place.rank, job, wait_for_own)

    def _record_preflight(self, report: Report) -> None:
        context = self._context
        self._hostnames = [node.hostname for node in report.nodes]
        if self._lock:
            context.writer.json(context.folder.preflight(context.place.rank), report.as_json())
            context.writer.timeline("preflight", ok=report.ok, codes=[f.code for f in report.findings])
        if report.ok:
            self._console.say(shutdown.describe_preflight(context, report))
        else:
            colour = self._console.colour
            self._console.fail(f"{render_findings(report.findings, colour)}\n{render_verdict(report, colour)}")
            self.last_words = render_findings(f for f in report.findings if f.severity == "error")

    def _may_restart_after(self, failure: Failure) -> bool:
        context = self._context
        context.writer.json(context.folder.failure(context.place.rank), asdict(failure))
        context.writer.timeline("failure", code=failure.code, where=failure.where, message=failure.message)
        self._console.fail(render_failure(failure, self._console.colour))
        self.last_words = render_failure(failure)
        if not self._training.started:
            return False
        if refusal := self._training.refuses_restart(failure):
            self._console.fail(f"not restarting: {refusal}")
        return not refusal

    async def _after_ending(self, ending: Ending) -> int | None:
        """The exit code, or None to join again."""
        attempt, self._attempt = self._attempt, None
        if stop_code := self._stop_code or (attempt and attempt.stop_code):
            return stop_code
        codes = [finding.code for finding in ending.findings]
        if not codes:
            return ending.exit_code
        if "node-lost" in codes and (self._training.started or attempt):
            failure = lost_node(ending, self._hostnames)
            if self._may_restart_after(failure):
                self._context.note_status("waiting for the lost node")
                return None
            return Exit.PEER_ABSENT if failure.code == "node-lost" else Exit.TRAINING_FAILED
        if "bad-input" in codes and self._preparing and await first_of(self._preparing, timeout_s=OWN_INPUT_GRACE_S):
            self._preparing.result()
        with contextlib.suppress(InputError):  # the folder of another job is left alone
            self._take_lock()
        self._record_preflight(unjoined_report(self._context.place.rank, socket.gethostname(), ending.findings))
        return ending.exit_code

    def _refuse(self, error: InputError) -> int:
        self.last_words = self._context.redactor.text(f"error: {error}")
        self._console.fail(self.last_words)
        if not isinstance(error, SharedInputError):
            self._session.leave(shutdown.bad_input(self._context.place.rank, self._context.redactor.text(str(error))))
        return Exit.BAD_INPUT
