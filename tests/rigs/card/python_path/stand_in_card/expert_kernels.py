"""The XPU kernels of a mixture of experts, for the case that the product uses: no padding, and no dropped tokens.

Each names its source in Paddle's paddle/phi/kernels/xpu/. The arithmetic behind those files is in a closed library.
"""

import numpy as np
import paddle

from stand_in_card.python_kernel import as_one_kernel, require, run_kernel


def moe_gate_dispatch_partial_nosoftmaxtopk(tokens, weights, expert_ids, k, capacity, experts, pad, first, stop, _):
    """Copy out the tokens that chose the experts from `first` up to `stop`, sorted by expert.

    Source: moe_ops_partial_nosoftmaxtopk_kernel.cc. It allocates room for `capacity` rows at each expert, and returns
    the filled part. If there is none, it returns one row and a 0-d index, and writes neither.
    """
    name = "moe_gate_dispatch_partial_nosoftmaxtopk"
    require(tokens.ndim == 2 and capacity > 0, name, "a matrix of tokens, and a capacity")
    require((weights.dtype, expert_ids.dtype) == (paddle.float32, paddle.int32), name, "float32 weights and int32 ids")
    choices = expert_ids.numpy()
    counts = np.bincount(choices.ravel(), minlength=experts)
    if pad or counts.max() > capacity:
        raise NotImplementedError("the stand-in card's experts neither pad nor drop tokens")
    is_local = (first <= choices) & (choices < stop)
    token_of_row, row_of_choice = [], np.zeros((k, len(choices)), "int32")
    for expert in range(first, stop):
        for token, choice in np.argwhere(choices == expert):
            row_of_choice[choice, token] = len(token_of_row)
            token_of_row.append(token)
    has_rows = bool(token_of_row)
    with as_one_kernel(name, tokens.dtype):
        room = paddle.empty([(stop - first) * capacity, tokens.shape[1]], tokens.dtype)
        token_of_row = paddle.to_tensor(np.array(token_of_row, "int32")) if has_rows else paddle.empty([], "int32")

    def dispatch(tokens, weights):
        rows = paddle.gather(tokens, token_of_row) if has_rows else tokens[:1] * 0 + paddle.empty([1, tokens.shape[1]])
        return rows, weights * paddle.to_tensor(is_local.astype("float32"))

    dispatch.keeps = room  # until the backward pass
    return (
        *run_kernel(name, dispatch, tokens, weights),
        paddle.to_tensor(row_of_choice),
        token_of_row,
        paddle.to_tensor(counts),
        paddle.to_tensor(np.bincount(choices[is_local], minlength=experts)),
    )


def build_src_rank_and_local_expert_id(counts_on_card, counts, experts_per_rank):
    """For each dispatched row of all ranks: the rank of its expert, and that expert's number within the rank.

    Source: build_src_rank_and_local_expert_id_kernel.cc. It reads int64 counts, and writes int32.
    """
    require(counts_on_card.dtype == paddle.int64, "build_src_rank_and_local_expert_id", "int64 counts")
    with as_one_kernel("build_src_rank_and_local_expert_id", counts_on_card.dtype):
        expert_of_row = np.arange(len(counts), dtype="int32").repeat(counts)
        return paddle.to_tensor(expert_of_row // experts_per_rank), paddle.to_tensor(expert_of_row % experts_per_rank)


def expand_modality_expert_id(expert_ids, experts_per_modality, _group_size, _modality, grouped):
    """Source: expand_modality_expert_id_kernel.cc."""
    is_whole = expert_ids.dtype in (paddle.int32, paddle.int64)
    require(is_whole and expert_ids.ndim == 2, "expand_modality_expert_id", "a matrix of whole numbers")
    if experts_per_modality or grouped:
        raise NotImplementedError("the stand-in card has only ungrouped experts for text")
    with as_one_kernel("expand_modality_expert_id", expert_ids.dtype):
        return expert_ids.detach().clone()


def _chosen_rows(rows, row_of_choice):
    """[token, choice, width], in float32."""
    return paddle.gather(rows.astype("float32"), row_of_choice.flatten()).reshape([*row_of_choice.shape, -1])


def _check_combine(name, rows, weights, row_of_choice):
    require(rows.ndim == weights.ndim == row_of_choice.ndim == 2, name, "three matrices")
    require(row_of_choice.dtype == paddle.int32, name, "int32 indices")
    require(weights.dtype == rows.dtype, name, "weights of the rows' dtype")


def moe_combine(rows, weights, row_of_choice):
    """Each token's weighted sum of its experts' rows. The library's layer calls the gradient kernel itself.

    Source: moe_combine_kernel.cc. It may read a row whose weight is 0, so NaN in such a row spreads here.
    """
    _check_combine("moe_combine", rows, weights, row_of_choice)
    with as_one_kernel("moe_combine", rows.dtype):
        weighted = _chosen_rows(rows, row_of_choice) * weights.astype("float32").unsqueeze(-1)
        return weighted.sum(axis=1).astype(rows.dtype)


def moe_combine_grad(rows, weights, row_of_choice, gradient):
    """The weights' gradient is left for the caller to sum over the width. Source: moe_combine_grad_kernel.cc."""
    _check_combine("moe_combine_grad", rows, weights, row_of_choice)
    require(gradient.dtype == rows.dtype, "moe_combine_grad", "a gradient of the rows' dtype")
    with as_one_kernel("moe_combine_grad", rows.dtype):
        gradient = gradient.astype("float32").unsqueeze(1)
        of_choices = (gradient * weights.astype("float32").unsqueeze(-1)).flatten(0, 1)
        of_rows = paddle.scatter_nd_add(paddle.zeros(rows.shape, "float32"), row_of_choice.reshape([-1, 1]), of_choices)
        return of_rows.astype(rows.dtype), (gradient * _chosen_rows(rows, row_of_choice)).astype(weights.dtype)


KERNELS = (
    moe_gate_dispatch_partial_nosoftmaxtopk,
    build_src_rank_and_local_expert_id,
    expand_modality_expert_id,
    moe_combine,
    moe_combine_grad,
)
