"""Build this node's environment variables from the preflight's result.

Each variable comes with the reason for its value. docs/reference/variables.md lists the sources.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from netprobe.decide.verdict import Assignment, Verdict
from netprobe.observe.node import RAIL_VARIABLES, SOCKET_VARIABLES
from netprobe.observe.visibility import visibility_exports
from netprobe.records.inventory import Node
from netprobe.records.settings import Settings
from netprobe.support.decoding import ProtocolError

_RDMA_SWITCHES = ("BKCL_USE_RDMA", "BKCL_ENABLE_XDR")


@dataclass(frozen=True)
class Export:
    """The value of one environment variable, and the reason for it."""

    value: str | None
    """None unsets the variable."""
    reason: str


Exports = dict[str, Export]


def exports_for(node: Node, verdict: Verdict, settings: Settings, inherited: Mapping[str, str]) -> Exports:
    """Build this node's variables for sockets, cards, rails and proxies. The recipe's `env` overrides them."""
    if not verdict.ports:
        raise ProtocolError("the verdict has no store port")
    own = verdict.assignment(node.rank)
    _check_selection(node, own)
    exports = _sockets(node, own, settings, len(verdict.assignments)) | _cards(own, settings.apply_env(inherited))
    if own.socket_nic and "NCCL_SOCKET_IFNAME" in inherited:
        exports["NCCL_SOCKET_IFNAME"] = Export(own.socket_nic, "it was inherited, and now follows BKCL_SOCKET_IFNAME")
    if verdict.leaves_rails_to_bkcl and not node.wishes.pinned_rails:
        exports |= dict.fromkeys(_RDMA_SWITCHES, Export("1", "turns RDMA on; BKCL chooses the InfiniBand ports"))
    else:
        exports |= _rails(node, own, settings, inherited)
    if node.host.proxy_variables and node.host.no_proxy != "*":
        peers = [assignment.address for assignment in verdict.assignments]
        exempt = ",".join(dict.fromkeys(filter(None, [*node.host.no_proxy.split(","), "127.0.0.1", *peers])))
        exports |= dict.fromkeys(("no_proxy", "NO_PROXY"), Export(exempt, "the job's nodes bypass the proxy"))
    return exports | {name: Export(value, "set by the recipe's env") for name, value in settings.env.items()}


def values_of(exports: Exports) -> dict[str, str | None]:
    return {name: export.value for name, export in exports.items()}


def _check_selection(node: Node, own: Assignment) -> None:
    """Raise ProtocolError if node 0 assigned NICs or cards that this node does not have."""
    nics = {None, node.wishes.pinned_nic, *(nic.name for nic in node.nics)}
    if not nics.issuperset([own.socket_nic, *own.rails]):
        raise ProtocolError("the verdict names a NIC that this node does not have")
    if sorted(own.cards) != sorted(card.index for card in node.cards.visible):
        raise ProtocolError("the verdict names other cards than this node's")


def _sockets(node: Node, own: Assignment, settings: Settings, nnodes: int) -> Exports:
    if not own.socket_nic:
        return {}
    if node.wishes.pinned_nic:
        reason = "pinned by network.socket_ifname"
    elif own.socket_nic == node.wishes.preferred_nic:
        reason = f"as {node.wishes.preferred_by} asked"
    elif own.address.startswith("127."):
        reason = "all workers are on this machine"
    elif nnodes == 1:
        reason = "the management NIC; there is no peer to test it with"
    else:
        reason = (
            "the likeliest NIC, not tested" if settings.skip_probes else f"the best NIC in the probes ({own.address})"
        )
    return dict.fromkeys(SOCKET_VARIABLES, Export(own.socket_nic, reason))


def _cards(own: Assignment, env: Mapping[str, str]) -> Exports:
    reason = "ordered so that equal local ranks share a rail on all nodes"
    return {name: Export(order, reason) for name, order in visibility_exports(env, own.cards).items() if own.cards}


def _rails(node: Node, own: Assignment, settings: Settings, inherited: Mapping[str, str]) -> Exports:
    rails, why = own.rails, "each card's nearest working rail" if own.cards else "the working rails; there is no card"
    pinned = node.wishes.pinned_rails
    if pinned and settings.rdma != "off":
        why = "pinned by network.rdma_nics"
        if not set(pinned) <= set(rails) and len(set(rails)) < min(len(set(pinned)), len(own.cards) or len(pinned)):
            rails = pinned  # a pin is never replaced, not even when its failure is ignored
    if not rails:
        why = "network.rdma is off" if settings.rdma == "off" else "there is no working rail"
        exports = {name: Export(None, why) for name in (*RAIL_VARIABLES, "BKCL_GID_INDEX") if name in inherited}
        switches = [name for name in _RDMA_SWITCHES if own.cards or name in inherited]
        return exports | dict.fromkeys(switches, Export("0", f"{why}; that 0 makes BKCL use TCP is unverified"))
    # Newer XCCL prefers the second list, so one that the operator sets must reach both.
    forced = next((value for name in RAIL_VARIABLES if (value := settings.env.get(name))), None)
    listed = Export(forced, "follows the recipe's env") if forced else Export(",".join(rails), why)
    exports = dict.fromkeys(reversed(RAIL_VARIABLES), listed)
    exports |= dict.fromkeys(_RDMA_SWITCHES, Export("1", "turns RDMA between nodes on"))
    used = (listed.value or "").split(",")
    slots = {port.gid_index for port in node.rdma if port.netdev in used and port.state == "ACTIVE"} - {None}
    if len(slots) == 1:
        exports["BKCL_GID_INDEX"] = Export(str(slots.pop()), "the RoCE v2 slot of every rail's own IPv4 address")
    elif "BKCL_GID_INDEX" in inherited:
        exports["BKCL_GID_INDEX"] = Export(None, "no one index fits all rails")
    return exports
