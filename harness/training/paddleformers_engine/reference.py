"""DPO's reference model: its weights, and its log-probability of each reply, with which DPO compares the trained one's.

These never change, so one pass before the first update computes them, and no second model is needed. The run's cache
keeps them for a resume. If a node has lost them, the resumed job loads the reference model and computes them again.
"""

import io
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from harness.checkpoints.export.model_folder import ModelWriter
from harness.checkpoints.folder import DamagedCheckpoint, Manifest
from harness.checkpoints.pieces import PieceReader
from harness.data.batches import EvaluationBatches, Sequence, TrainingBatches
from harness.models.families import FAMILIES
from harness.models.folder import model_digest
from harness.protocol.events import Phase, Progress, emit
from harness.protocol.job import Job, dtype_of
from harness.runfolder.paths import RunFolder
from harness.training.bad_steps.search import score_without_spread
from harness.training.failure import writing
from harness.training.paddleformers_engine.feeding import Feeder
from harness.training.paddleformers_engine.predictions import PredictionQueue
from harness.training.paddleformers_engine.trainer import HarnessTrainer
from harness.training.ranks import Ranks
from harness.training.session import StepTracker
from harness.training.state import TrainingState, Weight
from netprobe.support.digests import digest
from netprobe.support.errors import DamagedError, InputError
from netprobe.support.files import staged

SAVE_EVERY_S = 60.0
"""A pass over much data takes hours. A failure in it loses only this much of it."""


class _ScoreCollector(paddle.nn.Layer):
    """Takes the place of the loss, and keeps each pair's two log-probabilities."""

    def __init__(self, queue: PredictionQueue) -> None:
        super().__init__()
        self._queue = queue
        self.scores: dict[int, tuple[float, float]] = {}

    def forward(self, outputs: Any, labels: Any) -> Any:
        predictions = self._queue.next_predictions(outputs, labels)
        chosen, rejected, _ = predictions.pairs()
        scores = zip(chosen.log_probability.tolist(), rejected.log_probability.tolist(), strict=True)
        self.scores.update(zip(predictions.members, scores, strict=False))  # filling has a score, and no member
        return paddle.zeros([], "float32")


class ReferenceScores:
    """The scores of the training data, or of the evaluation data. All ranks call each method together."""

    def __init__(
        self, session: StepTracker, split: str, examples: int, batches: int, batch: Callable[[int], list[Sequence]]
    ) -> None:
        self._session, self._split, self._batches, self._batch = session, split, batches, batch
        self._file = self._find_file()
        self.table = np.full((examples, 2), np.nan, np.float32)
        """For each example of the data set: the chosen and the rejected reply's log-probability."""
        self._done = min(session.ranks.meet(self._load()))

    @classmethod
    def for_training(cls, session: StepTracker, batches: TrainingBatches) -> "ReferenceScores":
        """The first epoch holds every pair. A shorter run scores only the pairs that it trains on."""
        count = min(batches.total_steps - batches.origin_step, batches.steps_per_epoch)
        return cls(
            session, "train", batches.examples, count, lambda index: batches.sequences(batches.origin_step + index + 1)
        )

    @classmethod
    def for_evaluation(cls, session: StepTracker, batches: EvaluationBatches) -> "ReferenceScores":
        return cls(session, "eval", batches.examples, len(batches), batches.sequences)

    @property
    def complete(self) -> bool:
        return self._done >= self._batches

    def _find_file(self) -> Path:
        """Name the file after all that its content depends on, since a folder may have served another job."""
        job, ranks, name = self._session.job, self._session.ranks, None
        assert job.recipe.model
        if ranks.rank == 0:
            model = [model_digest(Path(job.prepared.model_dir), FAMILIES[job.prepared.family]), job.recipe.model.config]
            model.append(job.prepared.inputs.reference)
            tokens = job.prepared.train if self._split == "train" else str(job.prepared.eval)
            data = [self._split, Path(tokens).name, job.recipe.train.global_batch_size]
            name = digest([model, data, dtype_of(job.recipe, job.shape), job.shape.device])
        return job.recipe.run_dir / "cache" / f"reference-{ranks.meet(name)[0]}.npz"

    def _load(self) -> int:
        """Read the stored scores, and return how many batches they cover. A damaged file covers none."""
        try:
            with self._file.open("rb") as file, np.load(file) as stored:
                self.table[:] = stored["table"]
                return int(stored["batches"])
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return 0

    def _save(self) -> None:
        if self._session.ranks.keeps_disk:
            content = io.BytesIO()
            np.savez(content, table=self.table, batches=self._done)
            with writing(self._file), staged(self._file) as draft:
                draft.write_bytes(content.getvalue())

    def compute(self, trainer: HarnessTrainer, feeder: Feeder, queue: PredictionQueue) -> None:
        """Score the batches that are still missing. The model must have the reference's weights."""
        if self.complete:
            return
        emit(Phase("reference"))
        criterion, collector, saved_at = trainer.criterion, _ScoreCollector(queue), time.monotonic()
        trainer.use_criterion(collector)

        def score(sequences: list[Sequence]) -> list[int]:
            """Return the pairs whose scores are not finite."""
            collector.scores.clear()
            trainer.forward_only(feeder.share(sequences, None))
            members = sorted({member for sequence in sequences for member in sequence.members})
            self._share(members, collector.scores)
            return [member for member in members if not np.isfinite(self.table[member]).all()]

        while not self.complete:
            score_without_spread(self._batch(self._done), score)
            self._done += 1
            if self.complete or time.monotonic() - saved_at > SAVE_EVERY_S:
                self._save()
                saved_at = time.monotonic()
            if self._session.ranks.rank == 0:
                label = f"scoring data.{self._split} with the starting model"
                emit(Progress(label=label, done=self._done, total=self._batches, unit="batch"))
        trainer.use_criterion(criterion)

    def _share(self, members: list[int], own: dict[int, tuple[float, float]]) -> None:
        """Give every rank the whole batch's scores, so that the run can resume in any layout."""
        own = own if self._session.ranks.place.tp == 0 else {}
        # A file's weight can put one pair on several ranks, so the third column counts them.
        rows = [value for member in members for value in ((*own[member], 1.0) if member in own else (0.0, 0.0, 0.0))]
        sums = np.reshape(self._session.ranks.add_up(rows), (-1, 3))
        self.table[members] = sums[:, :2] / sums[:, 2:]


def load_reference(job: Job, trained: list[Weight], ranks: Ranks) -> None:
    """Where DPO began with another run's weights, put them over the starting model's. Call it before fleet wraps it."""
    if not (save_id := job.prepared.inputs.reference):
        return
    folder = RunFolder(job.recipe.run_dir.parent if job.task else job.recipe.run_dir).reference
    try:
        if (manifest := Manifest.read(folder)).save_id != save_id:
            raise DamagedError("it is of another save")
        if job.prepared.exported:  # this model has no adapters to load into
            merged = ModelWriter(folder, manifest, Path(job.prepared.model_dir))
            TrainingState(trained, ranks, None).replace_weights(merged.weight)
        else:
            TrainingState(trained, ranks, PieceReader(folder)).restore_weights()
    except (DamagedError, DamagedCheckpoint) as error:
        raise InputError(
            f"{folder} should hold the weights that DPO began with, and cannot be used ({error}). Remove that folder, "
            "and run the training's command again with its train.continue_from in place: they are copied from there."
        ) from None
