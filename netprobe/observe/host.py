"""Read the host's resource limits, free space, hostname and software versions."""

import asyncio
import contextlib
import os
import re
import resource
import shutil
import socket
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from netprobe.observe.sysfs import captured_or_live, read
from netprobe.records.inventory import Host
from netprobe.records.probes import RDMA_PROGRAMS
from netprobe.support.version import VERSION
from netprobe.support.waiting import NETWORK_ERRORS, in_thread

HOSTNAME_TIMEOUT_S = 1.0
_RISKY_SETTINGS = {"XPU_EVENT_KL3_ENABLE": "1"}
_CAP_IPC_LOCK = 14
_ENOUGH_OPEN_FILES = 65536


def raise_soft_limits() -> None:
    """Raise the soft limits on open files and locked memory, for the probes and for the workers."""
    with contextlib.suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH_OPEN_FILES)), hard))
        _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


async def resolve_hostname() -> str | None:
    """Return the IPv4 address of this host's name, or None if the lookup fails or is too slow."""
    try:
        return await asyncio.wait_for(in_thread(socket.gethostbyname, socket.gethostname()), HOSTNAME_TIMEOUT_S)
    except (*NETWORK_ERRORS, UnicodeError):
        return None


def read_host(root: Path, env: Mapping[str, str], output_dir: Path | None, hostname_address: str | None) -> Host:
    limits = read(captured_or_live(root, "proc/self/limits"))
    capabilities = re.search(r"CapEff:\s*([0-9a-f]+)", read(captured_or_live(root, "proc/self/status")))
    may_lock = capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1
    memlock, open_files = (re.search(rf"Max {name}\s+([0-9]+)", limits) for name in ("locked memory", "open files"))
    return Host(
        memlock_bytes=int(memlock[1]) if memlock and not may_lock else None,
        open_files=int(open_files[1]) if open_files else _ENOUGH_OPEN_FILES,
        shm_bytes=_free_bytes(captured_or_live(root, "dev/shm")),
        free_bytes=_free_bytes(output_dir) if output_dir else None,
        hostname_address=hostname_address,
        proxy_variables=sorted(name for name in env if re.fullmatch(r"(?i)(https?|all)_proxy", name) and env[name]),
        no_proxy=",".join(filter(None, (env.get("no_proxy"), env.get("NO_PROXY")))),
        rdma_programs=[name for name in RDMA_PROGRAMS if root == Path("/") and shutil.which(name)],
        risky_settings=[f"{name}={value}" for name, value in _RISKY_SETTINGS.items() if env.get(name) == value],
    )


def _free_bytes(folder: Path) -> int | None:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return None


def paddle_version(search_path: Iterable[str]) -> str | None:
    """Return the installed Paddle's version, from its metadata folder's name. Importing Paddle takes seconds."""
    return next((version for _, version in _installed_paddles(search_path)), None)


def has_xpu_paddle(search_path: Iterable[str]) -> bool:
    return any(build == "xpu" for build, _ in _installed_paddles(search_path))


def _installed_paddles(search_path: Iterable[str]) -> Iterator[tuple[str | None, str]]:
    """Yield the build (None for the CPU build) and the version of each installed Paddle."""
    for folder in search_path:
        with contextlib.suppress(OSError):
            for name in os.listdir(folder or "."):
                if match := re.fullmatch(r"paddlepaddle(?:_(\w+))?-(.+)\.dist-info", name):
                    yield match[1], match[2]


def read_versions() -> dict[str, str]:
    python = ".".join(map(str, sys.version_info[:2]))
    return {"fleet-harness": VERSION, "Python": python, "Paddle": paddle_version(sys.path) or "none"}
