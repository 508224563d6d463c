"""What makes two jobs the same run, so that one may resume the other."""

import json
from pathlib import Path

from harness.models.config import read_shape
from harness.models.folder import model_digest
from harness.models.hub import is_hub_name
from harness.planning.checks import check_files
from harness.recipe.schema import Recipe
from netprobe.support.digests import file_digest

# Listed by exception: a new key is part of the run until someone decides that it is not.
_FREE_TO_CHANGE = {
    "model": {"hub", "engine", "attention"},
    "data": {"eval"},
    "train": {
        "micro_batch_size",
        "recompute",
        "offload_optimizer",
        "save_steps",
        "keep_checkpoints",
        "eval_steps",
        "log_to",
        "sample_prompts",
        "sample_tokens",
    },
}


def identity(recipe: Recipe) -> dict[str, str]:
    """By recipe key. Files count by content, so nodes may mount them at different paths."""
    if not recipe.model or not recipe.data:
        return {}
    check_files(recipe.model, recipe.data)
    values = {
        f"{section}.{key}": json.dumps(value, sort_keys=True, ensure_ascii=False)
        for section, free in _FREE_TO_CHANGE.items()
        for key, value in getattr(recipe, section).model_dump(mode="json", exclude=free).items()
    }
    folder = Path(recipe.model.path)
    if is_hub_name(recipe.model):
        values["model.path"] = recipe.model.path
    else:
        values["model.path"] = f"content {model_digest(folder, read_shape(folder, recipe.model.config).engine)}"
    values["data.train"] = ", ".join(
        f"content {file_digest(file.path)}" + (f" x {file.weight:g}" if file.weight != 1 else "")
        for file in recipe.data.train
    )
    if recipe.data.chat_template:
        values["data.chat_template"] = f"content {file_digest(recipe.data.chat_template)}"
    if recipe.train.max_steps:
        values["train.epochs"] = "null"
    return values
