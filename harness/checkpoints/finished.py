"""Whether a run that has ended well still has work left: steps that early stopping spared it, or its export."""

from dataclasses import dataclass

from harness.checkpoints.folder import saved_steps
from harness.checkpoints.model_record import find_damage
from harness.recipe.training import Train
from harness.runfolder.paths import RunFolder
from harness.runfolder.state import RunState
from harness.runfolder.timeline import read_timeline
from netprobe.support.errors import InputError


@dataclass(frozen=True)
class WorkLeft:
    reason: str
    keeps_damaged_model: bool = False
    """`model/` holds something else than the run wrote, which may be its owner's work."""


def work_left(folder: RunFolder, state: RunState, train: Train) -> WorkLeft | None:
    """Raise InputError if that work would mean to train from the first step again, over a model that is there."""
    has_files = folder.model.is_dir() and any(folder.model.iterdir())
    if not has_files:
        return WorkLeft(f"{folder.model} is empty or gone, so it is made again")
    if fault := find_damage(folder.model):
        left = WorkLeft(f"model-damaged: {folder.model} is not what the run wrote: {fault}", keeps_damaged_model=True)
    elif _has_more_patience(state, train) and (last := _last_step(folder)) < (state.total_steps or 0):
        left = WorkLeft(f"the run ended early at step {last}, and train.early_stopping now lets it go on")
    else:
        return None
    if not saved_steps(folder.root):
        raise InputError(
            f"{left.reason}. But {folder.root} has no checkpoint any more. Nothing was changed. Restore one, or train "
            "again in a new output_dir."
        )
    return left


def _has_more_patience(state: RunState, train: Train) -> bool:
    before = state.recipe.get("train", {}).get("early_stopping")
    return bool(before) and (not train.early_stopping or train.early_stopping > before)


def _last_step(folder: RunFolder) -> int:
    saves = [entry.step or 0 for entry in read_timeline(folder.timeline) if entry.event == "checkpoint"]
    return max([*saved_steps(folder.root), *saves[-1:]], default=0)
