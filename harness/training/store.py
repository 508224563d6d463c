"""This worker's connections to Paddle's TCP store."""

import json
import os
import socket
from typing import Any

import psutil
from paddle.base import core

_FOR_EVER_S = 10**6


def _address() -> tuple[str, int]:
    host, _, port = os.environ["PADDLE_MASTER"].rpartition(":")
    return host, int(port)


def send_at_once(port: int) -> None:
    """Paddle sends a request in several small writes. Without this, TCP holds the later ones back for 40 ms."""
    process = psutil.Process()
    for connection in (getattr(process, "net_connections", None) or process.connections)("tcp"):
        if connection.raddr and connection.raddr.port == port:
            with socket.fromfd(connection.fd, connection.family, connection.type) as own:
                own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                own.setblocking(True)  # as it was, even if a library has set a default timeout


def connect(rank_count: int) -> None:
    """Open the connection that fleet will use. Rank 0 starts the store, and waits for the others."""
    if rank_count > 1:
        core.create_or_get_global_tcp_store()
        send_at_once(_address()[1])


class NoticeBoard:
    """JSON values that all ranks can read. It has its own connection, so another thread may use it."""

    def __init__(self, rank_count: int) -> None:
        self._own: dict[str, Any] = {}
        self._store = None
        if rank_count > 1:
            # With a world size of 0, the store does not count this connection as a rank.
            self._store = core.TCPStore(*_address(), is_master=False, world_size=0, timeout=_FOR_EVER_S)
            send_at_once(_address()[1])

    def post(self, key: str, value: Any) -> None:
        if self._store:
            self._store.set(f"harness/board/{key}", json.dumps(value))
        else:
            self._own[key] = value

    def wait_for(self, key: str) -> Any:
        """The deadline is the agent's hang limit. Read each key once."""
        return json.loads(self._store.get(f"harness/board/{key}")) if self._store else self._own.pop(key)
