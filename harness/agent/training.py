"""The run as this node sees it, across attempts: where to resume, and whether to try again."""

import sys
from dataclasses import dataclass, field, replace
from typing import Any

from harness.agent.attempt import Attempt, Outcome, Rules
from harness.agent.context import Context
from harness.agent.preparation import PREPARATION_TIMEOUT_S, prepare
from harness.agent.progress import Progress
from harness.agent.workers.launch import make_workers, open_store
from harness.diagnosis.failure import Failure
from harness.diagnosis.first_cause import cannot_succeed
from harness.protocol.job import Job
from harness.runfolder.state import RunState, Stage, read_state, refuse_another_run
from netprobe.control.session import Session
from netprobe.preflight import Result
from netprobe.support.errors import InputError
from netprobe.support.files import write_atomically
from netprobe.support.waiting import in_thread


@dataclass(frozen=True)
class _Ready:
    restarts: int = 0
    restarts_forgiven: int = 0
    checkpoints: dict[str, Any] = field(default_factory=dict)
    run_adds_eos: bool = True
    """False if this node knows that the run so far was trained without the added EOS."""
    prepared_with_eos: bool = True


@dataclass(frozen=True)
class _Start:
    restarts: int
    restarts_forgiven: int
    resume_step: int | None = None
    warnings: list[str] = field(default_factory=list)
    refusal: str | None = None
    adds_eos: bool = True
    prepare_again: bool = False
    """Some node has prepared tokens that do not match `adds_eos`."""


class SharedInputError(InputError):
    """Bad input that all nodes have agreed on, so that none has to tell the others."""


class Training:
    def __init__(self, context: Context, identity: dict[str, str]) -> None:
        self._context, self._identity = context, identity
        self._state: RunState | None = None
        self._previous_failure: Failure | None = None

    @property
    def started(self) -> bool:
        return self._state is not None

    def check_folder(self) -> RunState | None:
        stored = read_state(self._context.folder)
        refuse_another_run(self._context.folder, stored, self._identity)
        return stored

    def is_finished(self) -> bool:
        stored = self.check_folder()
        if self._context.recipe.command or not stored or stored.state != "finished":
            return False
        # Without shared storage only node 0 has the model, and all nodes must give the same answer.
        return stored.identity == self._identity and (self._context.folder.model.is_dir() or not stored.shared_storage)

    def rules(self, job: Job) -> Rules:
        recovery = job.recipe.recovery
        return Rules(not job.recipe.command, job.shape.device == "cpu", recovery.hang_timeout, recovery.stop_timeout)

    async def attempt(self, session: Session, attempt: Attempt, result: Result, job: Job) -> Outcome:
        context, recipe, writer = self._context, job.recipe, self._context.writer
        ready = await session.unless_ended(in_thread(self._get_ready, job))
        start = await session.agree(
            "start", ready, _Start, lambda all_: _decide_start(all_, job), PREPARATION_TIMEOUT_S
        )
        if start.refusal:
            raise SharedInputError(start.refusal)
        for warning in start.warnings:
            context.console.warn(warning)
        if start.prepare_again:
            job = await self._with_agreed_tokens(session, job, start)
        job = job.model_copy(update={"resume_step": start.resume_step})
        self._record_start(job, start)
        command = recipe.command or [sys.executable, "-m", "harness.training", str(context.folder.job(job.node_rank))]
        if not recipe.command:
            try:
                await session.unless_ended(
                    in_thread(write_atomically, context.folder.job(job.node_rank), job.as_json())
                )
            except OSError as error:
                raise InputError(f"output_dir: cannot write in {context.folder.root}: {error.strerror}") from None
            writer.rewind_metrics(start.resume_step or 0)
            await writer.flush()
        async with open_store(context, result, job.shape.nproc_per_node, command) as store:
            places = [store.group.variables(local_rank) for local_rank in range(job.shape.nproc_per_node)]
            workers = make_workers(
                context, result, job.shape, command, places, job.prepared.get("engine"), start.restarts
            )
            return await attempt.run(workers, Progress(context, workers[0].rank), store.cut)

    def refuses_restart(self, failure: Failure) -> str | None:
        """Why not; otherwise the restart is counted."""
        assert self._state
        used, allowed = self._state.restarts - self._state.restarts_forgiven, self._context.recipe.max_restarts
        if reason := cannot_succeed(failure, self._previous_failure):
            return reason
        if used >= allowed:
            return f"all {allowed} restarts are used up" if allowed else "recovery.max_restarts is 0"
        self._previous_failure = failure
        self._save(replace(self._state, restarts=self._state.restarts + 1))
        self._context.writer.timeline("restart", restarts=self._state.restarts)
        self._context.console.say(f"restarting ({used + 1} of {allowed})")
        return None

    def record_end(self, state: Stage) -> None:
        if self._state:
            self._save(replace(self._state, state=state, restarts_forgiven=self._state.restarts))

    async def _with_agreed_tokens(self, session: Session, job: Job, start: _Start) -> Job:
        """Prepare again if this node's folder misled it, and wait for the other nodes that must."""
        if job.prepared["adds_eos"] != start.adds_eos:
            job = job.model_copy(update={"prepared": {"adds_eos": start.adds_eos}})
            job = job.model_copy(update={"prepared": await session.unless_ended(prepare(self._context, job))})
        await session.agree("prepared", True, bool, all, PREPARATION_TIMEOUT_S)
        return job

    def _get_ready(self, job: Job) -> _Ready:
        known = [state for state in (self.check_folder(), self._state) if state and state.identity == self._identity]
        ready = _Ready(
            max((s.restarts for s in known), default=0), max((s.restarts_forgiven for s in known), default=0)
        )
        if self._context.recipe.command:
            return ready
        from harness import checkpoints

        return replace(
            ready,
            checkpoints=checkpoints.survey(self._context.folder.root),
            run_adds_eos=all(state.adds_eos for state in known),
            prepared_with_eos=job.prepared["adds_eos"],
        )

    def _record_start(self, job: Job, start: _Start) -> None:
        context, shape = self._context, job.shape
        context.writer.keeps_run_files = job.node_rank == 0 or not job.shared_storage
        state = RunState(
            name=job.recipe.name,
            identity=self._identity,
            restarts=start.restarts,
            restarts_forgiven=start.restarts_forgiven,
            shared_storage=job.shared_storage,
            total_steps=job.prepared.get("total_steps"),
            recipe=context.redactor.values(job.recipe.model_dump(mode="json")),
            adds_eos=start.adds_eos,
            **shape.model_dump(),
        )
        self._save(state)
        context.writer.timeline("attempt", resume_step=start.resume_step)
        context.note_status("running")
        resuming = f", resuming from checkpoint-{start.resume_step}" if start.resume_step else ""
        workers = f"{shape.world_size} worker{'s' * (shape.world_size > 1)} on {shape.device.upper()}"
        context.console.say(f"starting {workers}{resuming}; logs are in {context.folder.node(job.node_rank)}")

    def _save(self, state: RunState) -> None:
        self._state = state
        if self._context.writer.keeps_run_files:
            self._context.writer.json(self._context.folder.state, vars(state))


def _decide_start(nodes: list[_Ready], job: Job) -> _Start:
    # A replaced node, even node 0, learns the count from those that stayed.
    start = _Start(max(node.restarts for node in nodes), max(node.restarts_forgiven for node in nodes))
    if job.recipe.command:
        return start
    from harness import checkpoints

    try:
        resume = checkpoints.agree([node.checkpoints for node in nodes], job)
    except InputError as error:
        return replace(start, refusal=str(error))
    adds_eos = resume.step is None or all(node.run_adds_eos for node in nodes)
    return replace(
        start,
        resume_step=resume.step,
        warnings=list(resume.warnings),
        adds_eos=adds_eos,
        prepare_again=any(node.prepared_with_eos != adds_eos for node in nodes),
    )
