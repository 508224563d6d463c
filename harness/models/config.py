"""A model's shape, from its config.json or, for a published model that is not here yet, from a table."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from harness.models.headers import weight_names
from netprobe.support.errors import InputError

Engine = Literal["paddleformers", "paddlenlp"]
_ENGINES: dict[str, Engine] = {"ernie4_5": "paddleformers", "ernie4_5_moe": "paddleformers", "ernie": "paddlenlp"}
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
_ERNIE_4_5 = {"vocab_size": 103424, "max_position_embeddings": 131072, "head_dim": 128}
_ERNIE_3 = {"model_type": "ernie", "vocab_size": 40000, "max_position_embeddings": 2048}


def _sizes(*values: int) -> dict[str, Any]:
    return dict(zip(_SIZES, values, strict=True))


def _experts(top: int, shared: int, width: int, first: int) -> dict[str, Any]:
    return {
        "model_type": "ernie4_5_moe",
        "moe_num_experts": 64,
        "moe_k": top,
        "moe_num_shared_experts": shared,
        "moe_intermediate_size": width,
        "moe_layer_start_index": first,
    }


_PUBLISHED: dict[str, dict[str, Any]] = {
    "ernie-4.5-0.3b": {"model_type": "ernie4_5", **_ERNIE_4_5, **_sizes(18, 1024, 16, 2, 3072)},
    "ernie-4.5-21b-a3b": {**_ERNIE_4_5, **_sizes(28, 2560, 20, 4, 12288), **_experts(6, 2, 1536, 1)},
    "ernie-4.5-300b-a47b": {
        **_ERNIE_4_5,
        **_sizes(54, 8192, 64, 8, 28672),
        **_experts(8, 0, 3584, 3),
        "tie_word_embeddings": False,
    },
    "ernie-3.0-base-zh": {**_ERNIE_3, **_sizes(12, 768, 12, 12, 3072)},
    "ernie-3.0-medium-zh": {**_ERNIE_3, **_sizes(6, 768, 12, 12, 3072)},
}


@dataclass(frozen=True)
class ModelShape:
    engine: Engine
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocabulary: int
    positions: int
    tied: bool
    experts: int = 0
    active_experts: int = 0
    shared_experts: int = 0
    expert_ffn: int = 0
    expert_layers: frozenset[int] = frozenset()
    labels: list[str] = field(default_factory=list)
    """The classes of a model that is finetuned already."""
    config: dict[str, Any] = field(default_factory=dict)
    """config.json as it was read, without the recipe's overrides. Empty for a model that is not here."""

    def layer_parameters(self, layer: int) -> int:
        attention = 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)
        if layer in self.expert_layers:
            return attention + self.hidden * (3 * self.expert_ffn * (self.experts + self.shared_experts) + self.experts)
        return attention + (2 if self.engine == "paddlenlp" else 3) * self.hidden * self.ffn

    @property
    def parameters(self) -> int:
        """The number of parameters, without norms and biases."""
        embeddings = (1 if self.tied else 2) * self.vocabulary * self.hidden
        return embeddings + sum(map(self.layer_parameters, range(self.layers)))


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Repair it, or fetch it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: must hold a JSON object. Fetch it again.")
    return value


def config_file(folder: Path) -> Path:
    """Return the path of the config. Before its release 2.5, PaddleNLP named it model_config.json."""
    old = folder / "model_config.json"
    return old if old.exists() and not (folder / "config.json").exists() else folder / "config.json"


def read_config(folder: Path) -> dict[str, Any]:
    file = config_file(folder)
    if not file.exists():
        inside = sorted(folder.glob("*/config.json"))
        hint = f"Did you mean {inside[0].parent}?" if inside else "Name the folder that holds the model's files."
        raise InputError(f"model.path: there is no config.json in {folder}. {hint}")
    config = read_json_object(file)
    if str(config.get("init_class", "")).startswith(("ErnieModel", "ErnieFor")):
        config = {"model_type": "ernie", **next(iter(config.get("init_args", ())), {}), **config}
    return config


def read_shape(folder: Path, overrides: dict[str, Any]) -> ModelShape:
    stored = read_config(folder)
    config = stored | overrides
    if config.get("model_type") == "ernie4_5_moe" and config.get("moe_num_shared_experts") is None:
        config["moe_num_shared_experts"] = assumed_shared_experts(weight_names(folder))
    return replace(_shape(config, str(config_file(folder))), config=stored)


def assumed_shared_experts(names: Iterable[str]) -> int:
    """Guess the number of shared experts if config.json lacks it: the libraries' two, if the weights have any."""
    return 2 if any(".shared_experts." in name for name in names) else 0


def published_shape(name: str, overrides: dict[str, Any]) -> ModelShape | None:
    config = _PUBLISHED.get(re.sub(r"(-base|-thinking)?(-(pt|paddle))?$", "", name.rpartition("/")[2].lower()))
    return _shape(config | overrides, name) if config else None


def _shape(config: dict[str, Any], place: str) -> ModelShape:
    def number(key: str, default: int | None = None, least: int = 1) -> int:
        value = default if config.get(key) is None else config[key]
        if not isinstance(value, int) or isinstance(value, bool) or not least <= value < 2**31:
            raise InputError(f"{place}: {key} is {value!r}, but must be a whole number from {least}.")
        return value

    kind = str(config.get("model_type"))
    if kind not in _ENGINES:
        raise InputError(
            f"{place}: model_type is {kind!r}. The built-in trainer finetunes ERNIE 4.5 text models (ernie4_5, "
            "ernie4_5_moe) and ERNIE 1.0 to 3.0 (ernie). Run your own script for other models, with `command`."
        )
    layers, hidden, heads = number("num_hidden_layers"), number("hidden_size"), number("num_attention_heads")
    experts: dict[str, Any] = {}
    if kind == "ernie4_5_moe":
        last, every = number("moe_layer_end_index", -1, -1) % (layers + 1), number("moe_layer_interval", 1)
        span = range(number("moe_layer_start_index", 1, 0), min(last + 1, layers))
        experts = {
            "experts": number("moe_num_experts"),
            "active_experts": number("moe_k"),
            "shared_experts": number("moe_num_shared_experts", 0, 0),
            "expert_ffn": number("moe_intermediate_size"),
            "expert_layers": frozenset(layer for layer in span if (layer + 1) % every == 0),
        }
    names = config["id2label"] if isinstance(config.get("id2label"), dict) else {}
    return ModelShape(
        engine=_ENGINES[kind],
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=number("num_key_value_heads", heads),
        head_dim=number("head_dim", 128 if kind == "ernie4_5" else max(hidden // heads, 1)),
        ffn=number("intermediate_size", 3072 if kind == "ernie" else None),
        vocabulary=number("vocab_size"),
        positions=number("max_position_embeddings", 512 if kind == "ernie" else 131072),
        tied=bool(config.get("tie_word_embeddings", True)),
        labels=[str(names.get(str(index))).removeprefix("LABEL_") for index in range(len(names))],
        **experts,
    )
