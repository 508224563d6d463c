"""How much memory the processes of this container may use."""

from pathlib import Path

import psutil

from netprobe.observe.memory import Memory
from netprobe.observe.sysfs import read_int

# cgroup v2 and v1, as a container sees its own group.
_LIMIT_FILES = ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit_bytes(root: Path = Path("/")) -> int:
    limits = (read_int(root / name) for name in _LIMIT_FILES)
    return min([psutil.virtual_memory().total, *filter(None, limits)])


def free_memory_bytes(headroom: float) -> int:
    """Return how much more this container may use, so that the share `headroom` of each limit stays free."""
    return max(min(int(limit * (1 - headroom)) - used for used, limit in Memory().uses_and_limits()), 0)
