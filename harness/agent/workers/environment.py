"""Build a worker's environment variables.

They are the variables that Paddle's launcher would set, their PyTorch equivalents, and the preflight's choices.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harness.models.families import FAMILIES
from netprobe.observe.node import RAIL_VARIABLES
from netprobe.observe.visibility import VISIBILITY_VARIABLES, visibility_exports
from netprobe.records.settings import with_changes
from netprobe.support.errors import InputError

XPU_DEFAULTS = {
    "BKCL_RDMA_FORCE_TREE": "1",
    "BKCL_TREE_THRESHOLD": "0",
    "BKCL_FORCE_L3_RDMA": "0",
    "CUDA_DEVICE_MAX_CONNECTIONS": "8",
    "FLAGS_use_stride_kernel": "0",
}
"""The settings that the vendor's P800 scripts have in common. docs/reference/variables.md lists the sources."""
_FIRST_ENDPOINT_PORT = 6070
"""Paddle uses the endpoints only to tell ranks apart. Nothing listens on these ports."""
_STALE = (
    "PADDLE_TRAINING_ROLE",  # Paddle fails with a bare AssertionError unless it is TRAINER
    "TRAINING_ROLE",
    "PADDLE_TRAINERS",
    "PADDLE_PORT",
    "PADDLE_DISTRI_BACKEND",
    "FLAGS_selected_xpus",
    "TORCHELASTIC_USE_AGENT_STORE",
    "HARNESS_TOKEN",
    "HARNESS_SITE_TOKEN",
    "HARNESS_NOTIFY",
)


@dataclass(frozen=True)
class Group:
    """The workers that connect to the same Paddle store."""

    addresses: list[str]
    """The address of each node in the group."""
    node_rank: int
    nproc_per_node: int
    store: str
    """The store's `host:port` for rank 0. The other ranks use `store_for_others`, which may be the relay."""
    store_for_others: str
    spare_port: int

    def variables(self, local_rank: int) -> dict[str, str]:
        """Build the variables that tell one worker its rank, the world size and the store's address."""
        nproc = self.nproc_per_node
        rank, world = self.node_rank * nproc + local_rank, len(self.addresses) * nproc
        endpoints = [f"{self.addresses[each // nproc]}:{_FIRST_ENDPOINT_PORT + each % 50000}" for each in range(world)]
        values = {
            "PADDLE_MASTER": self.store_for_others if rank else self.store,
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_AUTO_CLUSTER": 0,  # with 1, static auto-parallel reads PADDLE_MASTER as an address
            "POD_IP": self.addresses[self.node_rank],
            "MASTER_ADDR": self.addresses[0],
            "MASTER_PORT": self.spare_port,
            **dict.fromkeys(("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "RANK"), rank),
            **dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "WORLD_SIZE"), world),
            **dict.fromkeys(("PADDLE_RANK_IN_NODE", "PADDLE_LOCAL_RANK", "LOCAL_RANK"), local_rank),
            **dict.fromkeys(("PADDLE_LOCAL_SIZE", "LOCAL_WORLD_SIZE"), nproc),
            **dict.fromkeys(("PADDLE_NNODES", "NNODES"), len(self.addresses)),
            **dict.fromkeys(("NODE_RANK", "GROUP_RANK"), self.node_rank),
        }
        return {name: str(value) for name, value in values.items()}


def node_environment(
    inherited: Mapping[str, str], exports: Mapping[str, str | None], device: str, family: str
) -> dict[str, str]:
    """Build the variables that all workers of this node share.

    Inherited values override our defaults, and the preflight's `exports` override both.
    """
    defaults = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    if device == "xpu":
        defaults |= XPU_DEFAULTS | dict(FAMILIES[family].xpu_variables if family else {})
    env = with_changes(defaults | dict(inherited), {**dict.fromkeys(_STALE), **exports})
    if device == "cpu":
        env["PADDLE_DISTRI_BACKEND"] = "gloo"
    return env


def with_stack_hook(env: dict[str, str]) -> dict[str, str]:
    """Put the hook that prints stacks at the front of PYTHONPATH."""
    hook = str(Path(__file__).with_name("worker_hook"))
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, (hook, env.get("PYTHONPATH"))))}


def visible_cards(env: Mapping[str, str]) -> list[str]:
    """Return the cards that the visibility variables list. The result is empty if they give no list."""
    listed = next((env[name] for name in VISIBILITY_VARIABLES if name in env), "")
    return [] if listed in ("all", "-1") else [word.strip() for word in listed.split(",") if word.strip()]


def cards_per_process(cards: int, nproc: int) -> int:
    """Return how many cards each process gets. Raise InputError if they cannot be shared equally."""
    if cards > nproc and cards % nproc:
        counts = ", ".join(str(count) for count in range(1, cards + 1) if cards % count == 0)
        raise InputError(
            f"cluster.nproc_per_node: {nproc} processes cannot share {cards} visible cards equally;"
            f" use one of {counts}, or narrow XPU_VISIBLE_DEVICES"
        )
    return max(cards // nproc, 1)


def card_variables(env: Mapping[str, str], local_rank: int, group_size: int) -> dict[str, str]:
    """Build the variables that give one worker its `group_size` cards.

    A worker with one card still sees all cards, because hiding the others turns off P2P transfers. A worker with
    several cards sees only its own.
    """
    if group_size == 1:
        return {"FLAGS_selected_xpus": str(local_rank)}
    cards = visible_cards(env)
    own = slice(local_rank * group_size, (local_rank + 1) * group_size)
    variables = visibility_exports(env, cards[own])
    for name in RAIL_VARIABLES:
        if len(rails := env.get(name, "").split(",")) == len(cards):
            variables[name] = ",".join(rails[own])
    return variables | {"FLAGS_selected_xpus": ",".join(map(str, range(group_size)))}
