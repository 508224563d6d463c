"""The other tool's config. It knows which keys have been read, so that none is dropped without a word."""

import math
from pathlib import Path
from typing import Any, TypeVar

from harness.recipe.document import read_document
from harness.recipe.fields import infer_types
from netprobe.support.errors import InputError

T = TypeVar("T", int, float, bool, str)

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_ONLY_PADDLEFORMERS = "per_device_train_batch_size tensor_model_parallel_size template template_backend bf16"
_NOT_NEEDED = """
    amp_custom_black_list amp_custom_white_list amp_master_grad apply_rope_fusion buffer_size continue_training
    dataloader_num_workers disable_ckpt_quant disable_tqdm distributed_dataloader do_train eval_accumulation_steps
    eval_dataset_type fp16_opt_level fuse_attention_ffn fuse_attention_qkv fuse_linear fuse_rms_norm fuse_rope
    fuse_softmax_mask fuse_swiglu greedy_intokens load_checkpoint_format logging_steps overwrite_output_dir
    per_device_eval_batch_size pipeline_parallel_config pp_seg_method recompute_method recompute_num_layers
    recompute_use_reentrant release_grads save_checkpoint_format scale_loss sharding_parallel_config
    tensor_parallel_config train_dataset_type unified_checkpoint unified_checkpoint_config use_flash_attention
    use_fused_head_and_loss_fn use_sp_callback use_sparse_flash_attn use_sparse_head_and_loss_fn
""".split()  # noqa: SIM905
"""They choose kernels, formats or logging, and do not change what is learnt."""
_NEUTRAL: dict[str, object] = {
    "layerwise_lr_decay_bound": 1,
    "lora_plus_scale": 1,
    "pref_loss_ratio": 1,
    "virtual_pp_degree": 1,
    **dict.fromkeys(("rslora", "rslora_plus", "neftune", "normalize_logps", "reference_free", "use_fp8"), False),
    **dict.fromkeys(("offset_alpha", "label_smoothing", "attention_probs_dropout_prob", "hidden_dropout_prob"), 0),
}
"""With these values they do nothing."""
_TEMPLATE = "The model's own chat template is used; data.chat_template names another"
_ADVICE = {
    "template": _TEMPLATE,
    "template_backend": _TEMPLATE,
    "max_evaluate_steps": "An evaluation reads all of data.eval",
    "resume_from_checkpoint": "Export that checkpoint with its own tool, and set model.path to the result",
    "lora_path": "Merge that adapter with its own tool, and set model.path to the result",
    "report_to": "See train.log_to",
    **dict.fromkeys((*_NEUTRAL, "dropout_warmup_steps"), "The harness trains without it, so the result will differ"),
}
_OTHERWISE = "A Trainer argument of PaddleFormers can go into train.extra, and a model's setting into model.config"


class ForeignConfig:
    def __init__(self, path: Path) -> None:
        self._document = document = read_document(path)
        if document.problems:
            raise InputError("\n".join(document.problems))
        self.unread: dict[str, Any] = {key: value for key, value in document.values.items() if value is not None}
        if "model_name_or_path" not in self.unread:
            is_recipe = self.unread.keys() & {"model", "command"}
            fix = "It looks like a recipe already" if is_recipe else "Give a config for `erniekit train`"
            raise InputError(f"{path}: there is no model_name_or_path. {fix}")
        self.is_erniekit = "batch_size" in self.unread or not self.unread.keys() & set(_ONLY_PADDLEFORMERS.split())
        self.notes: list[str] = list(document.warnings)

    @property
    def tool(self) -> str:
        return "ERNIEKit" if self.is_erniekit else "PaddleFormers"

    def take(self, keys: str, default: T) -> T:
        """Read the first of these keys that is given, as the type of `default`. The tools have renamed many keys."""
        key = next((key for key in keys.split() if key in self.unread), None)
        if key is None:
            return default
        text, kind = self.unread.pop(key), type(default)
        value = str(text) if kind is str and isinstance(text, str) else infer_types(text)
        if kind is bool and isinstance(value, str | int):  # their YAML reader also knows these words
            words = {
                "yes": True,
                "on": True,
                "true": True,
                "1": True,
                "no": False,
                "off": False,
                "false": False,
                "0": False,
            }
            value = words.get(str(value).lower(), value)
        elif kind in (int, float) and isinstance(text, str):
            value = _number(text, whole=kind is int)
        if type(value) is not kind:
            raise self.error(key, f"should be {_KINDS[kind]}")
        return value

    def note(self, key: str, text: str) -> None:
        self.notes.append(f"{self._document.place((key,))}: {key}: {text}")

    def error(self, key: str, text: str) -> InputError:
        return InputError(f"{self._document.place((key,))}: {key}: {text}")


def _number(text: str, whole: bool) -> int | float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    if not math.isfinite(value) or (whole and not value.is_integer()):
        return None
    return int(value) if whole else value


def account_for_the_rest(config: ForeignConfig) -> None:
    """Note the keys that have no place in a recipe."""
    unneeded = []
    for key, value in config.unread.items():
        if key in _NOT_NEEDED or (key in _NEUTRAL and infer_types(value) == _NEUTRAL[key]):
            unneeded.append(key)
        else:
            config.note(key, f"is not carried over. {_ADVICE.get(key, _OTHERWISE)}")
    if unneeded:
        config.notes.append(f"left out, because they do not change what is learnt: {', '.join(unneeded)}")
