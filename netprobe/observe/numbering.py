"""Work out which physical card the runtime means by card 0, 1, 2...

A card has three numbers, and they differ: xpu-smi's index, the minor number N of /dev/xpuN, and the OAM id.
The runtime counts the cards whose /dev/xpuN it has, from 0. It orders them by xpu-smi's index, or by OAM id with
CUDA_DEVICE_ORDER=OAM_ID.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from netprobe.observe.smi_parsing import SmiCard, sysfs_bus_id
from netprobe.observe.sysfs import children, read

ORDER_VARIABLE = "CUDA_DEVICE_ORDER"


@dataclass(frozen=True)
class Numbering:
    bus_ids: list[str]
    """The cards' bus ids, in the runtime's order. An empty string means that the card is not identified."""
    doubt: str | None = None
    """Why the list is not certain."""


def device_nodes(root: Path) -> list[int]:
    """List the minor numbers of the cards that this container was given."""
    return [int(node.name[3:]) for node in children(root / "dev") if re.fullmatch(r"xpu[0-9]{1,4}", node.name)]


def number_cards(root: Path, on_bus: list[str], smi: dict[str, SmiCard], env: Mapping[str, str]) -> Numbering:
    """List this container's cards in the order in which the runtime numbers them."""
    minors = device_nodes(root)
    own = _own_cards(root, on_bus, smi, minors)
    if not all(own.bus_ids):
        return own
    known = [smi[bus_id] for bus_id in own.bus_ids if bus_id in smi]
    order = {bus_id: card.index for bus_id, card in smi.items()}
    if env.get(ORDER_VARIABLE) == "OAM_ID" and len(own.bus_ids) > 1:
        if len(known) < len(own.bus_ids) or any(card.oam_id is None for card in known):
            doubt = f"{ORDER_VARIABLE}=OAM_ID orders them by OAM id, and `xpu-smi -q` did not give the ids"
            return Numbering([""] * len(own.bus_ids), doubt)
        order = {bus_id: card.oam_id or 0 for bus_id, card in smi.items()}
    if len(known) < len(own.bus_ids):  # xpu-smi's index follows the bus
        return Numbering(sorted(own.bus_ids), own.doubt)
    return Numbering(sorted(own.bus_ids, key=order.__getitem__), own.doubt)


def _own_cards(root: Path, on_bus: list[str], smi: dict[str, SmiCard], minors: list[int]) -> Numbering:
    """Find this container's cards, in any order. Sysfs always shows all of the host's."""
    if len(minors) >= len(on_bus):
        return Numbering(on_bus)
    if len(smi) == len(minors):  # xpu-smi shows only our cards; its minor numbers may then be renumbered too
        return Numbering(list(smi))
    by_minor = {card.minor: bus_id for bus_id, card in smi.items()}
    if by_minor.keys() >= set(minors):
        return Numbering([by_minor[minor] for minor in minors])
    problem = f"the container has {len(minors)} of the host's {len(on_bus)} cards, and `xpu-smi -q` did not say which"
    guesses = [_driver_bus_id(root, minor) for minor in minors]
    if set(guesses) <= set(on_bus):
        return Numbering(guesses, f"{problem}; /proc/kunlun/devN is taken to be /dev/xpuN, which is not confirmed")
    return Numbering([""] * len(minors), problem)


def _driver_bus_id(root: Path, number: int) -> str:
    address = re.search(r"DeviceAddr:(.*)", read(root / f"proc/kunlun/dev{number}/info"))
    return (address and sysfs_bus_id(address[1])) or ""
