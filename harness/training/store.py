"""This worker's connections to Paddle's TCP store."""

import contextlib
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


def _connections() -> list[Any]:
    process = psutil.Process()
    return (getattr(process, "net_connections", None) or process.connections)("tcp")


def keep_to_loopback(port: int) -> None:
    """Close this process's store to other machines, if all ranks have come over loopback.

    Paddle listens on every address, has no setting for that, and asks callers for no proof.
    """
    own = [each for each in _connections() if each.laddr.port == port]
    if all(each.laddr.ip.removeprefix("::ffff:") == "127.0.0.1" for each in own if each.raddr):
        for listener in (each for each in own if each.status == psutil.CONN_LISTEN):
            # Before Linux 5.7, this needs CAP_NET_RAW.
            with contextlib.suppress(OSError), socket.fromfd(listener.fd, listener.family, listener.type) as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def send_at_once(port: int) -> None:
    """Paddle sends a request in several small writes. Without this, TCP holds the later ones back for 40 ms."""
    for connection in _connections():
        if connection.raddr and connection.raddr.port == port:
            with socket.fromfd(connection.fd, connection.family, connection.type) as own:
                own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                own.setblocking(True)  # as it was, even if a library has set a default timeout


def connect(rank_count: int) -> None:
    """Open the connection that fleet will use. Rank 0 starts the store, and waits for the others."""
    if rank_count > 1:
        core.create_or_get_global_tcp_store()
        send_at_once(_address()[1])
        keep_to_loopback(_address()[1])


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
