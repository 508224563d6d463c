"""Llama, on the layers of ERNIE 4.5, which the vendor runs on a P800. Only its rotary pairs differ."""

from dataclasses import replace
from typing import Any

import paddle
from paddleformers.nn.attention.interface import ALL_ATTENTION_FUNCTIONS
from paddleformers.transformers.ernie4_5.modeling import Ernie4_5Attention
from paddleformers.transformers.model_utils import dtype_guard

from harness.protocol.job import Job
from harness.training.families import ernie4_5
from harness.training.paddleformers_engine.finetuning import DecoderTraining


class LlamaAttention(Ernie4_5Attention):
    """Rotates each dimension of a head with its partner in the other half, where ERNIE takes its neighbour."""

    @classmethod
    def train_model(cls, job: Job) -> None:
        DecoderTraining(job, replace(ernie4_5.CLASSES, adapt=cls._put_into)).run()

    @classmethod
    def _put_into(cls, model: Any) -> None:
        with dtype_guard(model.config.dtype):
            for block in [layer for layer in model.sublayers() if hasattr(layer, "self_attn")]:
                block.self_attn = cls(block.config, block.layer_idx)

    def before_rotation(self, query: Any, key: Any) -> tuple[Any, Any]:
        """Both are [rows, length, heads, head size]."""
        return query, key

    def forward(
        self,
        hidden_states: Any,
        position_embeddings: Any,
        attention_mask: Any,
        attn_mask_startend_row_indices: Any,
        **_: Any,
    ) -> tuple[Any, None]:
        # Under sequence parallelism, the rows come as one list of tokens.
        is_flat, size, queries = self.config.sequence_parallel, self.head_dim, self.num_key_value_groups
        length = self.config.max_sequence_length if is_flat else hidden_states.shape[1]
        groups = self.qkv_proj(hidden_states).reshape([-1, length, self.num_key_value_heads, (queries + 2) * size])
        query, key, value = paddle.split(groups, [queries * size, size, size], axis=-1)
        query, key = self.before_rotation(query.reshape([0, 0, self.num_heads, size]), key)
        cos, sin = (each.unsqueeze(2) for each in position_embeddings)
        output, _weights = ALL_ATTENTION_FUNCTIONS[self.attn_implementation](
            self,
            query=_rotated(query, cos, sin).transpose(1, 2),
            key=_rotated(key, cos, sin).transpose(1, 2),
            value=value.transpose(1, 2),
            attention_mask=attention_mask,
            attn_mask_startend_row_indices=attn_mask_startend_row_indices,
            dropout=self.config.attention_dropout_prob if self.training else 0.0,
            scaling=self.scaling,
        )
        return self.o_proj(output.reshape([-1, output.shape[-1]]) if is_flat else output), None


def _rotated(heads: Any, cos: Any, sin: Any) -> Any:
    first, second = paddle.split(heads, 2, axis=-1)
    partners = paddle.stack([-second, first], axis=-2).reshape(heads.shape)
    return (heads * cos + partners * sin).astype(heads.dtype)


train = LlamaAttention.train_model
