"""Make one attempt to connect to the hub on node 0, and give the reason if it fails."""

import asyncio
import errno
import ipaddress
import os
import socket
import struct
from dataclasses import dataclass, replace
from typing import Any

from netprobe.control.greeting import GREETING_TIMEOUT_S, Credentials, Ending, Greeted, Hello, greet, new_nonce
from netprobe.control.link import small_segment_socket
from netprobe.control.place import Place
from netprobe.support.decoding import ProtocolError
from netprobe.support.waiting import NETWORK_ERRORS, in_thread

RESOLVE_TIMEOUT_S = 10.0
CONNECT_TIMEOUT_S = 2.0


class NotReached(Exception):
    """The hub could not be reached. The text gives the reason, for the operator."""

    def __init__(self, reason: str, *, unresolved: bool = False, foreign: bool = False) -> None:
        super().__init__(reason)
        self.unresolved = unresolved
        self.foreign = foreign
        """True if a program other than a hub accepted the connection."""


@dataclass(frozen=True)
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    greeted: Greeted


async def resolve(place: Place) -> list[tuple[int, Any]]:
    """Look up node 0's name, and return each address with its family."""
    try:
        lookup = in_thread(socket.getaddrinfo, place.master_host, place.master_port, 0, socket.SOCK_STREAM)
        found = await asyncio.wait_for(lookup, RESOLVE_TIMEOUT_S)
    except (*NETWORK_ERRORS, UnicodeError):
        raise NotReached(f"the name {place.master_host} does not resolve", unresolved=True) from None
    return sorted({(int(family), address) for family, _, _, _, address in found})


async def reach(
    addresses: list[tuple[int, Any]], hello: Hello, credentials: Credentials, leaving: Ending | None = None
) -> Connection:
    """Connect to the hub at the first address that works. If none does, raise the first NotReached."""
    failures = []
    for family, address in addresses:
        try:
            return await shake_hands(await _connect(family, address), hello, credentials, leaving)
        except NotReached as failure:
            failures.append(failure)
    raise failures[0]


async def _connect(family: int, address: Any) -> socket.socket:
    sock = None
    try:
        sock = small_segment_socket(family)
        # The kernel may give this socket the master port itself, if node 0 shares the machine and does not listen yet.
        # It then connects to itself, and must neither be taken for node 0 nor keep node 0 from the port.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        await asyncio.wait_for(asyncio.get_running_loop().sock_connect(sock, address), CONNECT_TIMEOUT_S)
        if sock.getsockname() == sock.getpeername():
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise ConnectionRefusedError(errno.ECONNREFUSED, "")
        connected, sock = sock, None
        return connected
    except NETWORK_ERRORS as error:
        number = getattr(error, "errno", None)
        reason = os.strerror(number).lower() if number else "no answer, as from a firewall that drops"
        loopback = ", which is this node's own loopback" if ipaddress.ip_address(address[0]).is_loopback else ""
        raise NotReached(f"{reason} at {address[0]}{loopback}") from None
    finally:
        if sock:
            sock.close()


async def shake_hands(
    sock: socket.socket, hello: Hello, credentials: Credentials, leaving: Ending | None = None
) -> Connection:
    """Exchange greetings on a connected socket. Raise NotReached if the other end is not a hub."""
    reader, writer = await asyncio.open_connection(sock=sock)
    greeted = None
    try:
        greeting = greet(reader, writer, replace(hello, nonce=new_nonce()), credentials, leaving)
        greeted = await asyncio.wait_for(greeting, GREETING_TIMEOUT_S)
        return Connection(reader, writer, greeted)
    except asyncio.TimeoutError:
        raise NotReached("a program that accepts connections and stays silent", foreign=True) from None
    except ProtocolError:
        raise NotReached("a program that speaks another protocol", foreign=True) from None
    except NETWORK_ERRORS:
        raise NotReached("the connection was closed at once, as by a proxy with nothing behind it") from None
    finally:
        if not greeted:
            writer.transport.abort()
