"""Reserve chosen ports until their servers listen on them. That takes seconds, because Paddle is slow to import."""

import contextlib
import errno
import socket
from collections.abc import Collection

from netprobe.support.ports import reservation_name

_KERNEL_CHOICES = 8


class Reservations:
    """The TCP ports that this job has reserved. Each port is held in two ways.

    A bound socket keeps the kernel from giving the port to others. It must let our own server bind, so it also lets in
    any program that sets SO_REUSEADDR.

    An abstract Unix socket, named after the port, keeps other fleet-harness jobs away. Like a port, it belongs to the
    network namespace and disappears when its process ends.
    """

    def __init__(self) -> None:
        self._bound: dict[int, socket.socket] = {}
        self._names: dict[int, socket.socket] = {}

    def take(self, port: int = 0) -> int:
        """Reserve a port and return it. With 0, the kernel chooses. Raise OSError as `bind` does."""
        for _ in range(0 if port else _KERNEL_CHOICES):  # the kernel may choose another job's reserved port
            with contextlib.suppress(OSError):
                return self._take(0)
        return self._take(port)

    def unbind(self, port: int) -> None:
        """Release the bound socket, for a server that may not set SO_REUSEADDR. Other jobs still avoid the port."""
        if port in self._bound:
            self._bound.pop(port).close()

    def keep_only(self, ports: Collection[int]) -> None:
        """Release all ports but these."""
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
                if error.errno == errno.EADDRINUSE:  # other errors mean that a sandbox forbids abstract sockets
                    raise
            on_failure.pop_all()
        self._bound[port], self._names[port] = bound, name
        return port
