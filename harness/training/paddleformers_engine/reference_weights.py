"""Load the weights that DPO began with, where those are another run's and not the starting model's."""

from pathlib import Path

from harness.checkpoints.export.model_folder import ModelWriter
from harness.checkpoints.folder import DamagedCheckpoint, Manifest
from harness.protocol.job import Job
from harness.runfolder.paths import RunFolder
from harness.training.ranks import Ranks
from harness.training.state import TrainingState, Weight
from netprobe.support.errors import DamagedError, InputError


def load_reference(job: Job, trained: list[Weight], ranks: Ranks) -> None:
    """Call this when the model has the starting model's weights, and before fleet wraps it."""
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
            TrainingState(trained, ranks, folder).restore_weights()
    except (DamagedError, DamagedCheckpoint) as error:
        raise InputError(
            f"{folder} should hold the weights that DPO began with, and cannot be used ({error}). Remove that folder, "
            "and run the training's command again with its train.continue_from in place: they are copied from there."
        ) from None
