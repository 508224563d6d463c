"""Stand-ins for absent hardware: sysfs trees with P800 cards and RoCE NICs, and an `xpu-smi`."""

import ipaddress
import os
import shutil
from pathlib import Path

from tests.rigs.pods import address

RAILS = ("xgbe2", "xgbe3", "xgbe4", "xgbe5")


class Sysroot:
    def __init__(self, root):
        self.root = Path(root)
        self.write("proc/self/limits", "Max open files 65536 65536 files\nMax locked memory unlimited unlimited bytes")
        self.write("proc/self/status", "CapEff:\t00000000a80425fb")  # Docker's default set, without IPC_LOCK

    def write(self, relative, text=""):
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def link(self, relative, target):
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent) if os.path.isabs(target) else target)

    def remove(self, relative):
        path = self.root / relative
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def _pci_device(self, switch, slot, vendor):
        """Switches 0 and 1 are on NUMA node 0, the others on node 1."""
        bus = 0x20 * (switch + 1)
        bus_id = f"0000:{bus + 3 + slot:02x}:00.0"
        bridges = f"pci0000:{bus:02x}/0000:{bus:02x}:01.0/0000:{bus + 1:02x}:00.0/0000:{bus + 2:02x}:{slot:02x}.0"
        folder = f"sys/devices/{bridges}/{bus_id}"
        self.write(f"{folder}/vendor", vendor)
        self.write(f"{folder}/numa_node", min(switch // 2, 1))
        self.link(f"sys/bus/pci/devices/{bus_id}", self.root / folder)
        return self.root / folder

    def add_cards(self, count=8):
        """PCIe cards, two on each switch. p800_host.py has the OAM modules."""
        self.write("dev/xpuctrl")
        self.write("proc/kunlun/version", "5.0.21.21")
        for card in range(count):
            device = self._pci_device(card // 2, card % 2, "0x2057")
            self.write(device / "device", "0x3686")
            self.write(f"proc/kunlun/dev{card}/info", f"DeviceAddr:     {device.name}")
            self.write(f"dev/xpu{card}")
        return self

    def add_roce(self, device, netdev, ipv4, switch=4, slot=3, state="4: ACTIVE", rate=200, physical=True, pci=None):
        """`slot` holds the IPv4 RoCE v2 GID; the one before it, v1; the two before those, the link-local pair."""
        number = len(list(self.root.glob("sys/class/infiniband/*")))
        pci = pci or self._pci_device(switch, 2 + number, "0x15b3")
        self.link(f"sys/class/infiniband/{device}/device", pci)
        if physical:
            (pci / "infiniband" / device).mkdir(parents=True)
            self.link(f"sys/class/net/{netdev}/device", pci)
        port = f"sys/class/infiniband/{device}/ports/1"
        for name, text in (("state", state), ("link_layer", "Ethernet"), ("rate", f"{rate} Gb/sec (4X HDR)")):
            self.write(f"{port}/{name}", text)
        for empty in range(16):
            self.write(f"{port}/gids/{empty}", ":".join(["0000"] * 8))
        if ipv4:
            self.add_gids(device, netdev, ipv4, slot)
        self.write(f"sys/class/infiniband_verbs/uverbs{number}/ibdev", device)
        self.write(f"dev/infiniband/uverbs{number}")
        return self

    def add_gids(self, device, netdev, ipv4, slot):
        port = f"sys/class/infiniband/{device}/ports/1"
        mapped = f"0000:0000:0000:0000:0000:ffff:{ipaddress.IPv4Address(ipv4).packed.hex(':', 2)}"
        for offset, gid in enumerate(["fe80:0000:0000:0000:0a0b:0cff:fe0d:0e0f"] * 2 + [mapped] * 2, slot - 3):
            self.write(f"{port}/gids/{offset}", gid)
            self.write(f"{port}/gid_attrs/types/{offset}", "RoCE v2" if (slot - offset) % 2 == 0 else "IB/RoCE v1")
            self.write(f"{port}/gid_attrs/ndevs/{offset}", netdev)


def p800_node(root, pod, switches=(0, 1, 2, 3), cards=8):
    """Eight cards and four rails that match a pod's NICs; eth0 has GIDs too. `switches` is where each rail sits."""
    sysroot = Sysroot(root).add_cards(cards) if cards else Sysroot(root)
    sysroot.add_roce("mlx5_0", "eth0", address(pod))
    for network, (rail, switch) in enumerate(zip(RAILS, switches, strict=True), 1):
        sysroot.add_roce(f"mlx5_{network}", rail, address(pod, network), switch)
    return sysroot


def write_xpu_smi(folder, bus_ids, used_mib=None, uncorrected=None, topology=""):
    """Model-written output in the vendor tool's layouts. Card `i` is at `bus_ids[i]`."""
    machine, query = [], ["====XPUSMI LOG====", "", "Driver Version            : 5.0.21.21"]
    for index, bus_id in enumerate(f"0000{bus_id.upper()}" for bus_id in bus_ids):
        used = (used_mib or {}).get(index, 0)
        clocks, rest = " ".join(["1450"] * 6), " ".join(["0"] * 10)
        machine.append(f'{bus_id} 0 {index} SN{index} 37 0 0 0 86 {clocks} 0 96 {used} 98304 0 1.0:2 "P800 OAM" {rest}')
        query += [f"XPU {bus_id}", "    Product Name          : P800 OAM", "    ECC Errors", "        Volatile"]
        query += [f"            DRAM Uncorrectable : {(uncorrected or {}).get(index, 0)}", "        Aggregate"]
        query += ["            DRAM Uncorrectable : 7"]
    folder.mkdir(exist_ok=True)
    for flag, text in (("-m", "\n".join(machine)), ("-q", "\n".join(query)), ("topo", topology)):
        (folder / f"output{flag}").write_text(text + "\n")
    (folder / "xpu-smi").write_text(f'#!/bin/sh\nexec cat "{folder}/output$1"\n')
    (folder / "xpu-smi").chmod(0o755)
