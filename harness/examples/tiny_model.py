"""A small, seeded ERNIE 4.5 in Hugging Face format, for the demo and for tests."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.examples.tiny_tokenizer import write_tokenizer
from harness.examples.weights import Shapes, write_random_weights
from netprobe.support.files import write_json

_DENSE = {
    "architectures": ["Ernie4_5ForCausalLM"],
    "model_type": "ernie4_5",
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
    "hidden_act": "silu",
    "initializer_range": 0.1,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "use_bias": False,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "float32",
}
_MOE = {
    "architectures": ["Ernie4_5_MoeForCausalLM"],
    "model_type": "ernie4_5_moe",
    "moe_num_experts": 4,
    "moe_k": 2,
    "moe_num_shared_experts": 1,
    "moe_intermediate_size": 32,
    "moe_layer_start_index": 1,
    "moe_layer_interval": 1,
}


def write_tiny_model(folder: Path | str, *, seed: int = 0, corpus: Iterable[str] = (), **config: Any) -> Path:
    """`config` overrides config.json; `model_type="ernie4_5_moe"` or any `moe_*` key gives a mixture of experts.

    The tokenizer has one token a byte, and fills the rest of `vocab_size` with merges learned from `corpus`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    moe = config.get("model_type") == "ernie4_5_moe" or any(key.startswith("moe_") for key in config)
    config = {**_DENSE, **(_MOE if moe else {}), **config}
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    if moe:
        config.setdefault("moe_layer_end_index", config["num_hidden_layers"] - 1)
    write_json(folder / "config.json", config)
    write_tokenizer(folder, config["vocab_size"], corpus)
    write_random_weights(
        folder / "model.safetensors", _shapes(config), deviation=config["initializer_range"], seed=seed, framework="pt"
    )
    return folder


def _shapes(config: dict[str, Any]) -> Shapes:
    hidden = config["hidden_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    shapes: Shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer: Shapes = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "self_attn.q_proj.weight": (queries, hidden),
            "self_attn.k_proj.weight": (keys, hidden),
            "self_attn.v_proj.weight": (keys, hidden),
            "self_attn.o_proj.weight": (hidden, queries),
        }
        layer |= _experts(config) if _has_experts(config, index) else _mlp("mlp", hidden, config["intermediate_size"])
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _has_experts(config: dict[str, Any], layer: int) -> bool:
    return (
        "moe_num_experts" in config
        and config["moe_layer_start_index"] <= layer <= config["moe_layer_end_index"] % config["num_hidden_layers"]
        and (layer + 1) % config["moe_layer_interval"] == 0
    )


def _mlp(name: str, hidden: int, width: int) -> Shapes:
    return {
        f"{name}.gate_proj.weight": (width, hidden),
        f"{name}.up_proj.weight": (width, hidden),
        f"{name}.down_proj.weight": (hidden, width),
    }


def _experts(config: dict[str, Any]) -> Shapes:
    hidden, count, width = config["hidden_size"], config["moe_num_experts"], config["moe_intermediate_size"]
    shapes: Shapes = {"mlp.gate.weight": (count, hidden), "mlp.moe_statics.e_score_correction_bias": (1, count)}
    for expert in range(count):
        shapes |= _mlp(f"mlp.experts.{expert}", hidden, width)
    if shared := config["moe_num_shared_experts"]:
        shapes |= _mlp("mlp.shared_experts", hidden, shared * width)
    return shapes
