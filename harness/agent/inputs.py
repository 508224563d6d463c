"""Checking a node's own inputs, and what the other nodes must have alike."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from harness.agent.context import Context
from harness.agent.workers.environment import cards_per_process, visible_cards
from harness.protocol.job import Shape
from harness.recipe.schema import Recipe
from harness.runfolder.state import COMMAND_IDENTITY
from netprobe.observe.host import paddle_version
from netprobe.records.inventory import Cards
from netprobe.records.settings import Settings
from netprobe.support.errors import InputError


def identity_of(recipe: Recipe) -> dict[str, str]:
    if recipe.command:
        return COMMAND_IDENTITY
    from harness import planning  # a job with its own script starts without it

    return planning.identity(recipe)


def check_inputs(context: Context, shape: Shape, cards: Cards) -> list[str]:
    """Raises InputError; returns warnings."""
    recipe = context.recipe
    env = preflight_settings(context, {}).apply_env(context.inherited)
    if recipe.command and context.options.mode == "train":
        if not shutil.which(recipe.command[0], path=env.get("PATH")):
            raise InputError(f"command: {recipe.command[0]} is not a program on the PATH, nor an executable file")
        for script in recipe.command[1:2]:
            if script.endswith((".py", ".sh")) and not script.startswith("-") and not os.path.exists(script):
                raise InputError(
                    f"command: {script} does not exist; paths start at the recipe or the working directory"
                )
        cards_per_process(len(cards.visible or visible_cards(env)), shape.nproc_per_node)
        if recipe.parallel == type(recipe.parallel)():
            return []
    from harness import planning
    from harness.planning.installation import pip_line

    if context.options.mode == "smoke" and not paddle_version(sys.path):
        raise InputError(f"--smoke needs Paddle, which is not installed. Run:\n  {pip_line(shape.device)}")
    if recipe.command or context.options.mode == "smoke":
        planning.check_worker_count(recipe.parallel, shape)
        return []
    return planning.check(recipe, shape)


def preflight_settings(context: Context, identity: dict[str, str]) -> Settings:
    recipe, options = context.recipe, context.options
    network, nproc = recipe.network, recipe.cluster.nproc_per_node
    return Settings(
        socket_ifname=None if network.socket_ifname == "auto" else network.socket_ifname,
        rdma=network.rdma,
        rdma_nics=[] if network.rdma_nics == "auto" else network.rdma_nics,
        store_port=None if network.store_port == "auto" else network.store_port,
        any_store_port=context.place.nnodes == 1 or bool(options.local_nodes),
        all_pairs=network.all_pairs,
        ignore=network.ignore,
        device=recipe.cluster.device,
        cards_needed=None if nproc == "auto" else nproc,
        tensor_parallel=recipe.parallel.tp,
        env=recipe.env,
        output_dir=recipe.run_dir,
        agreed={key: _brief(context.redactor.text(value)) for key, value in _agreed(context, identity)},
        store_relay=network.store_relay,
        skip_probes=options.skip_preflight,
        report_only=options.mode == "preflight-only",
        sysroot=options.sysroot,
    )


def _agreed(context: Context, identity: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Not what may rightly differ between nodes: their place, paths, NICs and `env`."""
    recipe = context.recipe
    yield "the mode", context.options.mode
    per_node: dict[str, Any] = {
        "cluster": {"nnodes", "node_rank", "master", "join_timeout"},
        "network": {"socket_ifname", "rdma_nics", "ignore"},
        "model": {"path"},
        "data": {"train", "eval"},
        **dict.fromkeys(("name", "output_dir", "env", "command"), True),
    }
    for section, values in recipe.model_dump(mode="json", exclude=per_node).items():
        for key, value in values.items() if isinstance(values, dict) else []:
            yield f"{section}.{key}", value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    if recipe.command:
        yield "command", " ".join(os.path.basename(word) if word.startswith("/") else word for word in recipe.command)
    else:
        yield from identity.items()


def _brief(text: str) -> str:
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return text if len(text) <= 120 else f"{text[:100]}... ({digest})"
