"""Read files in /sys and /proc, where any file may be missing or unreadable."""

import re
from pathlib import Path

BUS_ID = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def read(path: Path) -> str:
    """Return the file's text without surrounding whitespace, or an empty string if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:  # an empty GID slot gives EINVAL
        return ""


def read_int(path: Path) -> int | None:
    text = read(path)
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else None


def children(folder: Path) -> list[Path]:
    """List a folder in natural order (mlx5_2 before mlx5_10). An unreadable folder gives an empty list."""
    try:
        return sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name))
    except OSError:
        return []


def captured_or_live(root: Path, relative: str) -> Path:
    """Return the path under `root` if it exists there, and otherwise the path on the live system.

    A sysroot does not have to hold the files that describe this process and its network.
    """
    return root / relative if (root / relative).exists() else Path("/", relative)


def pci_distance(first: Path, second: Path) -> int:
    """Return the distance between two PCI devices: 0 PIX, 1 PXB, 2 PHB, 3 NODE, 4 SYS, as in `xpu-smi topo -m`."""
    chains = [
        [part for part in device.resolve().parts if re.match(r"pci[0-9a-f]+:", part) or BUS_ID.fullmatch(part)]
        for device in (first, second)
    ]
    shared = 0
    while shared < min(map(len, chains)) and chains[0][shared] == chains[1][shared]:
        shared += 1
    if shared >= 2:  # below one root port
        return 0 if max(map(len, chains)) - shared <= 2 else 1
    if shared == 1:
        return 2
    return 3 if read(first / "numa_node") == read(second / "numa_node") else 4
