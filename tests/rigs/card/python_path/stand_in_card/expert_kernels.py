"""The XPU kernels of a mixture of experts, for the case that the product uses: no padding, and no dropped tokens."""

import numpy as np
import paddle

from stand_in_card.python_kernel import as_one_kernel, run_kernel


def moe_gate_dispatch_partial_nosoftmaxtopk(tokens, weights, expert_ids, k, capacity, experts, pad, first, stop, _):
    """Copy out the tokens that chose the experts from `first` up to `stop`, sorted by expert."""
    name = "moe_gate_dispatch_partial_nosoftmaxtopk"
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
    token_of_row = paddle.to_tensor(np.array(token_of_row, "int32"))

    def dispatch(tokens, weights):
        rows = paddle.gather(tokens, token_of_row) if len(token_of_row) else tokens[:1] * 0
        return rows, weights * paddle.to_tensor(is_local.astype("float32"))

    return (
        *run_kernel(name, dispatch, tokens, weights),
        paddle.to_tensor(row_of_choice),
        token_of_row,
        paddle.to_tensor(counts),
        paddle.to_tensor(np.bincount(choices[is_local], minlength=experts)),
    )


def build_src_rank_and_local_expert_id(counts_on_card, counts, experts_per_rank):
    """For each dispatched row of all ranks: the rank of its expert, and that expert's number within the rank."""
    with as_one_kernel("build_src_rank_and_local_expert_id", counts_on_card.dtype):
        expert_of_row = np.arange(len(counts), dtype="int32").repeat(counts)
        return paddle.to_tensor(expert_of_row // experts_per_rank), paddle.to_tensor(expert_of_row % experts_per_rank)


def expand_modality_expert_id(expert_ids, experts_per_modality, _group_size, _modality, grouped):
    if experts_per_modality or grouped:
        raise NotImplementedError("the stand-in card has only ungrouped experts for text")
    with as_one_kernel("expand_modality_expert_id", expert_ids.dtype):
        return expert_ids.detach().clone()


def _chosen_rows(rows, row_of_choice):
    """[token, choice, width], in float32."""
    return paddle.gather(rows.astype("float32"), row_of_choice.flatten()).reshape([*row_of_choice.shape, -1])


def moe_combine(rows, weights, row_of_choice):
    """Each token's weighted sum of its experts' rows. The library's layer calls the gradient kernel itself."""
    with as_one_kernel("moe_combine", rows.dtype):
        weighted = _chosen_rows(rows, row_of_choice) * weights.astype("float32").unsqueeze(-1)
        return weighted.sum(axis=1).astype(rows.dtype)


def moe_combine_grad(rows, weights, row_of_choice, gradient):
    """The weights' gradient is left for the caller to sum over the width."""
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
