"""Read a node's place from the variables of the platform that started it. docs/guides/starting.md lists them."""

import re
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from netprobe.support.errors import InputError


@dataclass(frozen=True)
class Given:
    """A value, and where it came from."""

    text: str
    source: str


Hints = dict[str, Given]
"""The keys are `nnodes`, `rank`, `master` (a host, perhaps with a port), `port`, and `hosts` (joined by commas)."""


def read_variables(env: Mapping[str, str], **variables: str) -> Hints:
    """Give each key the value of its variable, if that is set."""
    return {key: Given(env[name].strip(), name) for key, name in variables.items() if env.get(name, "").strip()}


def platform_hints(env: Mapping[str, str]) -> Hints:
    # MPI comes first, because `mpirun` may itself run inside any of the others, and passes their variables on.
    platforms = (_mpi, _kubeflow_paddle_job, _paddle_operator, _pytorch_job, _leader_worker_set, _volcano, _slurm)
    found = next(filter(None, (read(env) for read in platforms)), None)
    torchrun = read_variables(env, master="PET_MASTER_ADDR", port="PET_MASTER_PORT")
    return torchrun | (found or read_variables(env, rank="JOB_COMPLETION_INDEX"))


def _first_slurm_host(nodelist: str) -> str:
    """Return the first host of a Slurm node list, such as `n10` for `n[10,20-22],m1`."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _first_is_master(hints: Hints, first: Callable[[str], str] = lambda text: text.split(",")[0]) -> Hints:
    if master := hints.get("master"):
        hints["master"] = Given(first(master.text), master.source)
    return hints


def _pod_name(env: Mapping[str, str]) -> str:
    return (env.get("HOSTNAME") or socket.gethostname()).split(".")[0]


def _mpi(env: Mapping[str, str]) -> Hints:
    for size, rank, on_node, option in (
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "--map-by ppr:1:node"),
        ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "-ppn 1"),
    ):
        # Slurm sets PMI_SIZE too, but only MPICH's launcher sets the count on this node.
        if on_node not in env or env.get(size, "1") == "1":
            continue
        if env[on_node] != "1" and not env.get("NODE_RANK"):
            raise InputError(
                f"{on_node} is {env[on_node]!r}: MPI has started several agents on this node, and each would start a "
                f"worker on every card. Start one on each node: add `{option}`, and let `-np` count the nodes"
            )
        hints = read_variables(env, nnodes=size, rank=rank)
        if env.get("SLURM_JOB_NUM_NODES") == env[size]:
            hints |= _first_is_master(read_variables(env, master="SLURM_JOB_NODELIST"), _first_slurm_host)
        return hints
    return {}


def _kubeflow_paddle_job(env: Mapping[str, str]) -> Hints:
    """The operator gives no rank. A pod has it in its name, but on the host network it has the machine's name."""
    if "PADDLE_NNODES" not in env or "PADDLE_TRAINER_ID" in env:
        return {}
    hints = read_variables(env, nnodes="PADDLE_NNODES", master="PADDLE_MASTER")
    service = re.fullmatch(r"([\w-]+)-worker-0(\.[\w.-]+)?(:[0-9]+)?", env.get("PADDLE_MASTER", ""))
    job = service[1] if service else env.get("PADDLE_JOB_ID")
    if pod := re.fullmatch(rf"{re.escape(job) if job else '.*'}-worker-([0-9]+)", _pod_name(env)):
        hints["rank"] = Given(pod[1], "the pod's name")
    elif "POD_IP_DUMMY" in env:  # only the first pod gets it
        hints["rank"] = Given("0", "POD_IP_DUMMY")
    elif service and re.fullmatch("[0-9]{1,4}", count := env["PADDLE_NNODES"]):
        names = (f"{job}-worker-{rank}{service[2] or ''}" for rank in range(int(count)))
        hints["hosts"] = Given(",".join(names), "the PaddleJob's list of Services")
    return hints


def _paddle_operator(env: Mapping[str, str]) -> Hints:
    if "PADDLE_TRAINERS_NUM" not in env:
        return {}
    peers = "PADDLE_TRAINER_ENDPOINTS" if env.get("PADDLE_TRAINER_ENDPOINTS") else "PADDLE_TRAINERS"
    return _first_is_master(read_variables(env, nnodes="PADDLE_TRAINERS_NUM", rank="PADDLE_TRAINER_ID", master=peers))


def _pytorch_job(env: Mapping[str, str]) -> Hints:
    if "PET_NNODES" in env and "PET_NODE_RANK" in env:  # newer operators count processes in WORLD_SIZE
        return read_variables(env, nnodes="PET_NNODES", rank="PET_NODE_RANK")
    return read_variables(env, nnodes="WORLD_SIZE", rank="RANK") if "WORLD_SIZE" in env else {}


def _leader_worker_set(env: Mapping[str, str]) -> Hints:
    return read_variables(env, nnodes="LWS_GROUP_SIZE", rank="LWS_WORKER_INDEX", master="LWS_LEADER_ADDRESS")


def _volcano(env: Mapping[str, str]) -> Hints:
    index = "VC_TASK_INDEX" if "VC_TASK_INDEX" in env else "VK_TASK_INDEX"
    if index not in env:
        return {}
    tasks = [match[1] for name in env if (match := re.fullmatch(r"VC_(\w+)_HOSTS", name))]
    if len(tasks) == 1:
        count, hosts_variable = f"VC_{tasks[0]}_NUM", f"VC_{tasks[0]}_HOSTS"
        return _first_is_master(read_variables(env, rank=index, nnodes=count, master=hosts_variable))
    if not tasks:
        return read_variables(env, rank=index)
    # The index counts within a task, so find this pod among the hosts of all tasks, a master task first.
    tasks.sort(key=lambda task: (task != "MASTER", task))
    hosts = [host for task in tasks for host in env[f"VC_{task}_HOSTS"].split(",") if host]
    pods, pod = [host.split(".")[0] for host in hosts], _pod_name(env)
    hints = {"nnodes": Given(str(len(hosts)), "VC_*_HOSTS"), "master": Given("".join(hosts[:1]), "VC_*_HOSTS")}
    return hints | ({"rank": Given(str(pods.index(pod)), "VC_*_HOSTS")} if pod in pods else {})


def _slurm(env: Mapping[str, str]) -> Hints:
    """SLURM_NODEID counts within the step, which may have fewer nodes than the job."""
    scope = "STEP" if env.get("SLURM_STEP_NUM_NODES") and env.get("SLURM_STEP_NODELIST") else "JOB"
    hints = read_variables(
        env, nnodes=f"SLURM_{scope}_NUM_NODES", rank="SLURM_NODEID", master=f"SLURM_{scope}_NODELIST"
    )
    return _first_is_master(hints, _first_slurm_host)
