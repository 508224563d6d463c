"""Save a checkpoint so that it appears complete or not at all, even if a rank dies."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.checkpoints import folder as folders
from harness.checkpoints.folder import Manifest, SavedFile
from harness.protocol.events import Checkpoint, Phase, emit
from harness.protocol.job import Job
from harness.training.failure import writing
from harness.training.ranks import Ranks
from netprobe.support.files import publish


class CheckpointSaver:
    """Saves checkpoints and removes old ones. Each manifest gets `details`, which export needs."""

    def __init__(self, job: Job, ranks: Ranks, details: dict[str, Any]) -> None:
        self._job, self._ranks, self._details = job, ranks, details
        self._run_dir = job.recipe.run_dir
        self._saved_step = job.resume_step

    def save(self, step: int, write: Callable[[Path], list[Path]]) -> Path:
        """Save this step, and return its folder. All ranks call this together.

        `write` puts this rank's files into a folder, flushes them, and returns their paths.
        """
        final = folders.checkpoint_dir(self._run_dir, step)
        if step == self._saved_step:
            return final
        emit(Phase("save"))
        save_id = self._ranks.meet(os.urandom(8).hex() if self._ranks.rank == 0 else None)[0]
        partial = folders.partial_dir(self._run_dir, step, save_id)
        try:
            with writing(final):
                self._commit(step, save_id, write, partial, final)
        except Exception:
            # A full disk would also keep the agent from recording the failure.
            for path in partial.glob(f"*-{self._ranks.rank}.*"):
                path.unlink(missing_ok=True)
            raise
        self._saved_step = step
        emit(Checkpoint(step))
        if self._ranks.keeps_disk:
            folders.prune(self._run_dir, step, self._job.recipe.train.keep_checkpoints, self._ranks.node)
        self._ranks.meet()
        return final

    def _commit(self, step: int, save_id: str, write: Callable[[Path], list[Path]], partial: Path, final: Path) -> None:
        ranks = self._ranks
        if ranks.keeps_disk:
            folders.remove_partial(self._run_dir)
            # A folder of this step is one that the job could not resume from.
            folders.remove(self._run_dir, step)
        ranks.meet()
        partial.mkdir(parents=True, exist_ok=True)
        sizes = ranks.meet({path.name: path.stat().st_size for path in write(partial)})
        if ranks.keeps_disk:
            files = [
                SavedFile(name, size, ranks.node_of(rank))
                for rank, own in enumerate(sizes)
                for name, size in own.items()
            ]
            layout, per_node = folders.layout_of(self._job), not self._job.shared_storage
            Manifest(step, save_id, layout, per_node, files, self._job.prepared["engine"], self._details).write(partial)
        ranks.meet()
        if ranks.keeps_disk:
            try:
                publish(partial, final)
            except FileNotFoundError:
                # Some nodes can share a disk although not all do, and another was first.
                if not final.is_dir():
                    raise
        ranks.meet()
