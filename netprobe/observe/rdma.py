"""Read the RDMA ports, and find the network interface in this container that belongs to each."""

import ipaddress
import re
from pathlib import Path

from netprobe.observe.sysfs import BUS_ID, children, read, read_int
from netprobe.records.inventory import Nic, RdmaPort


def read_rdma_ports(root: Path, nics: list[Nic]) -> list[RdmaPort]:
    """List the RDMA ports. A port with several interfaces (VLANs, macvlans) is listed once for each."""
    ports = []
    for device in children(root / "sys/class/infiniband"):
        bus_id = (device / "device").resolve().name
        for port in children(device / "ports"):
            if not port.name.isdigit():
                continue
            rate = re.match(r"[0-9]+(\.[0-9]+)?", read(port / "rate"))
            ethernet = read(port / "link_layer") != "InfiniBand"
            # On InfiniBand an interface only gives the rail a name, so it needs no address.
            named = [nic.name for nic in nics if nic.address or not ethernet]
            served: dict[str | None, int | None] = {
                name: None for name in named if _belongs_to_port(root, name, device, int(port.name))
            }
            served.update(_slots_by_nic(port, nics))
            ports += [
                RdmaPort(
                    device.name,
                    int(port.name),
                    state=read(port / "state").rpartition(" ")[2] or "UNKNOWN",
                    ethernet=ethernet,
                    rate_gbps=float(rate[0]) if rate else 0.0,
                    netdev=netdev,
                    gid_index=gid_index,
                    device_node=_has_device_node(root, device),
                    bus_id=bus_id if BUS_ID.fullmatch(bus_id) else "",
                )
                for netdev, gid_index in (served or {None: None}).items()
            ]
    return ports


def _slots_by_nic(port: Path, nics: list[Nic]) -> dict[str, int | None]:
    """Map each NIC that has an address in the port's GID table to its RoCE v2 GID index, if any.

    Entries are matched by address: the table has gaps, and other pods' entries can have our interface's name.
    """
    owners = {address: nic for nic in nics if not nic.loopback for address in nic.addresses}
    slots: dict[str, int | None] = {}
    for slot in children(port / "gids"):
        try:
            mapped = ipaddress.IPv6Address(read(slot)).ipv4_mapped
        except ValueError:
            continue
        if nic := owners.get(str(mapped)):
            slots.setdefault(nic.name, None)
            better = slots[nic.name] is None or str(mapped) == nic.address
            if better and slot.name.isdigit() and "v2" in read(port / "gid_attrs/types" / slot.name):
                slots[nic.name] = int(slot.name)
    return slots


def _belongs_to_port(root: Path, netdev: str, device: Path, port: int, depth: int = 0) -> bool:
    """Return whether an interface belongs to this RDMA port, directly or through a VLAN, bond or macvlan.

    This also works for a port without a GID, such as one that is down.
    """
    folder = root / "sys/class/net" / netdev
    if (folder / "device/infiniband" / device.name).exists() or (device / "device/net" / netdev).exists():
        return len(children(device / "ports")) == 1 or read_int(folder / "dev_port") in (None, port - 1)
    if read(device / "parent") == netdev:  # soft-RoCE
        return True
    lower = [path.name.removeprefix("lower_") for path in children(folder) if path.name.startswith("lower_")]
    return depth < 4 and any(_belongs_to_port(root, name, device, port, depth + 1) for name in lower)


def _has_device_node(root: Path, device: Path) -> bool:
    verbs = children(root / "sys/class/infiniband_verbs")
    names = [entry.name for entry in verbs if read(entry / "ibdev") == device.name]
    names += [entry.name for entry in children(device / "device/infiniband_verbs")]
    present = [node.name for node in children(root / "dev/infiniband") if node.name.startswith("uverbs")]
    return any(name in present for name in names) if names else bool(present)
