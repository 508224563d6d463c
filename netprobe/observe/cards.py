"""The P800 cards that this container may use."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from netprobe.observe.sysfs import children, pci_distance, read
from netprobe.observe.xpu_smi import Smi, sysfs_bus_id
from netprobe.records import Card, Cards

KUNLUNXIN = "0x2057"
VISIBILITY_VARIABLES = ("XPULINK_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
"""In the order in which Paddle's launcher reads them."""


def visibility_exports(env: Mapping[str, str], cards: Iterable[object]) -> dict[str, str]:
    """The variables that show just these cards. The first is not ours to add, but one that is set would win."""
    names = (name for name in VISIBILITY_VARIABLES if name in env or name != "XPULINK_VISIBLE_DEVICES")
    return dict.fromkeys(names, ",".join(map(str, cards)))


def cards_on_bus(root: Path) -> list[Path]:
    """By vendor, since the OAM module's device id is not known."""
    return [
        device
        for device in sorted(children(root / "sys/bus/pci/devices"))
        if read(device / "vendor") == KUNLUNXIN and not read(device / "class").startswith("0x06")  # not a bridge
    ]


def read_cards(root: Path, env: Mapping[str, str], smi: Smi | None = None) -> Cards:
    smi = smi or Smi()
    on_bus = cards_on_bus(root)
    if not on_bus:
        return Cards()
    numbers = _device_numbers(root, on_bus)
    given = [device for device in on_bus if (root / f"dev/xpu{numbers[device.name]}").exists()]
    if all(device.name in smi.indexes for device in given):
        numbers = smi.indexes
    rdma_devices = children(root / "sys/class/infiniband")
    cards = [
        Card(
            index,
            device.name,
            {rdma.name: pci_distance(device, rdma / "device") for rdma in rdma_devices}
            | smi.distances.get(smi.indexes.get(device.name, -1), {}),
            smi.used_mib.get(device.name),
            smi.uncorrected_errors.get(device.name),
        )
        # A container that was given some of the cards counts them from 0.
        for index, device in enumerate(sorted(given, key=lambda device: numbers[device.name]))
    ]
    visible, problem = _select_visible(cards, env)
    if not cards or not (root / "dev/xpuctrl").exists():
        visible, problem = [], f"{len(on_bus)} cards are on the PCI bus, but /dev/xpu0... or /dev/xpuctrl is missing"
    version = re.search(r"[0-9]+(\.[0-9]+)+", read(root / "proc/kunlun/version"))
    return Cards(visible, len(on_bus), problem, smi.failure, version[0] if version else smi.driver)


def _device_numbers(root: Path, on_bus: list[Path]) -> dict[str, int]:
    """The N of /dev/xpuN: the driver's own word, else the order on the bus."""
    told = {}
    for folder in children(root / "proc/kunlun"):
        address = re.search(r"DeviceAddr:(.*)", read(folder / "info"))
        if address and re.fullmatch(r"dev[0-9]+", folder.name):
            told[sysfs_bus_id(address[1]) or ""] = int(folder.name[3:])
    in_order = {device.name: number for number, device in enumerate(on_bus)}
    return told if in_order.keys() <= told.keys() else in_order


def _select_visible(cards: list[Card], env: Mapping[str, str]) -> tuple[list[Card], str | None]:
    name = next((name for name in VISIBILITY_VARIABLES if name in env), None)
    if name is None or env[name] == "all":
        return cards, None
    if not env[name].strip():
        return [], f"{name} is set but blank, which hides every card"
    by_index = {str(card.index): card for card in cards}
    wanted = [word.strip() for word in env[name].split(",") if word.strip()]
    if len(set(wanted)) < len(wanted) or not set(wanted) <= by_index.keys():
        return [], f"{name}={env[name]} does not list distinct cards from 0 to {len(cards) - 1}"
    return [by_index[word] for word in wanted], None
