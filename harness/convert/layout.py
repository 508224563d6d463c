"""Carry the parallel layout over, and with it the global batch, which the other tools never state."""

import math
from dataclasses import dataclass
from typing import Any

from harness.convert.config import ForeignConfig
from harness.protocol.job import P800_CARDS_PER_NODE
from harness.recipe.cluster import Cluster
from netprobe.support.errors import InputError


@dataclass(frozen=True)
class ConvertedLayout:
    cluster: dict[str, Any]
    parallel: dict[str, Any]
    batch: dict[str, int]
    batch_note: str


def convert_layout(config: ForeignConfig, asked: Cluster, offloads: bool) -> ConvertedLayout:
    """`asked` has the number of workers, if the user gave it. Otherwise the layout gets as few as it needs."""
    tp = max(config.take("tensor_parallel_degree tensor_model_parallel_size", 1), 1)
    pp = max(config.take("pipeline_parallel_degree pipeline_model_parallel_size", 1), 1)
    stage, degree = _sharding(config)
    smallest = tp * pp * max(degree, 1)
    is_known = bool(asked.model_fields_set & {"nnodes", "hosts", "nproc_per_node"})
    cards = math.gcd(smallest, P800_CARDS_PER_NODE) if smallest > P800_CARDS_PER_NODE else smallest
    nnodes = asked.node_count - asked.spares if is_known else smallest // cards
    nproc = asked.nproc_per_node if asked.nproc_per_node != "auto" else P800_CARDS_PER_NODE
    workers = nnodes * nproc if is_known else smallest
    if workers < 1 or workers % smallest:
        raise InputError(
            f"this config's layout needs a multiple of {smallest} workers, and you gave {nnodes} x {nproc}"
        )
    replicas = workers // (tp * pp)
    sharding = replicas if degree < 1 else degree
    if offloads and sharding < replicas:
        stage, sharding = stage if sharding > 1 else 1, replicas
        config.note("sharding", f"the optimizer is sharded over all {replicas} replicas, which offloading needs here")

    parallel: dict[str, Any] = {"tp": tp, "pp": pp} | (
        {"sharding": sharding, "sharding_stage": stage} if sharding > 1 else {}
    )
    splits_experts = config.take("moe_group", "dummy").lower() in ("mp", "tp", "model")
    if (config.take("sequence_parallel", False) or splits_experts) and tp > 1:
        parallel["sequence_parallel"] = True
    cluster: dict[str, Any] = {} if is_known else {"nnodes": nnodes, "nproc_per_node": cards}
    if (device := config.take("device", "auto").lower()) in ("xpu", "cpu"):
        cluster["device"] = device
    elif device != "auto":
        config.note("device", f"{device} is not carried over. The harness trains on XPU or CPU")

    micro = config.take("batch_size per_device_train_batch_size", 1 if config.is_erniekit else 8)
    accumulation = config.take("gradient_accumulation_steps", 1)
    batch = {"global_batch_size": micro * accumulation * replicas, "micro_batch_size": micro}
    note = (
        f"train.global_batch_size is {batch['global_batch_size']}, as in {config.tool} on {workers} "
        f"card{'s' if workers > 1 else ''}: {micro} x {accumulation} accumulation steps x cards / (tp {tp} x pp {pp})."
    )
    if not is_known:
        note += (
            " It depends on the number of cards, which the config does not give. This recipe uses as few as fit. For"
            " more, convert again with cluster.nnodes=N cluster.nproc_per_node=CARDS"
            + (f", which also sets sharding stage {stage} over them" if degree < 1 else "")
            + "."
        )
    return ConvertedLayout(cluster, parallel, batch, note)


def _sharding(config: ForeignConfig) -> tuple[int, int]:
    """Return the stage and the degree. A degree of -1 means all replicas."""
    words = config.take("sharding", "" if config.is_erniekit else "stage1").split()
    degree = config.take("sharding_parallel_degree sharding_parallel_size", -1)
    stages = [int(word[-1]) for word in words if word in ("stage1", "stage2", "stage3")]
    if len(stages) < len(words):
        config.note("sharding", "only the stage is carried over; see train.offload_optimizer")
    return (stages[0], degree) if stages else (1, 1)
