"""Resume a run that an earlier release began.

Its files are read as any run's are. It keeps its number of steps, its classes, and the defaults that it began with.
"""

import contextlib
from dataclasses import dataclass, field

from harness.checkpoints.folder import DamagedCheckpoint, checkpoint_dir, saved_steps
from harness.checkpoints.origin import known_state, newest_manifest
from harness.planning.same_run import identity
from harness.prepare.other_run import classes_of
from harness.prepare.prepared_data import Tokenised
from harness.recipe.schema import Recipe
from harness.runfolder import migrations
from harness.runfolder.paths import RunFolder
from harness.runfolder.state import RunState


@dataclass(frozen=True)
class EarlierRun:
    state: RunState
    classes: list[str] = field(default_factory=list)

    def notices(self, recipe: Recipe, files: list[Tokenised], total_steps: int) -> list[str]:
        """Say if the data may read differently now. The next attempt rewrites `run.json`, so this is said once."""
        state = self.state
        may_differ = state.version < migrations.FORMAT and (
            migrations.lacked_eos(state.began_in_format)
            or total_steps != state.total_steps
            # The readers warn wherever they had to guess or to choose.
            or any(file.summary["warnings"] for file in files)
            or state.identity != identity(recipe)
        )
        if not may_differ:
            return []
        return [
            f"An earlier release began this run (format {state.began_in_format}). It goes on with today's reading of "
            "its data, which may differ: see --dry-run. To train all steps on that reading, use a new output_dir."
        ]


def find_earlier_run(folder: RunFolder) -> EarlierRun | None:
    """A run without a checkpoint starts from its first step, so it counts as a new run."""
    state = known_state(folder) if saved_steps(folder.root) else None
    if not state or state.began_in_format == migrations.FORMAT:
        return None
    if manifest := newest_manifest(folder.root):
        with contextlib.suppress(DamagedCheckpoint):  # the choice of the checkpoint reports it
            return EarlierRun(state, classes_of(checkpoint_dir(folder.root, manifest.step), manifest))
    return EarlierRun(state)
