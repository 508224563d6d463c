"""The recipe's `cluster`, `network` and `recovery` sections. None of them changes what a run computes."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from harness.recipe.fields import Count, Section
from netprobe.control.place import MAX_NODES, split_endpoint
from netprobe.records.findings import CODES, JOIN_CODES
from netprobe.records.settings import DEFAULT_JOIN_TIMEOUT_S, check_nic_name
from netprobe.support.errors import nearest_hint


def _check_endpoint(text: str) -> str:
    split_endpoint(text)
    return text


def _check_ignorable(code: str) -> str:
    if code in JOIN_CODES:
        raise ValueError(f"{code} cannot be ignored: without all its nodes a job cannot start")
    if code not in CODES:
        raise ValueError(f"not a preflight code{nearest_hint(code, CODES)}")
    return code


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) and value != "auto" else value


NicName = Annotated[str, AfterValidator(check_nic_name)]
Seconds = Annotated[float, Field(gt=0, le=10**7)]


class Cluster(Section):
    """The nodes. The command line wins over the environment, and that over the recipe."""

    nnodes: int | None = Field(default=None, ge=1, le=MAX_NODES)
    """Number of nodes. Unless given: `NNODES` or the platform's count, else 1."""
    node_rank: int | None = Field(default=None, ge=0)
    """This node's rank, for the command line. Unless given: `NODE_RANK` or the platform's."""
    nproc_per_node: Count | Literal["auto"] = "auto"
    """Workers on each node. `auto` is one for each visible card; on CPU, as few as the layout needs."""
    master: Annotated[str, AfterValidator(_check_endpoint)] | None = None
    """Node 0 as `host` or `host:port`. The port is 8090 unless given."""
    device: Literal["auto", "xpu", "cpu"] = "auto"
    """`auto` is `xpu` where there is any sign of cards: devices, the driver, xpu-smi or an XPU build of Paddle."""
    card_test: bool = True
    """Run a small checked kernel on every card before each attempt. A dead card answers every query normally."""
    join_timeout: Seconds = DEFAULT_JOIN_TIMEOUT_S
    """Seconds to wait for all nodes, and for a lost one to be replaced."""


class Network(Section):
    """What preflight may choose."""

    socket_ifname: NicName = "auto"
    """The NIC for TCP. A name is a pin: verified, never replaced."""
    rdma: Literal["auto", "required", "off"] = "auto"
    """`auto` leaves dead rails out with a warning; `required` stops instead."""
    rdma_nics: Annotated[list[NicName] | Literal["auto"], BeforeValidator(_split_commas)] = "auto"
    """The rails' netdevs, each once or one for each card. A list is a pin."""
    store_port: Annotated[int, Field(ge=1, le=65535)] | Literal["auto"] = "auto"
    """The port of Paddle's TCP store. `auto` is the first usable one above the master port."""
    store_relay: bool = True
    """Carry the workers' store connections through the agent, which redials when they are cut."""
    all_pairs: bool = False
    """Test every pair of nodes, also beyond 16 nodes."""
    ignore: Annotated[list[Annotated[str, AfterValidator(_check_ignorable)]], BeforeValidator(_split_commas)] = Field(
        default_factory=list
    )
    """Preflight codes that become warnings."""


class Recovery(Section):
    """What happens after a failure."""

    max_restarts: int | None = Field(default=None, ge=0)
    """Restarts before giving up. Unless given: 3, and 0 for `command`, which may not resume."""
    hang_timeout: Seconds = 1800
    """Seconds without progress that count as a hang."""
    stop_timeout: Seconds = 300
    """Seconds that workers get to save after SIGTERM, before they are killed."""
