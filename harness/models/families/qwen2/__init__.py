"""Qwen2 and Qwen2.5, dense: a Llama with biases for query, key and value."""

from dataclasses import replace

from harness.models.families import llama
from harness.models.families.family import sizes

FAMILY = replace(
    llama.FAMILY,
    name="qwen2",
    title="Qwen2 and 2.5",
    model_type="qwen2",
    defaults=llama.FAMILY.defaults | {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    published={"qwen2.5-32b": {"vocab_size": 152064, **sizes(64, 5120, 40, 8, 27648)}},
)
