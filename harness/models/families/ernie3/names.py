"""The same weights as PaddleNLP and as Hugging Face `transformers` name and store them."""

import re

_LAYER_PARTS = {
    "self_attn.q_proj": "attention.self.query",
    "self_attn.k_proj": "attention.self.key",
    "self_attn.v_proj": "attention.self.value",
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}


def transformers_name(name: str) -> str:
    if layer := re.fullmatch(r"ernie\.encoder\.layers\.(\d+)\.(.+)\.(weight|bias)", name):
        return f"ernie.encoder.layer.{layer[1]}.{_LAYER_PARTS[layer[2]]}.{layer[3]}"
    return name.replace("embeddings.layer_norm", "embeddings.LayerNorm")


def is_transposed(name: str) -> bool:
    """Return whether to transpose a tensor. Paddle stores a linear layer as inputs x outputs, unlike PyTorch."""
    return name.endswith(".weight") and "embeddings" not in name and ".norm" not in name
