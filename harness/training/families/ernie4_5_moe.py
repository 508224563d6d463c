"""ERNIE 4.5's mixtures of experts, on the library's own classes."""

import functools
from typing import Any

import paddle
from paddleformers.nn.moe import moe_allgather_layer
from paddleformers.nn.moe import utils as moe_utils
from paddleformers.transformers.ernie4_5_moe import modeling

from harness.protocol.job import Job
from harness.training import cpu_shims, hooks
from harness.training.paddleformers_engine.finetuning import DecoderTraining
from harness.training.paddleformers_engine.model import ModelClasses

_DISPATCH = "moe_gate_dispatch_partial_nosoftmaxtopk"


def _prepare_experts(model: Any) -> None:
    if not any(isinstance(layer, moe_allgather_layer.MOEAllGatherLayerV2) for layer in model.sublayers()):
        return
    cpu_shims.install_experts()
    # Without hybrid parallelism, the layer reads this global variable, which the library never defines.
    vars(moe_utils).setdefault("async_loader", None)
    harm = "a rank whose experts get no token would compute with uninitialised memory"
    hooks.replace("forward", moe_allgather_layer, _DISPATCH, harm, _with_zeros_for_no_token)


def _with_zeros_for_no_token(dispatch: hooks.Function) -> hooks.Function:
    """If no token chose this rank's experts, the kernel returns one row that it has not written, and a 0-d index.

    The layer runs an expert on that row and gives it a gradient of zero, but zero times NaN is NaN. The source is
    Paddle's paddle/phi/kernels/xpu/moe_ops_partial_nosoftmaxtopk_kernel.cc.
    """

    @functools.wraps(dispatch)  # the layer reads the signature
    def guarded(*args: Any, **kwargs: Any) -> Any:
        rows, _, _, token_of_row, *_ = results = dispatch(*args, **kwargs)
        if token_of_row.ndim == 0:
            # In place, because the row must stay in the backward pass, whose collectives need every rank.
            rows.detach().copy_(paddle.zeros(rows.shape, rows.dtype), False)
        return results

    return guarded


CLASSES = ModelClasses(
    modeling.Ernie4_5_MoeConfig,
    modeling.Ernie4_5_MoeForCausalLM,
    modeling.Ernie4_5_MoeForCausalLMPipe,
    _prepare_experts,
)


def train(job: Job) -> None:
    DecoderTraining(job, CLASSES).run()
