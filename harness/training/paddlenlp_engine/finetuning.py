"""One rank's classifier: its model, its batches, its scores and its export."""

import math
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

from harness.checkpoints.export.classifier import read_description, write_model
from harness.checkpoints.folder import checkpoint_dir
from harness.data.batches import EvaluationBatches, Sequence, TrainingBatches, collate_classification
from harness.models.tensor_files import Array
from harness.objectives import objective_of
from harness.planning.engines import paddlenlp_settings
from harness.protocol.job import Job
from harness.training.clipping import GlobalNormClip
from harness.training.failure import writing
from harness.training.loop import Loop, Step
from harness.training.paddlenlp_engine.model import Pretrained, build_model
from harness.training.paddlenlp_engine.trainer import ClassifierTrainer, MicroBatch, make_arguments
from harness.training.saving.commit import Committer
from harness.training.saving.saver import CheckpointSaver
from harness.training.session import StepTracker
from harness.training.state import TrainingState, Weight
from netprobe.support.files import remove_drafts, staged


class ClassifierFinetuning(Loop):
    def __init__(self, job: Job) -> None:
        recipe, total_steps = job.recipe, job.prepared["total_steps"]
        self._job, self._objective = job, objective_of(recipe, job.prepared["engine"])
        paddle.set_device(job.shape.device)
        arguments = make_arguments(paddlenlp_settings.trainer_arguments(recipe, job.shape, total_steps))
        self._session = StepTracker(job)
        ranks = self._session.ranks

        resume_from = checkpoint_dir(recipe.run_dir, job.resume_step) if job.resume_step else None
        if resume_from:  # it replaces every weight, so the pretrained ones are not read
            self._description = read_description(resume_from)[0]
            model = build_model(self._description, recipe.train.recompute)
        else:
            pretrained = Pretrained(job)
            self._description = pretrained.description
            model = pretrained.build(recipe.train.recompute, announce=ranks.rank == 0)
        self._trained = [Weight.of(name, parameter) for name, parameter in model.named_parameters()]
        self._state = TrainingState(self._trained, ranks, resume_from)
        self._state.restore_weights()
        ranks.meet()

        described = self._description.as_file(ranks.rank, [weight.name for weight in self._trained])
        committer = Committer(job, ranks, {}, described if ranks.keeps_disk else {})
        self._saver = CheckpointSaver(job, ranks, self._state, committer)
        self._clip = GlobalNormClip(recipe.train.max_grad_norm, ranks, recipe.parallel.sharding_stage)
        self._batches, self._evaluation = TrainingBatches(job), EvaluationBatches(job)
        self._rate = partial(paddlenlp_settings.learning_rate, recipe.train, total_steps)
        self._trainer = ClassifierTrainer(
            model,
            arguments,
            lambda predictions: self._objective.measure(predictions, recipe.train)["loss"],
            self._rate,
            self._micro_batches(),
            self._before_steps,
            self._after_step,
        )
        self._tokens = self._records = 0

    def _share(self, sequences: list[Sequence]) -> Iterator[MicroBatch]:
        mine, size = self._session.ranks.share_of(sequences), self._job.recipe.train.micro_batch_size
        for start in range(0, len(mine), size):
            arrays = collate_classification(mine[start : start + size])
            yield {name: paddle.to_tensor(array) for name, array in arrays.items()}

    def _micro_batches(self) -> Iterator[MicroBatch]:
        session, train = self._session, self._job.recipe.train
        while True:
            sequences = self._batches.sequences(session.step + 1)
            self._tokens = sum(sequence.length for sequence in sequences)
            self._records = sum(map(self._objective.count, sequences))
            # The Trainer and fleet average over micro-batches and replicas. This makes that a mean over records.
            self._trainer.loss_scale = len(sequences) / train.micro_batch_size / self._records
            self._trainer.lr_scheduler.step(session.step)
            # Seeded by the step, dropout is the same after a resume without any saved generator state.
            paddle.seed(zlib.crc32(f"{train.seed} {session.step} {session.ranks.rank}".encode()))
            yield from self._share(sequences)

    def _last_step(self) -> Step:
        shares = {"loss": self._trainer.take_loss_sum() / self._records}
        return Step(shares, self._rate(self._session.step), self._tokens)

    def _evaluate(self) -> dict[str, float] | None:
        session, classes = self._session, len(self._job.prepared["labels"])
        total, counts = 0.0, np.zeros((3, classes))
        for index in range(len(self._evaluation)):
            own = np.zeros_like(counts)
            for inputs in self._share(self._evaluation.sequences(index)):
                own += self._trainer.predict_classes(inputs).class_counts()
            loss, *summed = session.add_up([self._trainer.take_loss_sum(), *own.ravel().tolist()])
            total, counts = total + loss, counts + np.reshape(summed, counts.shape)
            if session.stopping:
                return None
        return self._objective.figures({"loss": total, "classes": counts}, int(counts[0].sum()))

    def _whole(self, weight: Weight) -> Array:
        if not hasattr(weight.parameter, "fw_storage"):
            return weight.parameter.astype("float32").numpy()
        slices: list[paddle.Tensor] = []  # Sharding stage 3 keeps a padded slice on each rank.
        dist.all_gather(slices, weight.parameter.fw_storage.astype("float32"), self._trainer.sharding_group)
        return paddle.concat(slices).numpy()[: math.prod(weight.shape)].reshape(weight.shape)

    def _export(self, checkpoint: Path) -> None:
        """Write `model/` from memory. Without shared storage, node 0 may have only a part of the checkpoint."""
        with paddle.no_grad():
            weights = {weight.name: self._whole(weight) for weight in self._trained}
        if self._session.ranks.rank:
            return
        final = self._job.recipe.run_dir / "model"
        remove_drafts(final)
        with writing(final), staged(final, replace_folder=True) as draft:
            draft.mkdir()
            write_model(draft, self._description, weights)
