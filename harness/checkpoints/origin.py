"""What the newest checkpoint knows of its run: enough to replace a lost `run.json`, and to notice a changed base."""

import contextlib
from pathlib import Path

from harness.checkpoints.folder import Manifest, checkpoint_dir, saved_steps
from harness.models.folder import file_digests
from harness.runfolder.paths import DamagedRecord, RunFolder
from harness.runfolder.state import RunState, read_state
from netprobe.support.errors import DamagedError, InputError


def newest_manifest(run_dir: Path) -> Manifest | None:
    for step in reversed(saved_steps(run_dir)):
        with contextlib.suppress(DamagedError):
            return Manifest.read(checkpoint_dir(run_dir, step))
    return None


def known_state(folder: RunFolder) -> RunState | None:
    """Read `run.json`. If it is missing or damaged, rebuild what a resume needs from a checkpoint."""
    damage = None
    try:
        if state := read_state(folder):
            return state
    except DamagedRecord as error:
        damage = error
    manifest = newest_manifest(folder.root)
    if manifest and manifest.identity:
        return RunState(
            version=manifest.version,
            name=folder.root.absolute().name,
            identity=manifest.identity,
            state="stopped",
            shared_storage=not manifest.per_node,
            nnodes=manifest.layout["nnodes"],
            nproc_per_node=manifest.layout["nproc_per_node"],
            total_steps=manifest.total_steps,
            began_in_format=manifest.began_in_format,
            inputs=manifest.inputs,
        )
    if manifest:
        raise InputError(
            f"{folder.state} is {'damaged' if damage else 'missing'}, and checkpoints of format 1 do not say which run "
            "they belong to. Nothing was changed. Restore that file, or set output_dir to a new folder. "
            "`python -m harness export` still turns them into a model."
        )
    if damage and (folder.holds_results() or folder.state.stat().st_size):
        raise damage
    return None


def identity_of(checkpoint: Path, manifest: Manifest) -> dict[str, str]:
    """A checkpoint of format 1 has none of its own."""
    state = (
        None
        if manifest.identity or not RunFolder(checkpoint.parent).state.exists()
        else known_state(RunFolder(checkpoint.parent))
    )
    return state.identity if state else manifest.identity


def refuse_changed_base(manifest: Manifest | None, model_dir: Path) -> None:
    """An adapter is worth nothing on other weights. This check is quick; the ranks check every tensor as they load."""
    if not manifest or not (before := manifest.details.base_files):
        return
    now = file_digests(model_dir)
    for name in before | now:
        if before.get(name) != now.get(name):
            raise InputError(
                f"{model_dir / name} has changed since this LoRA run began, so this is not the model that this run "
                "started from. Nothing was changed. Restore that file, or train again in a new output_dir."
            )
