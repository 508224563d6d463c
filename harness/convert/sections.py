"""Build each section of the recipe from the config. Where a key is absent, the other tool's default is carried over."""

import math
import os
from typing import Any

from harness.convert.config import ForeignConfig

Values = dict[str, Any]

_HUBS = ("huggingface", "modelscope", "aistudio")
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_SAME_NAMES = {
    "learning_rate": 5e-5,
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
}
_NOT_TRAINED = "is not built in. docs/guides/training.md lists what is; the rest needs your own script, as `command`"


def model_section(config: ForeignConfig) -> Values:
    model: Values = {"path": config.take("model_name_or_path", "")}
    if (hub := config.take("download_hub", "").lower()) in _HUBS:
        model["hub"] = hub
    elif hub:
        config.note("download_hub", f"{hub} is not carried over; see model.hub")
    method = config.take("fine_tuning", "lora").lower()
    if method not in ("lora", "full"):
        raise config.error("fine_tuning", f"{method} {_NOT_TRAINED}")
    rank, alpha = config.take("lora_rank", 8), config.take("lora_alpha", -1.0)
    if config.take("lora", False) or method == "lora":
        model["lora"] = {"rank": rank, "alpha": 2 * rank}
        if alpha not in (-1, 2 * rank):
            model["lora"]["alpha"] = alpha
            config.note("lora_alpha", "is carried over, but PaddleFormers 1.2 ignores it and uses twice the rank")
    compute_type = config.take("compute_type", "bf16").lower()
    config.take("bf16", False)  # `auto` is bfloat16 on cards
    if config.take("fp16", False) or compute_type == "fp16":
        model["dtype"] = "float16"
    elif compute_type in ("fp32", "float32"):
        model["dtype"] = "float32"
    elif compute_type != "bf16":
        config.note(
            "compute_type", f"{compute_type} is not carried over. The job uses bfloat16, which needs more memory"
        )
    for key in ("attn_impl", "_attn_implementation"):
        if (attention := config.take(key, "flashmask")) in ("eager", "sdpa"):  # `auto` is flashmask on cards
            model["attention"] = attention
        elif attention != "flashmask":
            config.note(key, f"{attention} is not carried over; see model.attention")
    return model


def data_section(config: ForeignConfig, evaluates: bool) -> Values:
    paths = _paths(config, "train_dataset_path")
    if not paths:
        raise config.error("train_dataset_path", "is required")
    data: Values = {"train": _weighted(config, paths)}
    if (evaluation := _paths(config, "eval_dataset_path")) and evaluates:
        data["eval"] = evaluation[0] if len(evaluation) == 1 else evaluation
    elif evaluation:
        config.note("eval_dataset_path", "is left out, because do_eval is not true")
    if len(set(config.take("eval_dataset_prob", "1").replace(" ", "").split(","))) > 1:
        config.note("eval_dataset_prob", "is not carried over: an evaluation reads each record once")
    return data | {
        "max_length": config.take("max_seq_len", 4096),
        "packing": config.take("packing", config.is_erniekit),
        "shuffle": config.take("random_shuffle", True),
    }


def _paths(config: ForeignConfig, key: str) -> list[str]:
    paths = [path.strip() for path in config.take(key, "").split(",") if path.strip()]
    if any("#" in path for path in paths):
        config.note(key, "the number of samples after # is not carried over; give that file a `weight`")
    return [path.partition("#")[0] for path in paths]


def _weighted(config: ForeignConfig, paths: list[str]) -> Any:
    """The tools draw each file with a probability. A recipe says how often an epoch holds each of a file's records."""
    strategy = config.take("mix_strategy", "random" if config.is_erniekit else "concat")
    try:
        shares = [float(share) for share in config.take("train_dataset_prob", ",".join("1" * len(paths))).split(",")]
    except ValueError:
        shares = []
    if len(shares) != len(paths) or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise config.error("train_dataset_prob", f"should be {len(paths)} numbers with commas, one for each file")
    if len(paths) == 1 or strategy == "concat":
        return paths[0] if len(paths) == 1 else paths
    counts = [_count_records(path) for path in paths]
    if not all(counts):
        absent = paths[counts.index(0)]
        formula = "its probability x the records of all files / its own records"
        config.note(
            "train_dataset_prob", f"is not carried over, as {absent} is not here. A file's `weight` is {formula}"
        )
        return paths
    weights = (share / sum(shares) * sum(counts) / count for share, count in zip(shares, counts, strict=True))
    return [{"path": path, "weight": float(f"{w:.4g}")} for path, w in zip(paths, weights, strict=True) if w]


def _count_records(path: str) -> int:
    """Both tools' own format is JSON lines."""
    if not (path.endswith(".jsonl") and os.path.isfile(path) and os.access(path, os.R_OK)):
        return 0
    with open(path, "rb") as file:
        return sum(not line.isspace() for line in file)


def train_section(config: ForeignConfig, evaluates: bool) -> Values:
    train = _objective(config)
    epochs, steps = config.take("num_train_epochs", 1.0), config.take("max_steps", -1)
    train |= {"max_steps": steps} if steps > 0 else {"epochs": epochs}
    if (samples := config.take("num_samples_each_epoch", 0)) and steps <= 0:
        config.note("num_samples_each_epoch", f"an epoch is now one pass over the files, and not {samples:,} draws")
    train |= {key: config.take(key, default) for key, default in _SAME_NAMES.items()}
    train |= _schedule(config) | {"seed": config.take("seed", 42)}
    granularity = config.take("recompute_granularity", "")
    train["recompute"] = config.take("recompute", bool(granularity))
    if train["recompute"] and granularity not in ("", "full"):
        config.note("recompute_granularity", "whole layers are recomputed, which is slower and needs less memory")
    train["offload_optimizer"] = config.take("offload_optim", False) | config.take(
        "tensorwise_offload_optimizer", False
    )
    train |= _every(config, "save_steps", "save_strategy", "steps")
    every_evaluation = _every(config, "eval_steps", "evaluation_strategy", "steps")
    train |= every_evaluation if evaluates else {}
    if (kept := config.take("save_total_limit", 0)) > 0:
        train["keep_checkpoints"] = kept
    if config.take("logging_dir", ""):
        train["log_to"] = "visualdl"
        config.note("logging_dir", "VisualDL's files are in output_dir/visualdl")
    return train


def _objective(config: ForeignConfig) -> Values:
    stage = config.take("stage", "SFT").lower()
    if stage == "sft":
        return {}
    if stage != "dpo":
        raise config.error(
            "stage", f"only SFT and DPO are converted. Start {stage.upper()} from `python -m harness init`"
        )
    loss, beta = config.take("loss_type", "sigmoid"), config.take("beta", 0.1)
    dpo: Values = {"loss": loss, "beta": beta, "sft_weight": config.take("sft_loss_ratio", 0.0)}
    if loss == "orpo":  # theirs is the SFT loss plus this share of the odds ratio, whatever the other keys say
        dpo |= {"beta": config.take("pref_loss_ratio", 1.0), "sft_weight": 0.0}
    elif loss == "simpo":
        dpo["simpo_gamma"] = config.take("simpo_gamma", 0.5)
    elif loss not in ("sigmoid", "ipo"):
        raise config.error("loss_type", f"{loss} {_NOT_TRAINED}")
    if loss in ("simpo", "orpo"):
        config.take("reference_free", True)
    if loss != "sigmoid":
        config.take("normalize_logps", True)
        config.note("loss_type", f"{loss} divides by each reply's length here; docs/guides/training.md has the formula")
    return {"objective": "dpo", "dpo": dpo}


def _schedule(config: ForeignConfig) -> Values:
    kind, floor = config.take("lr_scheduler_type", "linear"), config.take("min_lr", 0.0)
    steps, ratio = config.take("warmup_steps", 0), config.take("warmup_ratio", 0.0)
    if kind not in _SCHEDULES:
        config.note("lr_scheduler_type", f"{kind} is not carried over. The schedule is linear")
    schedule: Values = {"lr_schedule": _SCHEDULES.get(kind, "linear")}
    if kind == "cosine":
        schedule["min_learning_rate"] = floor
    elif floor:
        config.note("min_lr", f"is left out, because {config.tool} uses it only in the cosine schedule")
    if kind == "constant" and (steps or ratio):
        config.note("lr_scheduler_type", f"the warm-up is left out, because {config.tool}'s `constant` has none")
    elif steps or ratio:
        schedule |= {"warmup_steps": steps} if steps else {"warmup_ratio": ratio}
    return schedule


def _every(config: ForeignConfig, key: str, strategy_key: str, default: str) -> Values:
    steps, strategy = config.take(key, 0), config.take(strategy_key, default).lower()
    if strategy != "steps":
        config.note(strategy_key, f"`{strategy}` is not carried over. The harness counts steps: see train.{key}")
    return {key: steps} if steps > 0 and strategy != "no" else {}
