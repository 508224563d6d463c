"""Qwen3: Llama's attention, with an RMS norm of each head's query and key."""

from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.incubate.nn.functional import fused_rms_norm_ext

from harness.training.families.llama import LlamaAttention


class HeadNorm(paddle.nn.Layer):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config = config
        ones = paddle.nn.initializer.Constant(1.0)
        self.weight = paddle.create_parameter([config.head_dim], paddle.get_default_dtype(), default_initializer=ones)

    def forward(self, heads: Any) -> Any:
        config, weight = self._config, self.weight
        if config.tensor_model_parallel_size > 1:
            weight = _summing_gradients(weight)
        if config.fuse_rms_norm:
            return fused_rms_norm_ext(heads, weight, config.rms_norm_eps)[0]
        with paddle.amp.auto_cast(enable=False):
            wide = heads.astype("float32")
            scale = paddle.rsqrt(wide.pow(2).mean(-1, keepdim=True) + config.rms_norm_eps)
            return (wide * scale).astype(weight.dtype) * weight


def _summing_gradients(weight: Any) -> Any:
    """Each tensor-parallel rank has only its own heads' part of the gradient. The loss would not show that."""
    return mp_ops._c_identity(weight, fleet.get_hybrid_communicate_group().get_model_parallel_group())


class Qwen3Attention(LlamaAttention):
    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.q_norm, self.k_norm = HeadNorm(config), HeadNorm(config)

    def before_rotation(self, query: Any, key: Any) -> tuple[Any, Any]:
        return self.q_norm(query), self.k_norm(key)


train = Qwen3Attention.train_model
