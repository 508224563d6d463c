"""Qwen2: Llama's attention, with biases for query, key and value."""

from typing import Any

from paddleformers.nn.linear import Linear

from harness.training.families.llama import LlamaAttention


class Qwen2Attention(LlamaAttention):
    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        width = (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim
        self.qkv_proj = Linear.create(config.hidden_size, width, has_bias=True, config=config, tp_plan="colwise")


train = Qwen2Attention.train_model
