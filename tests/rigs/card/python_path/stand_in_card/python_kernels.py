"""The XPU kernels that have no CPU kernel to borrow. Each takes the arguments of its function in `paddle._C_ops`."""

import math

import paddle
from paddle.distributed.fleet.layers.mpu import mp_ops

from stand_in_card import expert_kernels
from stand_in_card.python_kernel import as_one_kernel, run_kernel


def fused_rms_norm_ext(x, scale, epsilon):
    def normalise(x, scale):
        return x / paddle.sqrt((x * x).mean(axis=-1, keepdim=True) + epsilon) * scale

    # The second result is for the gradient kernel alone.
    return run_kernel("fused_rms_norm_ext", normalise, x, scale), None


def flashmask_attention(query, key, value, row_indices, _seed, dropout, causal, *_):
    """Queries from `row_indices[batch, head, key, 0]` on miss that key. The rest are [batch, row, head, width]."""
    if dropout or not causal or row_indices.shape[-1] != 1:
        raise NotImplementedError(
            "the stand-in card has only causal flashmask with one index for a key, and no dropout"
        )

    def attend(query, key, value):
        _, length, heads, width = query.shape
        shared_head = paddle.arange(heads) // (heads // key.shape[2])
        key, value = paddle.index_select(key, shared_head, axis=2), paddle.index_select(value, shared_head, axis=2)
        scores = query.transpose([0, 2, 1, 3]) @ key.transpose([0, 2, 3, 1]) / math.sqrt(width)
        rows = paddle.arange(length, dtype=row_indices.dtype).unsqueeze(1)
        visible = paddle.logical_and(rows >= rows.T, rows < row_indices.squeeze(-1).unsqueeze(2))
        weights = paddle.nn.functional.softmax(scores + (visible.astype("float32") - 1) * 1e30)
        return (weights @ value.transpose([0, 2, 1, 3])).transpose([0, 2, 1, 3])

    return run_kernel("flashmask_attention", attend, query, key, value), None, None, None


def c_identity(x, *_):
    """Paddle's own for custom devices has no bfloat16."""
    with as_one_kernel("c_identity", x.dtype):
        return x.clone()


def c_softmax_with_cross_entropy(logits, label, group=None, return_softmax=False, ignore_index=-100):
    """Each rank has a slice of the vocabulary. Paddle's own for custom devices has no gradient for ignored labels."""

    def cross_entropy(own):
        slices = []
        paddle.distributed.all_gather(slices, own.detach(), group)
        slices[group.rank] = own
        labels = label.reshape([*own.shape[:-1], 1])
        whole = paddle.concat(slices, axis=-1)
        return paddle.nn.functional.cross_entropy(whole, labels, ignore_index=ignore_index, reduction="none")

    if return_softmax:
        raise NotImplementedError("the stand-in card's parallel cross entropy returns no softmax")
    return run_kernel("c_softmax_with_cross_entropy", cross_entropy, logits)


def install():
    for kernel in (fused_rms_norm_ext, flashmask_attention, c_identity, *expert_kernels.KERNELS):
        setattr(paddle._C_ops, kernel.__name__, kernel)
    mp_ops._c_softmax_with_cross_entropy = c_softmax_with_cross_entropy
