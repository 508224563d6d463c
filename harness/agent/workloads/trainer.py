"""The built-in trainer as the workload. The nodes first agree on the checkpoint to resume from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import checkpoints, planning
from harness.agent.outcome import Outcome
from harness.agent.workloads.built_in import BuiltInWorkload
from harness.agent.workloads.workload import PREPARATION_TIMEOUT_S, Round, SharedInputError
from harness.checkpoints.origin import newest_manifest, refuse_changed_base
from harness.protocol.job import Job
from netprobe.renumbering import renumber_text
from netprobe.support.errors import InputError
from netprobe.support.waiting import in_thread


@dataclass(frozen=True)
class _FolderSurvey:
    """What one node finds in its folder."""

    checkpoints: dict[str, Any] = field(default_factory=dict)
    continues: str = ""
    """The id of the save that `train.continue_from` leads to on this node."""


@dataclass(frozen=True)
class _Start:
    resume_step: int | None = None
    warnings: list[str] = field(default_factory=list)
    refusal: str | None = None


class TrainerWorkload(BuiltInWorkload):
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

    async def run(self, current: Round) -> Outcome:
        session, job = current.session, current.job
        survey = await session.unless_ended(in_thread(self._survey, job))
        start = await session.agree(
            "resume", survey, _Start, lambda all_: _decide_start(all_, job, session.seated), PREPARATION_TIMEOUT_S
        )
        if start.refusal:
            raise SharedInputError(start.refusal)
        for warning in start.warnings:
            self._console.warn(warning)
        job = job.model_copy(update={"resume_step": start.resume_step, "damaged_saves": list(self._damage)})
        outcome = await self._run_workers(current, job)
        if outcome.failure and outcome.failure.code == "checkpoint-damaged":
            fault = outcome.failure.message.partition(" is damaged: ")[2]
            self._failed_load = outcome.saved_step or start.resume_step or 0, fault
        return outcome

    def describe_success(self) -> str:
        where = f"{self._writer.folder.model}{' on node 0' * bool(self._writer.node_rank)}"
        exported = self._progress and self._progress.exported
        which = f"\nit is of step {exported.step}, {exported.reason}" if exported else ""
        return f"{super().describe_success()}; the model is in {where}{which}"

    def _survey(self, job: Job) -> _FolderSurvey:
        self._record.known_states()  # refuses a folder that another run has taken meanwhile
        run_dir = self._writer.folder.root
        refuse_changed_base(newest_manifest(run_dir), Path(job.prepared["model_dir"]))
        seen = checkpoints.survey(run_dir)
        if self._failed_load:
            (step, fault), self._failed_load = self._failed_load, None
            self._damage[seen["saved"].get(str(step), {}).get("save_id", "")] = fault
        seen = checkpoints.with_damage(seen, self._damage)
        return _FolderSurvey(seen, job.prepared["save_id"])


def _decide_start(nodes: list[_FolderSurvey], job: Job, ranks: list[int]) -> _Start:
    try:
        resume = checkpoints.agree([node.checkpoints for node in nodes], job)
    except InputError as error:
        return _Start(refusal=renumber_text(str(error), ranks))
    if job.recipe.train.continue_from and resume.step is None and (fault := _source_fault(nodes, ranks)):
        return _Start(refusal=f"train.continue_from: {fault}")
    warnings = [renumber_text(warning, ranks) for warning in resume.warnings]
    return _Start(resume.step, warnings)


def _source_fault(nodes: list[_FolderSurvey], ranks: list[int]) -> str | None:
    for rank, node in zip(ranks, nodes, strict=True):
        if not node.continues:
            return f"the checkpoints that node {rank} had when this job began are gone. Start the job again."
        if node.continues != nodes[0].continues:
            return f"node {rank} finds another checkpoint there than node 0. Name one checkpoint-<step> that all have."
    return None
