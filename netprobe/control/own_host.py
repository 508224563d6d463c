"""Find this node in a list of hosts."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

from netprobe.control.platforms import Given
from netprobe.support.errors import InputError

_LOOK_UP_S = 10.0
_AT_ONCE = 32


def find_own_rank(listed: Given, patience_s: float) -> int:
    """Return this node's position in the list. Names that do not resolve yet are tried again for `patience_s`."""
    hosts, deadline = listed.text.split(","), time.monotonic() + patience_s
    hostname = socket.gethostname()
    by_name = [rank for rank, host in enumerate(hosts) if _short(host) == _short(hostname)]
    nics = psutil.net_if_addrs().values()
    own = {entry.address for nic in nics for entry in nic if entry.family == socket.AF_INET}
    resolved: dict[str, set[str]] = {}
    while True:
        resolved |= _look_up([hosts[rank] for rank in by_name] + [host for host in hosts if host not in resolved])
        by_address = [rank for rank, host in enumerate(hosts) if own & resolved.get(host, set())]
        unknown = [host for host in hosts if host not in resolved]
        # The name alone serves a container that does not have its host's address.
        if (found := by_address or by_name) or not unknown or time.monotonic() > deadline:
            break
        time.sleep(0.5)
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(
            f"{listed.source} has this node ({hostname}) twice: as {hosts[found[0]]} and as {hosts[found[1]]}. "
            "List each node once. If several nodes share these addresses on purpose, set NODE_RANK on each"
        )
    addresses = ", ".join(sorted(address for address in own if not address.startswith("127."))[:8])
    raise InputError(
        f"{listed.source} does not have this node ({hostname}; {addresses or 'only loopback'}). It has "
        f"{_some(hosts)}{f'; no address is known for {_some(unknown)}' if unknown else ''}. Add this node's name or "
        "address, or set NODE_RANK to its position"
    )


def _short(host: str) -> str:
    return host if host.replace(".", "").isdigit() else host.split(".")[0].lower()


def _some(hosts: list[str]) -> str:
    return ", ".join(hosts[:4]) + (f" and {len(hosts) - 4} more" if len(hosts) > 4 else "")


def _look_up(hosts: list[str]) -> dict[str, set[str]]:
    """Return the addresses of the hosts that resolve in time."""
    pool = ThreadPoolExecutor(_AT_ONCE)
    look_ups = {host: pool.submit(_addresses_of, host) for host in dict.fromkeys(hosts)}
    done, _ = wait(look_ups.values(), _LOOK_UP_S)
    pool.shutdown(wait=False, cancel_futures=True)
    return {host: each.result() for host, each in look_ups.items() if each in done and each.result()}


def _addresses_of(host: str) -> set[str]:
    with contextlib.suppress(OSError, UnicodeError):
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None, socket.AF_INET, socket.SOCK_STREAM)}
    return set()
