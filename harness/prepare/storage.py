"""Whether the run's folder has room for its checkpoints and its model, by estimate."""

import contextlib
import math
import shutil

from harness.models.families import ModelShape
from harness.planning.memory import GIB, adapter_size
from harness.protocol.job import Job, dtype_of


def storage_warnings(job: Job, model: ModelShape, total_steps: int) -> list[str]:
    recipe = job.recipe
    assert recipe.model
    lora, halved = recipe.model.lora, not model.family.classifies and dtype_of(recipe, job.shape) != "float32"
    trained = lora.rank * sum(adapter_size(model, layer) for layer in range(model.layers)) if lora else model.parameters
    # A new checkpoint is complete before the oldest goes.
    count = min(recipe.train.keep_checkpoints + 1, math.ceil(total_steps / recipe.train.save_steps))
    count += bool(recipe.train.save_minutes) + recipe.train.keep_best
    # A float32 weight and two moments, and in mixed precision the 16-bit weight too.
    needed = count * trained * (14 if halved else 12) + model.parameters * (2 if halved else 4)
    room = shutil.disk_usage(recipe.run_dir).free
    for path in recipe.run_dir.glob("checkpoint-*/*"):
        with contextlib.suppress(OSError):
            room += path.stat().st_size
    if room >= needed:
        return []
    return [
        f"storage-low: by estimate, the model and {count} of its checkpoints take {needed / GIB:.1f} GiB"
        f"{' over all nodes' if job.shape.nnodes > 1 else ''}, and {recipe.run_dir} has room for {room / GIB:.1f}. "
        "Free some space, lower train.keep_checkpoints, or choose another output_dir."
    ]
