"""Turn a checkpoint into a model folder, without Paddle."""

import importlib.util
from pathlib import Path

from harness.checkpoints.folder import Manifest, checkpoint_dir, saved_steps
from netprobe.support.errors import DamagedError, InputError
from netprobe.support.files import staged


def export(run_dir: Path, out_dir: Path, step: int | None = None, base: Path | None = None) -> int:
    """Write a checkpoint, by default the newest complete one, as a model folder. Returns its step.

    `base` is the model that the run started from, if it has moved since.
    """
    run_dir, out_dir = Path(run_dir), Path(out_dir).absolute()
    if out_dir.exists() and (not out_dir.is_dir() or any(out_dir.iterdir())):
        raise InputError(f"{out_dir} exists and is not an empty folder; choose another")
    checkpoint, manifest = _choose(run_dir, step)
    if not importlib.util.find_spec(manifest.engine):
        raise InputError(
            f"exporting this run needs the {manifest.engine} extra: in the checkout, pip install '.[{manifest.engine}]'"
        )
    try:
        out_dir.parent.mkdir(parents=True, exist_ok=True)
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
    except DamagedError as error:
        raise InputError(f"{checkpoint} is damaged: {error}; export another step") from None
    return manifest.step


def _choose(run_dir: Path, step: int | None) -> tuple[Path, Manifest]:
    steps = saved_steps(run_dir)
    if not steps:
        raise InputError(f"{run_dir} holds no checkpoint; give the run's output_dir")
    if step is not None and step not in steps:
        raise InputError(f"{run_dir} has no checkpoint-{step}; it has steps {', '.join(map(str, steps))}")
    problems = []
    for candidate in reversed(steps) if step is None else [step]:
        folder = checkpoint_dir(run_dir, candidate)
        try:
            manifest = Manifest.read(folder)
        except DamagedError as error:
            problems.append(f"{folder.name}: {error}")
            continue
        faults = manifest.faults(folder)
        # One node's files can hold the whole model. If they do not, reading them says what to collect.
        if not faults or (manifest.per_node and len(faults) < manifest.layout["nnodes"]):
            return folder, manifest
        problems.append(f"{folder.name}: {next(iter(faults.values()))}")
    raise InputError(f"{run_dir} has no complete checkpoint to export ({'; '.join(problems)})")
