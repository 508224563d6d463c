"""The built-in trainer as the workload. The nodes first agree on the checkpoint to resume from."""

import json
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness import checkpoints, planning
from harness.agent.attempt import Rules
from harness.agent.outcome import Outcome
from harness.agent.workloads.preparation import run_preparation
from harness.agent.workloads.training import TrainingWorkload
from harness.agent.workloads.workload import PREPARATION_TIMEOUT_S, Round, SharedInputError
from harness.checkpoints.origin import newest_manifest, refuse_changed_base
from harness.protocol.job import Job, Shape
from netprobe.control.session import Session
from netprobe.records.inventory import Cards
from netprobe.renumbering import renumber_text
from netprobe.support.errors import InputError
from netprobe.support.files import write_json
from netprobe.support.waiting import in_thread


@dataclass(frozen=True)
class _FolderSurvey:
    """What one node finds in its folder."""

    checkpoints: dict[str, Any] = field(default_factory=dict)
    run_adds_eos: bool = True
    """False if this node knows that the run so far was trained without the added EOS."""
    prepared_with_eos: bool = True


@dataclass(frozen=True)
class _Start:
    resume_step: int | None = None
    warnings: list[str] = field(default_factory=list)
    refusal: str | None = None
    adds_eos: bool = True
    prepare_again: bool = False
    """Some node has prepared tokens that do not match `adds_eos`."""


class TrainerWorkload(TrainingWorkload):
    resumes = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._failed_load: tuple[int, str] | None = None
        """The step of the checkpoint that the last attempt found damaged, and the fault."""
        self._damage: dict[str, str] = {}
        """The fault of each save that could not be loaded, by its id."""

    def identity(self) -> dict[str, str]:
        identity = planning.identity(self._recipe)
        assert self._recipe.model
        if (folder := Path(self._recipe.model.path)).is_dir():  # this names the file, which the identity cannot
            refuse_changed_base(newest_manifest(self._writer.folder.root), folder)
        return identity

    def is_finished(self) -> bool:
        # Without shared storage only node 0 has the model, and all nodes must give the same answer.
        has_model = self._writer.folder.model.is_dir()
        states = self._record.known_states()
        return any(state.state == "finished" and (has_model or not state.shared_storage) for state in states)

    def check(self, shape: Shape, cards: Cards) -> list[str]:
        return planning.check(self._recipe, shape)

    async def prepare(self, job: Job) -> Job:
        prepared = await run_preparation(job, self._launcher.scratch, self._launcher.env, self._console)
        return job.model_copy(update={"prepared": prepared})

    async def run(self, current: Round) -> Outcome:
        session, job, writer, recovery = current.session, current.job, self._writer, self._recipe.recovery
        survey = await session.unless_ended(in_thread(self._survey, job))
        start = await session.agree(
            "resume", survey, _Start, lambda all_: _decide_start(all_, job, session.seated), PREPARATION_TIMEOUT_S
        )
        if start.refusal:
            raise SharedInputError(start.refusal)
        for warning in start.warnings:
            self._console.warn(warning)
        if start.prepare_again:
            job = await self._with_agreed_tokens(session, job, start)
        cards = self._cards_to_test(current)
        changes = {"resume_step": start.resume_step, "test_cards": bool(cards), "damaged_saves": list(self._damage)}
        job = job.model_copy(update=changes | {"identity": self._record.identity})
        self._record.record_start(job, adds_eos=start.adds_eos)
        self._announce_start(job)
        # The workers read a private copy. The one in the run's folder is for people, and has no secrets.
        job_file = self._launcher.scratch / "job.json"
        job_file.write_text(job.as_json(), encoding="utf-8")
        shown = self._console.redactor.values(json.loads(job.as_json()))
        try:
            await session.unless_ended(in_thread(write_json, writer.folder.job(writer.node_rank), shown))
        except OSError as error:
            raise InputError(f"output_dir: cannot write in {writer.folder.root}: {error.strerror}") from None
        await writer.flush()
        on_cpu, command = job.shape.device == "cpu", [sys.executable, "-m", "harness.training", str(job_file)]
        rules = Rules(on_cpu, recovery.hang_limit_s, recovery.stop_timeout, reports_events=True, stops_together=True)
        rules = replace(rules, learns_hang_limit=recovery.hang_timeout == "auto")
        outcome = await self._supervise(replace(current, job=job), command, rules, cards, share_cards=False)
        if outcome.failure and outcome.failure.code == "checkpoint-damaged":
            fault = outcome.failure.message.partition(" is damaged: ")[2]
            self._failed_load = outcome.saved_step or start.resume_step or 0, fault
        return outcome

    def describe_success(self) -> str:
        where = f"{self._writer.folder.model}{' on node 0' * bool(self._writer.node_rank)}"
        return f"{super().describe_success()}; the model is in {where}"

    def _survey(self, job: Job) -> _FolderSurvey:
        run_adds_eos = all(state.adds_eos for state in self._record.known_states())
        run_dir = self._writer.folder.root
        refuse_changed_base(newest_manifest(run_dir), Path(job.prepared["model_dir"]))
        seen = checkpoints.survey(run_dir)
        if self._failed_load:
            (step, fault), self._failed_load = self._failed_load, None
            self._damage[seen["saved"].get(str(step), {}).get("save_id", "")] = fault
        return _FolderSurvey(checkpoints.with_damage(seen, self._damage), run_adds_eos, job.prepared["adds_eos"])

    async def _with_agreed_tokens(self, session: Session, job: Job, start: _Start) -> Job:
        """Prepare again if this node's folder misled it, and wait for the other nodes that must."""
        if job.prepared["adds_eos"] != start.adds_eos:
            agreed = job.model_copy(update={"prepared": {"adds_eos": start.adds_eos}})
            job = await session.unless_ended(self.prepare(agreed))
        await session.agree("prepared", True, bool, all, PREPARATION_TIMEOUT_S)
        return job


def _decide_start(nodes: list[_FolderSurvey], job: Job, ranks: list[int]) -> _Start:
    try:
        resume = checkpoints.agree([node.checkpoints for node in nodes], job)
    except InputError as error:
        return _Start(refusal=renumber_text(str(error), ranks))
    adds_eos = resume.step is None or all(node.run_adds_eos for node in nodes)
    prepare_again = any(node.prepared_with_eos != adds_eos for node in nodes)
    warnings = [renumber_text(warning, ranks) for warning in resume.warnings]
    return _Start(resume.step, warnings, adds_eos=adds_eos, prepare_again=prepare_again)
