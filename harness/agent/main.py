"""Run agents in this process: one agent, or several over loopback for `--local-nodes`."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from harness.agent import shutdown
from harness.agent.agent import Agent
from harness.agent.options import Options
from harness.recipe.schema import Recipe
from netprobe.control.folder_key import FolderKey
from netprobe.control.greeting import TOKEN_VARIABLE, Credentials
from netprobe.control.place import Place
from netprobe.control.session import Session
from netprobe.observe.host import raise_soft_limits
from netprobe.observe.node import Inventory
from netprobe.observe.visibility import VISIBILITY_VARIABLES, visibility_exports
from netprobe.probe.reservations import Reservations
from netprobe.records.settings import Settings, with_changes
from netprobe.support.errors import Exit
from netprobe.support.terminal import show


async def run_node(recipe: Recipe, place: Place, options: Options) -> int:
    """Run this node's agent, and return its exit code."""
    return await _run([Agent(recipe, place, options, dict(os.environ))])


async def run_local_nodes(recipe: Recipe, options: Options) -> int:
    """Run all of a job's agents on this machine, each with an equal share of the cards. Return the exit code."""
    count = options.local_nodes
    with contextlib.closing(Reservations()) as reservations:
        master_port = reservations.take()
        places = [Place(count, rank, "127.0.0.1", master_port) for rank in range(count)]
        shares = await _share_cards(recipe, options)
        own_env = {
            name: value for name, value in recipe.env.items() if not (shares[0] and name in VISIBILITY_VARIABLES)
        }
        recipe = recipe.model_copy(update={"env": own_env})
        env = {**os.environ, TOKEN_VARIABLE: os.urandom(16).hex()}  # other users of this machine can reach loopback
        return await _run([Agent(recipe, place, options, {**env, **shares[place.rank]}) for place in places])


async def tell_peers(place: Place, job_id: str, run_dir: Path, problem: str) -> None:
    """Tell the other nodes that this node cannot read its recipe, so that they do not wait for it."""
    # Without a recipe it has no content to show, so node 0 believes it only for the token or the folder's key.
    credentials = replace(Credentials.from_env(os.environ, job_id), folder_key=FolderKey(run_dir, place))
    session = Session(place, credentials, lambda text: None)
    session.leave(shutdown.bad_input(place.rank, problem))
    await session.close()


async def _share_cards(recipe: Recipe, options: Options) -> list[Mapping[str, str]]:
    """Split the cards equally among the local nodes, and return each node's visibility variables."""
    env = with_changes(os.environ, recipe.env)
    settings = Settings(device=recipe.cluster.device, sysroot=options.sysroot)
    found = await Inventory(Place(), settings, env).read_cards()
    # If more cards are visible than were granted, do not split them: that would hide the error from the preflight.
    cards = found.visible if found.usable == len(found.visible) else []
    each = len(cards) // options.local_nodes
    shares = (cards[node * each : (node + 1) * each] for node in range(options.local_nodes))
    return [visibility_exports(env, (card.index for card in share)) if cards else {} for share in shares]


async def _run(agents: list[Agent]) -> int:
    raise_soft_limits()

    def stop(code: int) -> None:
        for agent in agents:
            agent.stop(code)

    codes = {signal.SIGTERM: Exit.TERMINATED, signal.SIGHUP: Exit.TERMINATED, signal.SIGINT: Exit.INTERRUPTED}
    for number, code in codes.items():
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup, keep ignoring it
            asyncio.get_running_loop().add_signal_handler(number, stop, int(code))
    try:
        exit_codes = await asyncio.gather(*(agent.run() for agent in agents))
    finally:
        for agent in agents:
            agent.console.close()
    if exit_codes[0] == Exit.DONE and any(exit_codes):
        show(
            next(agent.reporter.failure_text for agent, code in zip(agents, exit_codes, strict=True) if code),
            sys.stderr,
        )
    return Exit.BAD_INPUT if Exit.BAD_INPUT in exit_codes else max(exit_codes)
