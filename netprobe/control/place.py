"""Find the node count, this node's rank and node 0's address.

They come from the command line, the environment, a platform's variables or the recipe.
"""

import re
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from netprobe.support.errors import InputError

DEFAULT_MASTER_PORT = 8090
MAX_NODES = 4096


@dataclass(frozen=True)
class Place:
    """A node's place in its job: the node count, its own rank, and node 0's address."""

    nnodes: int = 1
    rank: int = 0
    master_host: str = "127.0.0.1"
    master_port: int = DEFAULT_MASTER_PORT

    @property
    def master(self) -> str:
        return f"{self.master_host}:{self.master_port}"


@dataclass(frozen=True)
class Given:
    """A value, and where it came from."""

    text: str
    source: str


Hints = dict[str, Given]
"""The values that one source gives for `nnodes`, `rank`, `master` (a host, perhaps with a port) and `port`."""


def split_endpoint(text: str) -> tuple[str, int | None]:
    """Split `host`, `host:port`, `[v6]:port` or a bare IPv6 address into the host and the port, if any."""
    text = re.sub(r"^(tcp|http)://", "", text.strip())
    if text.count(":") > 1 and re.fullmatch(r"[0-9a-fA-F:.]+", text):
        return text, None
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]{1,253}))(?::([0-9]{1,5}))?", text, re.ASCII)
    if not match or (match[3] and not 0 < int(match[3]) < 65536):
        raise ValueError("give node 0 as host or host:port, such as node-0:8090")
    return match[1] or match[2], int(match[3]) if match[3] else None


def first_slurm_host(nodelist: str) -> str:
    """Return the first host of a Slurm node list, such as `n10` for `n[10,20-22],m1`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _read(env: Mapping[str, str], **variables: str) -> Hints:
    return {key: Given(env[name].strip(), name) for key, name in variables.items() if env.get(name, "").strip()}


def _first_is_master(hints: Hints, first: Callable[[str], str] = lambda text: text.split(",")[0]) -> Hints:
    if master := hints.get("master"):
        hints["master"] = Given(first(master.text), master.source)
    return hints


def _kubeflow_paddle_job(env: Mapping[str, str]) -> Hints:
    if "PADDLE_NNODES" not in env or "PADDLE_TRAINER_ID" in env:
        return {}
    hints = _read(env, nnodes="PADDLE_NNODES", master="PADDLE_MASTER")
    if pod := re.search(r"-worker-([0-9]+)(\.|$)", env.get("HOSTNAME") or socket.gethostname()):
        hints["rank"] = Given(pod[1], "the pod's name")
    return hints


def _paddle_operator(env: Mapping[str, str]) -> Hints:
    if "PADDLE_TRAINERS_NUM" not in env:
        return {}
    peers = "PADDLE_TRAINER_ENDPOINTS" if env.get("PADDLE_TRAINER_ENDPOINTS") else "PADDLE_TRAINERS"
    return _first_is_master(_read(env, nnodes="PADDLE_TRAINERS_NUM", rank="PADDLE_TRAINER_ID", master=peers))


def _pytorch_job(env: Mapping[str, str]) -> Hints:
    if "PET_NNODES" in env and "PET_NODE_RANK" in env:  # newer operators count processes in WORLD_SIZE
        return _read(env, nnodes="PET_NNODES", rank="PET_NODE_RANK")
    return _read(env, nnodes="WORLD_SIZE", rank="RANK") if "WORLD_SIZE" in env else {}


def _volcano(env: Mapping[str, str]) -> Hints:
    index = "VC_TASK_INDEX" if "VC_TASK_INDEX" in env else "VK_TASK_INDEX"
    if index not in env:
        return {}
    tasks = [match[1] for name in env if (match := re.fullmatch(r"VC_(\w+)_HOSTS", name))]
    if len(tasks) == 1:
        return _first_is_master(_read(env, rank=index, nnodes=f"VC_{tasks[0]}_NUM", master=f"VC_{tasks[0]}_HOSTS"))
    if not tasks:
        return _read(env, rank=index)
    # The index counts within a task, so find this pod among the hosts of all tasks, a master task first.
    tasks.sort(key=lambda task: (task != "MASTER", task))
    hosts = [host for task in tasks for host in env[f"VC_{task}_HOSTS"].split(",") if host]
    pods = [host.split(".")[0] for host in hosts]
    pod = (env.get("HOSTNAME") or socket.gethostname()).split(".")[0]
    hints = {"nnodes": Given(str(len(hosts)), "VC_*_HOSTS"), "master": Given("".join(hosts[:1]), "VC_*_HOSTS")}
    return hints | ({"rank": Given(str(pods.index(pod)), "VC_*_HOSTS")} if pod in pods else {})


def _slurm(env: Mapping[str, str]) -> Hints:
    hints = _read(env, nnodes="SLURM_JOB_NUM_NODES", rank="SLURM_NODEID", master="SLURM_JOB_NODELIST")
    return _first_is_master(hints, first_slurm_host)


def _indexed_job(env: Mapping[str, str]) -> Hints:
    return _read(env, rank="JOB_COMPLETION_INDEX")


_PLATFORMS = (_kubeflow_paddle_job, _paddle_operator, _pytorch_job, _volcano, _slurm, _indexed_job)


def _number(given: Given, low: int, high: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", given.text) or not low <= int(given.text) <= high:
        raise InputError(f"{given.source} is {given.text!r}; set it to a whole number from {low} to {high}")
    return int(given.text)


def find_place(env: Mapping[str, str], command_line: Hints | None = None, recipe: Hints | None = None) -> Place:
    """Work out this node's place in the job. Raise InputError if values are missing or disagree.

    The command line has the highest priority, then our own variables, then the platform's, then the recipe.
    """
    command_line, recipe = command_line or {}, recipe or {}
    own = _read(env, nnodes="NNODES", rank="NODE_RANK", master="MASTER_ADDR", port="MASTER_PORT")
    platform = next(filter(None, (read(env) for read in _PLATFORMS)), {})
    sources = (command_line, own, platform, recipe)
    hints = {key: given for source in reversed(sources) for key, given in source.items()}

    nnodes = _number(hints["nnodes"], 1, MAX_NODES) if "nnodes" in hints else 1
    if "nnodes" in recipe and hints["nnodes"] is platform.get("nnodes") and int(recipe["nnodes"].text) != nnodes:
        raise InputError(
            f"{hints['nnodes'].source} says {nnodes} nodes, but {recipe['nnodes'].source} says {recipe['nnodes'].text}."
            f" Make them agree, or pass cluster.nnodes={nnodes}. If the platform counts processes, set NNODES and"
            " NODE_RANK yourself."
        )
    if nnodes > 1:
        for key, fix in (("rank", f"NODE_RANK (0 to {nnodes - 1})"), ("master", "MASTER_ADDR to node 0's address")):
            if key not in hints:
                raise InputError(f"{hints['nnodes'].source} says {nnodes} nodes: set {fix} on every node")
    elif "nnodes" not in hints and "rank" in hints and hints["rank"].text != "0":
        raise InputError(f"{hints['rank'].source} is {hints['rank'].text!r}, but no node count is given: set NNODES")
    rank = _number(hints["rank"], 0, nnodes - 1) if "rank" in hints else 0

    host, port = None, None
    for source in sources:
        if master := source.get("master"):
            try:
                source_host, source_port = split_endpoint(master.text)
            except ValueError as error:
                raise InputError(f"{master.source} is {master.text!r}; {error}") from None
            host, port = host or source_host, port or source_port
        if "port" in source:
            port = port or _number(source["port"], 1, 65535)
    return Place(nnodes, rank, host or Place.master_host, port or DEFAULT_MASTER_PORT)
