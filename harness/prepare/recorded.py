"""What a run has recorded of its model and its tokens. A job that goes on with that run must find the same."""

import contextlib
from pathlib import Path

from harness.checkpoints.folder import MANIFEST, Manifest, checkpoint_dir
from harness.checkpoints.origin import identity_of, known_state, newest_manifest
from harness.planning.same_run import model_identity
from harness.protocol.job import Job
from harness.protocol.prepared import Inputs
from harness.recipe.training import Model
from harness.runfolder.paths import RunFolder
from netprobe.support.errors import DamagedError, InputError


def recorded_inputs(job: Job) -> Inputs:
    """Return those of the job's own run, or else of the run that it continues, if that has the same `model.path`."""
    recipe = job.recipe
    assert recipe.model
    found = _of_run(recipe.run_dir.parent if job.task else recipe.run_dir)
    if not found and recipe.train.continue_from and not job.task:
        found = _of_run(Path(recipe.train.continue_from))
    if not found or found[1] == Inputs():
        return Inputs()
    identity, inputs = found
    # A hub's name may stand where the run had a folder, or the other way round. Then only DPO's reference still holds.
    is_same = identity.get("model.path") == model_identity(recipe.model, job.identity)
    return inputs if is_same else Inputs(reference=inputs.reference)


def _of_run(path: Path) -> tuple[dict[str, str], Inputs] | None:
    """`path` is a run's folder, or a checkpoint."""
    if (path / MANIFEST).exists():
        with contextlib.suppress(DamagedError):  # `find_start` reports it
            own = Manifest.read(path)
            return identity_of(path, own), own.inputs
    elif manifest := newest_manifest(path):
        return identity_of(checkpoint_dir(path, manifest.step), manifest), manifest.inputs
    elif RunFolder(path).holds_results() and (state := known_state(RunFolder(path))):
        return state.identity, state.inputs
    return None


def refuse_other_files(model: Model, folder: Path, recorded: Inputs, found: str) -> None:
    if recorded.model not in ("", found):
        raise InputError(
            f"model.path: {folder} is not the model that this run started from: {model.path} has changed since. "
            "Nothing was changed. Copy that folder from a node that has the earlier files, or train again in a new "
            "output_dir."
        )


def refuse_other_tokens(run_dir: Path, found: str) -> None:
    manifest = newest_manifest(run_dir)
    if manifest and manifest.inputs.tokens not in ("", found):
        raise InputError(
            f"data.train now gives other tokens than checkpoint-{manifest.step} in {run_dir} was trained on. Nothing "
            "was changed. Go back to that run's data, tokenizer and versions of the libraries. To go on with the new "
            f"tokens, set train.continue_from={run_dir} and a new output_dir."
        )
