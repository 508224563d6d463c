"""A recipe as PaddleNLP's Trainer arguments, and what this engine refuses. Imports no Paddle."""

import math
from typing import Any

from harness.models.families.arguments import RECIPE_KEYS, common_arguments
from harness.models.families.family import Config
from harness.protocol.job import Shape
from harness.recipe.schema import Recipe
from harness.recipe.training import Train

_OWN_KEYS = RECIPE_KEYS | {
    "learning_rate": "train.learning_rate",
    "lr_scheduler_type": "train.lr_schedule",
    "warmup_steps": "train.warmup_steps",
    "warmup_ratio": "train.warmup_ratio",
    "recompute": "train.recompute",
    "sharding_parallel_degree": "parallel.sharding",
    "save_strategy": "train.save_steps",
    "save_steps": "train.save_steps",
    "save_total_limit": "train.keep_checkpoints",
}
# They would go round the harness's batches, reports or checkpoints.
_UNSUPPORTED = {
    "optim",
    "offload_optim",
    "resume_from_checkpoint",
    "unified_checkpoint",
    "load_best_model_at_end",
    "logging_strategy",
    "logging_steps",
    "skip_data_intervals",
    "sharding_parallel_config",
    "tensor_parallel_degree",
    "pipeline_parallel_degree",
    "enable_auto_parallel",
}


def problems(recipe: Recipe, shape: Shape, config: Config) -> list[str]:
    assert recipe.model and recipe.data
    model, train = recipe.model, recipe.train
    only_for_chat = {
        "model.lora": model.lora,
        "model.attention": model.attention not in ("auto", "eager"),
        "data.chat_template": recipe.data.chat_template,
        "train.objective": train.objective != Train().objective,
        "train.dpo": train.dpo != Train().dpo,
        "train.sample_prompts": train.sample_prompts,
        "train.offload_optimizer": train.offload_optimizer,
        "parallel.sequence_parallel": recipe.parallel.sequence_parallel,
        "parallel.pp_layers": recipe.parallel.pp_layers,
    }
    problems = [f"{key}: only chat models have this; leave it out" for key, used in only_for_chat.items() if used]
    problems += [f"train.extra.{key}: set {_OWN_KEYS[key]} instead" for key in train.extra if key in _OWN_KEYS]
    problems += [f"train.extra.{key}: it is not supported; leave it out" for key in train.extra if key in _UNSUPPORTED]
    problems += [f"model.config.{key}: set data.labels instead" for key in model.config if "label" in key]
    return problems


def warnings(recipe: Recipe, shape: Shape, config: Config) -> list[str]:
    if shape.device == "xpu":
        return [
            "training has been tested on CPU only, never on a P800. Run --smoke first, then compare a few steps with "
            "model.dtype=float32"
        ]
    return []


def trainer_arguments(recipe: Recipe, shape: Shape, total_steps: int) -> dict[str, Any]:
    return {
        **common_arguments(recipe, shape, total_steps),
        "sharding_parallel_degree": recipe.parallel.sharding if recipe.parallel.sharding > 1 else -1,
        "recompute": recipe.train.recompute,
        # These models are small enough to keep their weights in float32.
        "fp16_opt_level": "O1",
        "ddp_find_unused_parameters": False,
        "disable_tqdm": True,
        **recipe.train.extra,
    }


def learning_rate(train: Train, total_steps: int, done: int) -> float:
    """Return the learning rate after `done` steps. PaddleNLP's own schedules have no minimum rate."""
    if done < (warmup := train.warmup_of(total_steps)):
        return train.learning_rate * done / warmup
    progress = (done - warmup) / max(total_steps - warmup, 1)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return train.min_learning_rate + (train.learning_rate - train.min_learning_rate) * left[train.lr_schedule]
