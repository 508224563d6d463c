"""What Paddle 3.3.1 lacks to run fleet's hybrid parallelism on CPU over gloo.

`install()` patches a CPU-only build and leaves any other alone. Call it before any process group exists.
"""

import functools
import importlib
import socket
from collections.abc import Callable
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed import sharding
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_optimizer_stage2, group_sharded_stage3
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_storage import ParamStorage
from paddle.distributed.fleet.utils import hybrid_parallel_util
from paddle.distributed.fleet.utils.sequence_parallel_utils import AllGatherOp, ReduceScatterOp

FIRST_PAIR_GROUP_ID = 1_000_000  # far above the ids that Paddle hands out


class Overlay:
    """A module with a few names replaced, so that a patch reaches one importer and not the whole process."""

    def __init__(self, module: Any, **names: Any) -> None:
        self.__dict__.update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _device_calls() -> None:
    """Gradient accumulation, weight loading and the pipeline each assume a card."""
    paddle.device.synchronize = lambda device=None: None
    paddle.Tensor.cuda = lambda self, *args, **kwargs: self
    dist.ParallelEnv._device_id = 0


def _tensor_parallel_operators() -> None:
    """Gloo has no calculation stream, and the `c_*` operators have no CPU kernels."""

    def all_reduce(self: Any, tensor: Any, op: Any = core.ReduceOp.SUM) -> Any:
        return self.all_reduce(tensor, op, True)

    def concat(tensor: Any, group: Any) -> Any:
        parts: list[Any] = []
        dist.all_gather(parts, tensor.detach().contiguous(), group)
        parts[group.rank] = tensor  # the gradient flows to this rank's slice only
        return paddle.concat(parts, -1)

    def cross_entropy(
        logits: Any, label: Any, group: Any, return_softmax: bool = False, ignore_index: int = -100
    ) -> Any:
        label = label.reshape([*logits.shape[:-1], 1])
        return paddle.nn.functional.cross_entropy(
            concat(logits, group), label, ignore_index=ignore_index, reduction="none"
        )

    def broadcast_inputs(hcg: Any, *inputs: Any, **kwargs: Any) -> None:
        hybrid_parallel_util._broadcast_nested_data(hcg, "cpu", paddle.CPUPlace(), [inputs, kwargs])

    core.ProcessGroupGloo.all_reduce_on_calc_stream = all_reduce
    mp_ops._C_ops = Overlay(paddle._C_ops, c_identity=lambda tensor, *args: tensor.clone())
    mp_ops._c_concat, mp_ops._c_softmax_with_cross_entropy = concat, cross_entropy
    tensor_parallel.broadcast_input_data = broadcast_inputs


def _pipeline_transfers() -> None:
    """Gloo tags messages with a counter for each group, so send and receive agree only in a group of two."""

    @functools.cache
    def pair(low: int, high: int) -> Any:
        group_id = FIRST_PAIR_GROUP_ID + low * dist.get_world_size() + high
        store = core.create_or_get_global_tcp_store()
        return core.ProcessGroupGloo.create(store, int(dist.get_rank() == high), 2, group_id)

    def over_pair(verb: str) -> Callable[..., Any]:
        def call(tensor: Any, peer_in_group: int, group: Any, sync_op: bool, use_calc_stream: bool) -> Any:
            me, peer = dist.get_rank(), group.ranks[peer_in_group]
            return getattr(pair(*sorted((me, peer))), verb)(tensor, int(peer > me), True)

        return call

    p2p_communication._batched_p2p_ops = p2p_communication._p2p_ops
    for verb in ("send", "recv"):
        module = importlib.import_module(f"paddle.distributed.communication.stream.{verb}")
        setattr(module, f"_{verb}_in_dygraph", over_pair(verb))


def _sharding_stages_2_and_3() -> None:
    """They refuse a CPU, and their move to the card frees a CPU weight before copying it."""
    add_rank_params = ParamStorage.add_rank_params
    device = Overlay(paddle.device, get_all_custom_device_type=lambda: ["cpu"])
    sharding.group_sharded.paddle = Overlay(paddle, device=device)
    for module in (group_sharded_optimizer_stage2, group_sharded_stage3):
        module.core = Overlay(core, is_compiled_with_cuda=lambda: True)
        module.paddle = Overlay(paddle, get_device=lambda: "cpu:0")
    ParamStorage.add_rank_params = lambda self, params, align, convert_gpu=False: add_rank_params(
        self, params, align, False
    )


def _private_rendezvous() -> None:
    """All gloo groups meet under the same store keys, so one can read another's addresses. Give each its own store."""
    create = core.ProcessGroupGloo.create

    def create_apart(store: Any, rank: int, size: int, group_id: int) -> Any:
        key = f"gloo-store/{group_id}"
        if rank == 0:
            host = dist.ParallelEnv().current_endpoint.split(":")[0]
            with socket.socket() as probe:
                probe.bind(("", 0))
                port = probe.getsockname()[1]
            own = core.TCPStore(host, port, True, 1)
            store.set(key, f"{host}:{port}")
        else:
            host, port = store.get(key).decode().split(":")
            own = core.TCPStore(host, int(port), False, 1)
        return create(own, rank, size, group_id)

    core.ProcessGroupGloo.create = staticmethod(create_apart)


def _reduce_scatter() -> None:
    """For sequence parallelism and `split_param`: an all-reduce, of which each rank keeps its part."""

    def reduce_scatter(self: Any, output: Any, tensor: Any, op: Any = core.ReduceOp.SUM, sync_op: bool = True) -> Any:
        total = tensor.detach().clone()
        task = self.all_reduce(total, op, True)
        paddle.assign(total.split(self.size())[self.rank()], output)
        return task

    core.ProcessGroupGloo.reduce_scatter_tensor = reduce_scatter
    core.ProcessGroupGloo.reduce_scatter_tensor_on_calc_stream = reduce_scatter


def _mixture_of_experts(self: Any, hidden: Any) -> tuple[Any, Any, Any, Any]:
    """The block's routing in plain operators. Every local expert sees every token, most of them with weight zero."""
    shape, hidden = hidden.shape, hidden.reshape([-1, hidden.shape[-1]])
    logits = self.gate(hidden)[0]
    probabilities = self.gate.act(logits)
    bias = self.moe_statics.e_score_correction_bias[0].detach() if self.use_correction_bias else 0.0
    chosen = paddle.nn.functional.one_hot((probabilities + bias).topk(self.k)[1], logits.shape[-1]).sum(1)
    weights = probabilities * chosen
    if self.gate.norm_gate_logits:
        weights = weights / weights.sum(-1, keepdim=True).clip(min=self.norm_min)
    spread = self.world_size > 1
    tokens, all_weights = (AllGatherOp.apply(hidden), AllGatherOp.apply(weights)) if spread else (hidden, weights)
    mine = [(index, expert) for index, expert in enumerate(self.experts) if expert is not None]
    output = paddle.add_n([expert(tokens) * all_weights[:, index : index + 1] for index, expert in mine])
    if spread:
        output = ReduceScatterOp.apply(output)
    if self.shared_experts is not None:
        output = output + self.shared_experts(hidden)
    return output.reshape(shape), weights, None, logits


def _is_cpu_build() -> bool:
    return not (paddle.is_compiled_with_xpu() or paddle.is_compiled_with_cuda())


def install_experts() -> None:
    """paddleformers dispatches tokens to experts with fused operators that have no CPU kernels."""
    if _is_cpu_build():
        modeling = importlib.import_module("paddleformers.transformers.ernie4_5_moe.modeling")
        modeling.Ernie4_5_MoeSparseMoeBlock.forward = _mixture_of_experts


@functools.cache
def install() -> None:
    if not _is_cpu_build():
        return
    _reduce_scatter()
    _device_calls()
    _tensor_parallel_operators()
    _pipeline_transfers()
    _sharding_stages_2_and_3()
    _private_rendezvous()
