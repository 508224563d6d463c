"""Check each node's resource limits, and the settings and versions that must be the same on all nodes."""

from collections.abc import Iterator

from netprobe.decide.nic_findings import spread
from netprobe.records.findings import Finding, Severity
from netprobe.records.inventory import Node

GIB = 2**30
MIN_MEMLOCK_BYTES = 16 * GIB
"""RDMA pins its buffers. BKCL's real need is not published, so this only catches limits left at a default."""
MIN_SHM_BYTES = GIB
MIN_FREE_BYTES = GIB
MIN_OPEN_FILES = 4096
MAX_CLOCK_SKEW_S = 5.0
MEMLOCK_FIX = "Docker: `--ulimit memlock=-1`. Kubernetes: `securityContext.capabilities.add: [IPC_LOCK]`."


def size(count: int) -> str:
    """Format a number of bytes as KiB, MiB or GiB."""
    unit, scale = ("GiB", GIB) if count >= GIB else ("MiB", 2**20) if count >= 2**20 else ("KiB", 2**10)
    return f"{count / scale:.0f} {unit}"


def mismatches(nodes: list[Node]) -> Iterator[Finding]:
    """Yield an error if the nodes do not run the same job. The probes are then skipped."""
    keys = dict.fromkeys(key for node in nodes for key in node.agreed)
    differing = {key: found for key in keys if (found := spread({n.rank: n.agreed.get(key, "unset") for n in nodes}))}
    if differing:
        odd = sorted({rank for ranks, _ in differing.values() for rank in ranks})
        details = ". ".join(f"{key} is {text}" for key, (_, text) in list(differing.items())[:5])
        fix = "Run the same command with the same recipe and files on every node."
        yield Finding("job-mismatch", "error", odd, f"the nodes do not run the same job: {details}", fix)


def version_drift(nodes: list[Node]) -> Iterator[Finding]:
    """Yield a finding for each piece of software whose version differs between nodes."""
    versions = [{**node.versions, "the XPU driver": node.cards.driver} for node in nodes]
    for name in versions[0]:
        known = {rank: value for rank, own in enumerate(versions) if (value := own.get(name))}
        if found := spread(known):
            severity: Severity = "error" if name in ("fleet-harness", "Paddle") else "warning"
            fix = "Install one driver on all hosts." if "driver" in name else "Use one image on all nodes."
            yield Finding("version-drift", severity, found[0], f"{name} is {found[1]}", fix)


def host_findings(node: Node, uses_rdma: bool, required: bool) -> Iterator[Finding]:
    """Yield the findings about one node's limits, free space and clock."""
    host, here = node.host, [node.rank]
    if uses_rdma and host.memlock_bytes is not None and host.memlock_bytes < MIN_MEMLOCK_BYTES:
        message = f"RDMA must pin memory, but the limit is {size(host.memlock_bytes)} and IPC_LOCK is not granted"
        yield Finding("memlock-low", "error" if required else "warning", here, message, MEMLOCK_FIX)
    if host.shm_bytes is not None and host.shm_bytes < MIN_SHM_BYTES:
        message = f"/dev/shm has only {size(host.shm_bytes)} free; data loaders die of SIGBUS when it fills"
        fix = "Docker: `--shm-size 64g`. Kubernetes: an emptyDir with `medium: Memory` at /dev/shm."
        yield Finding("shm-small", "warning", here, message, fix)
    if host.open_files < MIN_OPEN_FILES:
        message = f"only {host.open_files} files may be open, and rank 0 holds a connection for every worker"
        yield Finding("nofile-low", "warning", here, message, "Docker: `--ulimit nofile=65536`.")
    if host.free_bytes is not None and host.free_bytes < MIN_FREE_BYTES:
        message = f"output_dir has only {size(host.free_bytes)} free"
        yield Finding("storage-low", "warning", here, message, "Make room, or set output_dir to a larger volume.")
    if abs(node.clock_skew_s) > MAX_CLOCK_SKEW_S:
        message = f"the clock is {node.clock_skew_s:+.0f} s from node 0's, so the logs' times mislead"
        yield Finding("clock-skew", "warning", here, message, "Turn on NTP on the hosts: `timedatectl set-ntp true`.")


def storage_findings(sees_mark: list[bool], needed: bool) -> Iterator[Finding]:
    """Report the nodes that do not see node 0's marker file in the output folder."""
    if apart := [rank for rank, sees in enumerate(sees_mark) if not sees]:
        message = "output_dir is not the folder that node 0 has, so each node keeps its own part of a checkpoint"
        fix = "Mount one shared volume there on all nodes; otherwise a replaced node cannot resume."
        if needed:
            fix = "Mount one shared volume there on all nodes: cluster.spares and cluster.min_nodes need it."
        yield Finding("storage-not-shared", "error" if needed else "warning", apart, message, fix)
