"""Limit the connections of callers that are not known yet, so that a crowd cannot use up the agent's open files."""

import asyncio
import resource
import socket

ACCEPTED_AT_ONCE = 8
"""asyncio accepts up to `backlog` connections before it runs any of our code, so servers are given this small one."""
_SHARE_OF_OPEN_FILES = 8
_MOST_CALLERS = 8192


def widen_queue(listener: socket.socket) -> None:
    """Let the kernel queue many callers, after asyncio has listened with ACCEPTED_AT_ONCE. They cost us no files."""
    listener.listen(socket.SOMAXCONN)


class Lobby:
    """The connections that have not yet shown what they are."""

    def __init__(self) -> None:
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._capacity = min(open_files // _SHARE_OF_OPEN_FILES, _MOST_CALLERS)
        self._waiting: dict[asyncio.WriteTransport, None] = {}

    @property
    def is_full(self) -> bool:
        return len(self._waiting) >= self._capacity

    def enter(self, transport: asyncio.WriteTransport) -> None:
        """Add a connection. If the lobby is full, close the one that has waited longest."""
        if self.is_full:
            oldest = next(iter(self._waiting))
            self.leave(oldest)
            oldest.abort()
        self._waiting[transport] = None

    def leave(self, transport: asyncio.WriteTransport) -> None:
        self._waiting.pop(transport, None)
