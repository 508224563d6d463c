"""A recipe as PaddleNLP's Trainer arguments, and what this engine refuses. Imports no Paddle."""

import math
from typing import Any

from harness.job import Shape
from harness.recipe.schema import Recipe
from harness.recipe.training import Train
from netprobe.errors import InputError

_OWN_KEYS = {
    "output_dir": "output_dir",
    "device": "cluster.device",
    "seed": "train.seed",
    "max_steps": "train.max_steps",
    "num_train_epochs": "train.epochs",
    "per_device_train_batch_size": "train.micro_batch_size",
    "gradient_accumulation_steps": "train.global_batch_size",
    "learning_rate": "train.learning_rate",
    "lr_scheduler_type": "train.lr_schedule",
    "warmup_steps": "train.warmup_steps",
    "warmup_ratio": "train.warmup_steps",
    "max_grad_norm": "train.max_grad_norm",
    "recompute": "train.recompute",
    "sharding": "parallel.sharding_stage",
    "sharding_parallel_degree": "parallel.sharding",
    "bf16": "model.dtype",
    "fp16": "model.dtype",
    "do_eval": "data.eval",
    "evaluation_strategy": "train.eval_steps",
    "eval_steps": "train.eval_steps",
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


def dtype_of(recipe: Recipe, shape: Shape) -> str:
    assert recipe.model
    automatic = "bfloat16" if shape.device == "xpu" else "float32"
    return automatic if recipe.model.dtype == "auto" else recipe.model.dtype


def check(recipe: Recipe, shape: Shape) -> list[str]:
    """Raises all that is wrong at once, and returns warnings."""
    assert recipe.model and recipe.data
    model, train = recipe.model, recipe.train
    only_for_chat = {
        "model.lora": model.lora,
        "model.attention": model.attention not in ("auto", "eager"),
        "data.chat_template": recipe.data.chat_template,
        "train.sample_prompts": train.sample_prompts,
        "train.offload_optimizer": train.offload_optimizer,
        "parallel.sequence_parallel": recipe.parallel.sequence_parallel,
        "parallel.pp_layers": recipe.parallel.pp_layers,
    }
    problems = [f"{key}: this is for ERNIE 4.5 only; leave it out" for key, used in only_for_chat.items() if used]
    problems += [f"train.extra.{key}: set {_OWN_KEYS[key]} instead" for key in train.extra if key in _OWN_KEYS]
    problems += [f"train.extra.{key}: it is not supported; leave it out" for key in train.extra if key in _UNSUPPORTED]
    problems += [f"model.config.{key}: set data.labels instead" for key in model.config if "label" in key]
    if shape.device == "cpu" and dtype_of(recipe, shape) != "float32":
        problems.append(f"model.dtype: Paddle cannot train in {model.dtype} on CPU; use auto or float32")
    if train.min_learning_rate > train.learning_rate:
        problems.append(f"train.min_learning_rate: it is above train.learning_rate ({train.learning_rate})")
    if problems:
        raise InputError("\n".join(problems))
    if shape.device == "xpu":
        return [
            "training has been tested on CPU only, never on a P800. Run --smoke first, then compare a few steps with "
            "model.dtype=float32"
        ]
    return []


def trainer_arguments(recipe: Recipe, shape: Shape, total_steps: int) -> dict[str, Any]:
    parallel, train, dtype = recipe.parallel, recipe.train, dtype_of(recipe, shape)
    sharded = parallel.sharding > 1
    return {
        "output_dir": str(recipe.run_dir),
        "device": shape.device,
        "do_train": True,
        "seed": train.seed,
        "max_steps": total_steps,
        "per_device_train_batch_size": train.micro_batch_size,
        "gradient_accumulation_steps": train.global_batch_size // (shape.world_size * train.micro_batch_size),
        "learning_rate": train.learning_rate,
        "weight_decay": train.weight_decay,
        "adam_beta1": train.adam_beta1,
        "adam_beta2": train.adam_beta2,
        "adam_epsilon": train.adam_epsilon,
        "sharding": f"stage{parallel.sharding_stage}" if sharded else "",
        "sharding_parallel_degree": parallel.sharding if sharded else -1,
        "recompute": train.recompute,
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
        # These models are small enough to keep their weights in float32.
        "fp16_opt_level": "O1",
        "ddp_find_unused_parameters": False,
        "report_to": train.log_to,
        "logging_dir": str(recipe.run_dir / train.log_to),
        "disable_tqdm": True,
        # The harness clips, reports and saves.
        "max_grad_norm": 0.0,
        "logging_strategy": "no",
        "save_strategy": "no",
        **train.extra,
    }


def learning_rate(train: Train, total_steps: int, done: int) -> float:
    """For the step after `done` steps. PaddleNLP's own schedules have no floor."""
    if done < train.warmup_steps:
        return train.learning_rate * done / train.warmup_steps
    progress = (done - train.warmup_steps) / max(total_steps - train.warmup_steps, 1)
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return train.min_learning_rate + (train.learning_rate - train.min_learning_rate) * left[train.lr_schedule]
