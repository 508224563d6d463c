"""The XPU kernels that have no CPU kernel to borrow. Each takes the arguments of its function in `paddle._C_ops`.

Each names its source in Paddle's paddle/phi/kernels/xpu/.
"""

import paddle
from paddle.distributed.fleet.layers.mpu import mp_ops

from stand_in_card import expert_kernels
from stand_in_card.flashmask import flashmask_attention
from stand_in_card.python_kernel import as_one_kernel, require, run_kernel


def fused_rms_norm_ext(x, scale, epsilon):
    """Source: the file that registers `RMSLnFwd` for XPU. It computes in float32, and refuses mixed dtypes."""
    require(x.dtype == scale.dtype, "fused_rms_norm_ext", f"one dtype, and got {x.dtype} and {scale.dtype}")
    require(scale.shape == x.shape[-1:], "fused_rms_norm_ext", "one scale for each column")

    def normalise(x, scale):
        return x / paddle.sqrt((x * x).mean(axis=-1, keepdim=True) + epsilon) * scale

    # The second result is for the gradient kernel alone.
    return run_kernel("fused_rms_norm_ext", normalise, x, scale), None


def c_identity(x, *_):
    """Paddle's own for custom devices has no bfloat16."""
    with as_one_kernel("c_identity", x.dtype):
        return x.clone()


def c_softmax_with_cross_entropy(logits, label, group=None, return_softmax=False, ignore_index=-100):
    """Each rank has a slice of the vocabulary. Paddle's own for custom devices has no gradient for ignored labels.

    Source: c_softmax_with_cross_entropy_kernel.cc. It has no float16, and an ignored label has a loss of 0.
    """
    name = "c_softmax_with_cross_entropy"
    require(logits.dtype in (paddle.float32, paddle.bfloat16), name, "float32 or bfloat16 logits")
    require(label.dtype in (paddle.int32, paddle.int64), name, "whole numbers as labels")

    def cross_entropy(own):
        slices = []
        paddle.distributed.all_gather(slices, own.detach(), group)
        slices[group.rank] = own
        labels = label.reshape([*own.shape[:-1], 1])
        whole = paddle.concat(slices, axis=-1)
        return paddle.nn.functional.cross_entropy(whole, labels, ignore_index=ignore_index, reduction="none")

    if return_softmax:
        raise NotImplementedError("the stand-in card's parallel cross entropy returns no softmax")
    return run_kernel(name, cross_entropy, logits)


def install():
    for kernel in (fused_rms_norm_ext, flashmask_attention, c_identity, *expert_kernels.KERNELS):
        setattr(paddle._C_ops, kernel.__name__, kernel)
    mp_ops._c_softmax_with_cross_entropy = c_softmax_with_cross_entropy
