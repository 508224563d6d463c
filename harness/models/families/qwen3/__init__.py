"""Qwen3, dense: a Llama that normalises each head's query and key."""

from dataclasses import replace

from harness.models.families import llama
from harness.models.families.family import sizes

FAMILY = replace(
    llama.FAMILY,
    name="qwen3",
    title="Qwen3",
    model_type="qwen3",
    defaults=llama.FAMILY.defaults | {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
    published={"qwen3-8b": {"vocab_size": 151936, "max_position_embeddings": 40960, **sizes(36, 4096, 32, 8, 12288)}},
)
