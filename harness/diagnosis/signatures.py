"""The table of known error texts in workers' logs, and what each means. The first signature that matches is used."""

import re
from dataclasses import dataclass

PEER_FIRST = "Another rank failed first or cannot be reached: read the other nodes' logs, rank 0's first."
SHM_FIX = "Enlarge /dev/shm: Docker `--shm-size 64g`; Kubernetes, an emptyDir with `medium: Memory`."
HOST_MEMORY_FIX = "Raise the container's memory limit, or use less: fewer workers a node, no optimizer offload."
STORE_FIX = (
    "If rank 0 was alive, a sidecar or firewall cut the idle connection. Take it off the store's port, or run with"
    " `python -m harness.run -- COMMAND` and network.store_relay=true, which reconnects."
)


@dataclass(frozen=True)
class Signature:
    """A regular expression for a known error, with its failure code, explanation and fix."""

    pattern: str
    code: str
    meaning: str
    fix: str
    retry: bool = True
    """Whether a restart may help."""
    echo: bool = False
    """True for a follow-on error: one that usually results from another rank's failure."""


SIGNATURES = (
    Signature(
        r"XDNN_NO_ENOUGH_WORKSPACE|Device memory not enough|Out of memory error on|(CUDA|XPU) out of memory",
        "device-oom",
        "the card's memory is full",
        "Lower train.micro_batch_size or data.max_length, set train.recompute=true, or raise parallel.tp, pp or"
        " sharding. `--dry-run` estimates what fits.",
    ),
    Signature(
        r"Bus error|Access to an undefined portion of a memory object|insufficient shared memory",
        "worker-signal",
        "shared memory ran out, or a mapped file was cut short",
        SHM_FIX,
    ),
    Signature(
        r"\bMemoryError\b|std::bad_alloc|Cannot allocate memory|Fail to alloc memory",
        "host-oom",
        "the host's memory is full",
        HOST_MEMORY_FIX,
    ),
    Signature(
        r"No space left on device|Disk quota exceeded",
        "disk-full",
        "the disk is full",
        "Make room, or move output_dir to a larger volume, then run the same command again.",
        retry=False,
    ),
    Signature(
        r"(?i)loss contains inf or nan|\bloss (is|became) (nan|inf|not finite)\b",
        "loss-not-finite",
        "the loss is not finite",
        "Lower the learning rate, add warm-up, prefer bfloat16 to float16, and look at that step's records.",
        retry=False,
    ),
    Signature(
        r"Bind network on|uv__finish_close",
        "worker-error",
        "the store's port is taken",
        "Stop the left-over process on node 0 (`ss -ltnp`), or choose another network.store_port.",
    ),
    Signature(
        r"IPv4 network \S+ cannot be obtained",
        "worker-error",
        "the master's name does not resolve",
        "Give the master as an IPv4 address; `python -m harness.run -- COMMAND` does so.",
    ),
    Signature(
        r"environment variable \S+ is needed, but not set",
        "worker-error",
        "the worker's environment is incomplete",
        "Start the script with `python -m harness.run -- COMMAND`, and do not unset PADDLE_* in env.",
        retry=False,
    ),
    Signature(
        r"Unable to find address for",
        "worker-error",
        "gloo cannot use the NIC or hostname that it was given",
        "Remove GLOO_SOCKET_IFNAME from env, or set it to the NIC that `python -m netprobe` chooses.",
        retry=False,
    ),
    Signature(
        r"id must less than XPU count",
        "worker-error",
        "the card's index is beyond the visible cards",
        "FLAGS_selected_xpus counts within XPU_VISIBLE_DEVICES: check both, and cluster.nproc_per_node.",
        retry=False,
    ),
    Signature(
        r"BKCL dont support send to one peer multi times in one group",
        "worker-error",
        "this BKCL cannot batch pipeline transfers",
        "Set pp_configs.use_batch_p2p_comm to False, or upgrade XCCL.",
        retry=False,
    ),
    Signature(
        r"addr_window not properly set|addr_window check failed",
        "worker-error",
        "XCCL rejects this host's set-up",
        "No fix is published. Check that driver and XCCL versions match, and send the log to Kunlunxin.",
        retry=False,
    ),
    Signature(
        r"ibv_modify_qp.*No such device|Failed to modify QP \S+ to RTR",
        "worker-error",
        "RDMA has a wrong or empty GID",
        "Run `python -m netprobe` in the container, and use the BKCL_GID_INDEX and BKCL_RDMA_NICS that it prints.",
    ),
    Signature(
        # Match only real attribute names, because a misspelt name gives the same error.
        r"\b(hybrid|tensor_parallel|pipeline|sharding|amp|recompute|gradient_merge)_configs is not a attribute of "
        r"DistributedStrategy|FieldDescriptor' object has no attribute 'label'",
        "worker-error",
        "Paddle before 3.3.1 cannot start fleet with protobuf 7",
        "Run `python -m pip install 'protobuf<7'` on every node.",
        retry=False,
    ),
    Signature(
        r"ModuleNotFoundError|\bSyntaxError\b|can't open file",
        "worker-error",
        "the script cannot be loaded",
        "Correct the script or its path, or install the missing package on every node.",
        retry=False,
    ),
    Signature(
        r"TCP send error|TCP receive error|TCP connection reset by peer",
        "store-connection-cut",
        "the connection to Paddle's store on rank 0 is dead",
        STORE_FIX,
        echo=True,
    ),
    Signature(
        r"_timeout:\S+ elapsed",
        "worker-hang",
        "some ranks never joined the store",
        "Read the other nodes' logs, and test the network with `python -m netprobe` on every node.",
        echo=True,
    ),
    Signature(
        r"gloo.*(TIMEOUT|[Tt]imed out)|Timed out waiting \d+ms|collective operation timeout|Socket Timeout",
        "worker-hang",
        "a collective timed out",
        PEER_FIRST,
        echo=True,
    ),
    Signature(
        r"Broken ?[Pp]ipe|Connection ?([Rr]eset|[Rr]efused|[Aa]borted)|Connection closed by|Socket closed|"
        r"Socket unexpectedly closed|gloo/transport/|DistNetworkError|DistStoreError|\bEOFError\b|TimeoutError",
        "worker-error",
        "a connection to another rank broke",
        PEER_FIRST,
        echo=True,
    ),
    Signature(
        r"BKCL_(SYSTEM|RUNTIME|INTERNAL)_ERROR",
        "worker-error",
        "BKCL failed, as it also does when a peer is gone",
        "Read the [BKCL] or [XCCL] lines before it; env.BKCL_DEBUG=1 prints more, and `--smoke` narrows it down.",
        echo=True,
    ),
)

STORE_NOT_LISTENING = Signature(
    r"Retry to connect to \S+ while the server is not yet listening|master not ready",
    "master-unreachable",
    "it never reached the master",
    "The address is wrong, a firewall is in the way, or rank 0 never started: run `python -m netprobe` on every node.",
)
"""This text is normal while a job starts, so it counts as a failure only at the end of a log."""


def match_signature(text: str) -> Signature | None:
    return next((signature for signature in SIGNATURES if re.search(signature.pattern, text)), None)
