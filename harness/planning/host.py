"""How much memory the processes of this container may use."""

from pathlib import Path

import psutil

from netprobe.observe.sysfs import read_int

# cgroup v2 and v1, as a container sees its own group.
_LIMIT_FILES = ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit_bytes(root: Path = Path("/")) -> int:
    limits = (read_int(root / name) for name in _LIMIT_FILES)
    return min([psutil.virtual_memory().total, *filter(None, limits)])
