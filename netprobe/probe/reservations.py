"""Ports that are chosen, and on which their server does not listen yet: Paddle takes seconds to import."""

import contextlib
import errno
import socket
from collections.abc import Collection

from netprobe.support.ports import reservation_name

_KERNEL_CHOICES = 8


class Reservations:
    """Each port is held twice. A bound socket keeps the kernel from handing it out, but must let our own server in, and
    so lets in any with SO_REUSEADDR. A name keeps other jobs away: like a port, it belongs to the network namespace and
    ends with its process.
    """

    def __init__(self) -> None:
        self._bound: dict[int, socket.socket] = {}
        self._names: dict[int, socket.socket] = {}

    def take(self, port: int = 0) -> int:
        """0 leaves the choice to the kernel. Raises OSError as `bind` does."""
        for _ in range(0 if port else _KERNEL_CHOICES):  # it does not know the names
            with contextlib.suppress(OSError):
                return self._take(0)
        return self._take(port)

    def unbind(self, port: int) -> None:
        """For a server that may not set SO_REUSEADDR. Other jobs still keep away."""
        if port in self._bound:
            self._bound.pop(port).close()

    def keep_only(self, ports: Collection[int]) -> None:
        for port in self._names.keys() - ports:
            self.unbind(port)
            self._names.pop(port).close()

    def close(self) -> None:
        self.keep_only([])

    def _take(self, port: int) -> int:
        with contextlib.ExitStack() as on_failure:
            bound = on_failure.enter_context(socket.socket())
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(("0.0.0.0", port))
            port = bound.getsockname()[1]
            name = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            try:
                name.bind(f"\0{reservation_name(port)}")
            except OSError as error:
                if error.errno == errno.EADDRINUSE:  # any other is a sandbox that allows no such names
                    raise
            on_failure.pop_all()
        self._bound[port], self._names[port] = bound, name
        return port
