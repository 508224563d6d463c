"""Putting workers together: their store, its relay, and each one's environment."""

import contextlib
import os
import re
import shutil
import socket
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from harness.agent.context import Context
from harness.agent.workers import environment
from harness.agent.workers.children import Child
from harness.agent.workers.environment import Group
from harness.agent.workers.relay import Relay, speaks_known_protocol
from harness.diagnosis.failure import Failure
from harness.protocol.job import Shape
from netprobe.exports import values_of
from netprobe.observe.host import paddle_version
from netprobe.preflight import Result
from netprobe.records.settings import with_changes
from netprobe.support.waiting import run_program

_REDIALS_SHOWN = 3


@dataclass(frozen=True)
class Store:
    group: Group
    relay: Relay | None
    node_rank: int

    def cut(self) -> Failure | None:
        if not self.relay or not self.relay.gave_up:
            return None
        message = f"the store relay could not restore a worker's connection: {self.relay.gave_up}"
        fix = "Take sidecars and stateful firewalls off the store's port on node 0, or pin another network.store_port."
        return Failure("store-connection-cut", self.node_rank, None, message, fix, socket.gethostname())


@contextlib.asynccontextmanager
async def open_store(context: Context, result: Result, nproc: int, command: list[str]) -> AsyncIterator[Store]:
    """The store itself is rank 0's to start. This runs the relay to it."""
    node_rank, ports = context.place.rank, result.verdict.ports
    addresses = [assignment.address for assignment in result.verdict.assignments]
    async with contextlib.AsyncExitStack() as held:
        own = others = f"{addresses[0]}:{ports[0]}"
        relay = None
        if context.recipe.network.store_relay:
            version = paddle_version([*(await workers_python(context, command))[1], *sys.path])
            if version and not speaks_known_protocol(version):
                context.console.warn(f"Paddle {version}'s store protocol is not known, so the relay cannot redial")
            target = (addresses[0] if node_rank else "127.0.0.1", ports[0])
            relay = Relay(target, speaks_known_protocol(version), _RedialLog(context))
            held.push_async_callback(relay.close)
            own, others = f"127.0.0.1:{ports[0]}", f"127.0.0.1:{await relay.start()}"
        yield Store(Group(addresses, node_rank, nproc, own, others, ports[-1]), relay, node_rank)


class _RedialLog:
    def __init__(self, context: Context) -> None:
        self._context, self._count = context, 0

    def __call__(self, message: str) -> None:
        self._count += 1
        self._context.writer.redial(message)
        if self._count <= _REDIALS_SHOWN:
            more = f"; further ones are in node-{self._context.place.rank}/relay.log" * (self._count == _REDIALS_SHOWN)
            self._context.console.say(
                f"warning [store-connection-cut] node {self._context.place.rank}: {message}{more}"
            )


async def workers_python(context: Context, command: list[str]) -> tuple[str, list[str]]:
    """Find the command's Python, and the folders that it imports from.

    A script may run in another virtualenv than the agent. A shell script is taken to run the PATH's Python.
    """
    env = with_changes(context.inherited, context.recipe.env)
    names = [command[0]] if re.fullmatch(r"python[0-9.]*", os.path.basename(command[0])) else ["python", "python3"]
    python = next(filter(None, (shutil.which(name, path=env.get("PATH")) for name in names)), sys.executable)
    folders = sys.path
    if Path(python).absolute().parent != Path(sys.executable).parent:
        folders = (await run_program([python, "-c", "import sys; print(*sys.path, sep='\\n')"], 10))[1].splitlines()
    return python, [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *folders]


def make_workers(
    context: Context,
    result: Result,
    shape: Shape,
    command: list[str],
    places: list[dict[str, str]],
    engine: str | None = None,
    restarts: int = 0,
) -> list[Child]:
    """`places` has each local rank's variables from its group."""
    recipe, node_rank = context.recipe, context.place.rank
    base = environment.node_environment(context.inherited, values_of(result.exports), shape.device, engine)
    cards = environment.visible_cards(base)
    group_size = environment.cards_per_process(len(cards), shape.nproc_per_node) if command == recipe.command else 1
    workers = []
    for local_rank, place in enumerate(places):
        rank = node_rank * shape.nproc_per_node + local_rank
        heartbeat = context.heartbeat_file(rank)
        heartbeat.unlink(missing_ok=True)
        own = {
            "PADDLE_LOG_DIR": str(context.folder.node(node_rank)),
            "HARNESS_OUTPUT_DIR": str(context.folder.root),
            "HARNESS_HEARTBEAT_FILE": str(heartbeat),
            "HARNESS_RESTART_COUNT": str(restarts),
        }
        env = with_changes(base | place | own, recipe.env)
        if shape.device == "xpu" or cards:
            # The recipe's list of visible cards is what gets divided, so only its choice among them has the last word.
            chosen = {name: value for name, value in recipe.env.items() if name == "FLAGS_selected_xpus"}
            env = with_changes(env | environment.card_variables(env, local_rank, group_size), chosen)
        workers.append(Child(rank, command, environment.with_stack_hook(env)))
    return workers
