"""Turn a checkpoint into a model folder, without Paddle."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

from harness.checkpoints.folder import DamagedCheckpoint, checkpoint_dir, read_complete, saved_steps
from netprobe.support.errors import InputError
from netprobe.support.files import remove_drafts, staged


def export(
    run_dir: Path,
    out_dir: Path,
    step: int | None = None,
    base: Path | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> int:
    """Write a checkpoint, by default the newest sound one, as a model folder. Returns its step.

    `base` is the model that the run started from, if it has moved since.
    """
    run_dir, out_dir = Path(run_dir), Path(out_dir).absolute()
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise InputError(f"{out_dir} exists and is not an empty folder; choose another")
    faults = []
    for candidate in _candidates(run_dir, step):
        try:
            _write(checkpoint_dir(run_dir, candidate), out_dir, base)
        except DamagedCheckpoint as fault:
            faults.append(str(fault))
            continue
        for text in faults:
            warn(f"checkpoint-damaged: {text}")
        return candidate
    raise InputError(f"checkpoint-damaged: {run_dir} has no complete checkpoint to export ({'; '.join(faults)})")


def _candidates(run_dir: Path, step: int | None) -> list[int]:
    steps = saved_steps(run_dir)
    if not steps:
        raise InputError(f"{run_dir} holds no checkpoint; give the run's output_dir")
    if step is not None and step not in steps:
        raise InputError(f"{run_dir} has no checkpoint-{step}; it has steps {', '.join(map(str, steps))}")
    return steps[::-1] if step is None else [step]


def _write(checkpoint: Path, out_dir: Path, base: Path | None) -> None:
    manifest = read_complete(checkpoint)
    if not importlib.util.find_spec(manifest.engine):
        raise InputError(
            f"exporting this run needs the {manifest.engine} extra: in the checkout, pip install '.[{manifest.engine}]'"
        )
    try:
        out_dir.parent.mkdir(parents=True, exist_ok=True)
        remove_drafts(out_dir)
        with staged(out_dir) as draft:
            draft.mkdir()
            # Imported here, because NumPy comes with the engine's extra.
            if manifest.engine == "paddlenlp":
                from harness.checkpoints.export.classifier import export_checkpoint

                export_checkpoint(checkpoint, draft)
            else:
                from harness.checkpoints.export.model_folder import ModelWriter

                ModelWriter(checkpoint, manifest, base).write(draft)
    except OSError as error:
        raise InputError(f"cannot export to {out_dir}: {error}") from None
