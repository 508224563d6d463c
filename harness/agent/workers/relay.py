"""Relay the workers' connections to Paddle's store, and reconnect when one is cut.

The workers connect to the relay on a loopback port. Paddle's client has no keepalive and does not reconnect, so without
the relay, a sidecar or firewall that cuts an idle connection kills the job with `Broken pipe`. The relay resends only
requests that are safe to repeat, and never invents a reply.
"""

import asyncio
import os
import re
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from netprobe.support.lobby import ACCEPTED_AT_ONCE, Lobby, widen_queue
from netprobe.support.waiting import NETWORK_ERRORS, Tasks, cancel

KNOWN_PADDLES = ((2, 6), (3, 0), (3, 1), (3, 2), (3, 3))
"""The Paddle releases whose store protocol uses the numbers in `Command`."""
_PRESENT, _ABSENT = struct.pack("<I", 2), struct.pack("<I", 3)
_MAX_FIELD_BYTES = 2**30
_RESENDS = 5
_MAX_FIRST_COMMAND = 255
_MAX_FIRST_KEY_BYTES = 2**16


class Command(IntEnum):
    ADD = 0
    GET = 1
    CHECK = 2
    SET = 3
    WAIT = 4


@dataclass(frozen=True)
class Patience:
    """The relay's timeouts, in seconds."""

    first_contact: float = 900.0
    """For the first connection to the store. Rank 0 waits equally long for the other ranks."""
    redial: float = 30.0
    refused: float = 2.0
    """Short, because a store that was running and now refuses connections has exited."""
    answer: float = 10.0


class _GiveUp(Exception):
    pass


def speaks_known_protocol(paddle_version: str | None) -> bool:
    release = re.match(r"([0-9]+)\.([0-9]+)", paddle_version or "")
    return release is not None and (int(release[1]), int(release[2])) in KNOWN_PADDLES


def _blob(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def request(command: Command, key: bytes, payload: bytes = b"") -> bytes:
    """Encode one request in the store's protocol."""
    return struct.pack("<I", command) + _blob(key) + payload


async def _read_head(reader: asyncio.StreamReader) -> tuple[int, int]:
    """Read the start of a request: its command's number, and the size of its key."""
    return struct.unpack("<IQ", await reader.readexactly(12))


async def _read_blob(reader: asyncio.StreamReader, size: int | None = None) -> bytes:
    if size is None:
        (size,) = struct.unpack("<Q", await reader.readexactly(8))
    if size > _MAX_FIELD_BYTES:
        raise _GiveUp("what came is not the store's protocol")
    return await reader.readexactly(size)


class Relay:
    """A loopback server that forwards workers' requests to the store. Each attempt has its own.

    With `framed`, it parses the requests and can reconnect. Without, it only copies bytes.
    """

    def __init__(
        self, store: tuple[str, int], framed: bool, on_redial: Callable[[str], None], patience: Patience | None = None
    ) -> None:
        self.store, self.on_redial, self.patience = store, on_redial, patience or Patience()
        self.marker = b"fleet-harness/attempt/" + os.urandom(8).hex().encode()
        self.gave_up: str | None = None
        """Why a worker's connection had to be closed."""
        self._framed, self._lobby = framed, Lobby()
        self._clients = Tasks()
        self._server: asyncio.Server | None = None

    async def start(self) -> int:
        """Start listening, and return the port for the workers.

        The relay accepts connections before the store is up, because Paddle sleeps for 3 s after a refused one.
        """
        listener = socket.create_server(("127.0.0.1", 0))
        self._server = await asyncio.start_server(self._accept, sock=listener, backlog=ACCEPTED_AT_ONCE)
        widen_queue(listener)
        return listener.getsockname()[1]

    async def close(self) -> None:
        if self._server:
            self._server.close()
        await self._clients.cancel()
        self._clients.raise_bug()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._lobby.is_full:  # the oldest must stay: a worker's connection may be idle until its first request
            writer.transport.abort()
            return
        self._lobby.enter(writer.transport)
        self._clients.start(self._serve(reader, writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line = _StoreConnection(self)
        try:
            number, key_bytes = head = await _read_head(reader)
            self._lobby.leave(writer.transport)
            # Any program on this machine may call. What is no request, such as HTTP, is not a worker's fault.
            if number <= _MAX_FIRST_COMMAND and key_bytes <= _MAX_FIRST_KEY_BYTES:
                await (line.carry_requests if self._framed else line.carry_bytes)(head, reader, writer)
        except _GiveUp as reason:
            self.gave_up = self.gave_up or str(reason)
        except NETWORK_ERRORS:
            pass  # the worker closed its end
        finally:
            self._lobby.leave(writer.transport)
            line.hang_up()
            writer.close()


class _StoreConnection:
    """One worker's connection to the store."""

    def __init__(self, relay: Relay) -> None:
        self._relay, self._patience = relay, relay.patience
        self._reader = asyncio.StreamReader()
        self._writer: asyncio.StreamWriter | None = None
        self._marked = False

    async def carry_requests(
        self, head: tuple[int, int], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        while True:
            number, key_bytes = head
            if number > max(Command):
                raise _GiveUp(f"a worker sent the unknown command {number}; set network.store_relay=false")
            command, key, payload = Command(number), await _read_blob(reader, key_bytes), b""
            if command == Command.ADD:
                payload = await reader.readexactly(8)
            elif command == Command.SET:
                payload = _blob(await _read_blob(reader))
            if not self._writer:
                await self._dial(framed=True)
            writer.write(
                await (self._add(key, payload) if command == Command.ADD else self._ask(command, key, payload))
            )
            head = await _read_head(reader)

    async def carry_bytes(
        self, head: tuple[int, int], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            while data := await source.read(2**16):
                sink.write(data)
                await sink.drain()

        await self._dial(framed=False)
        assert self._writer
        self._writer.write(struct.pack("<IQ", *head))
        directions = [asyncio.create_task(copy(reader, self._writer)), asyncio.create_task(copy(self._reader, writer))]
        try:
            await next(asyncio.as_completed(directions))
        finally:
            await cancel(*directions)

    def hang_up(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    async def _ask(self, command: Command, key: bytes, payload: bytes = b"") -> bytes:
        """Send a GET, CHECK, SET or WAIT, and return the reply. These are safe to resend after a reconnection."""
        resends = 0
        while True:
            try:
                timeout_s = None if command == Command.WAIT else self._patience.redial + len(payload) / 2**20
                return await asyncio.wait_for(self._exchange(command, key, payload), timeout_s)
            except NETWORK_ERRORS as error:
                resends += command != Command.WAIT
                if resends > _RESENDS:
                    raise _GiveUp(f"the connection broke {resends} times during one {command.name}") from None
                self.hang_up()
                await self._dial(framed=True)
                how = os.strerror(number).lower() if (number := getattr(error, "errno", None)) else "closed or silent"
                self._relay.on_redial(f"the store connection was cut ({how}) and has been redialled")

    async def _add(self, key: bytes, amount: bytes) -> bytes:
        """Send an ADD, and return the reply. An ADD is never resent, because it could be counted twice."""
        await self._ask(Command.CHECK, self._relay.marker)  # finds a dead connection while resending is still safe
        try:
            return await asyncio.wait_for(self._exchange(Command.ADD, key, amount), self._patience.redial)
        except NETWORK_ERRORS:
            raise _GiveUp("the connection broke during an ADD, which may have counted and is never repeated") from None

    async def _exchange(self, command: Command, key: bytes, payload: bytes = b"") -> bytes:
        assert self._writer
        if self._writer.is_closing() or self._reader.at_eof():
            raise self._reader.exception() or EOFError()
        # SET has no reply, so a CHECK behind it shows that it arrived.
        confirmation = request(Command.CHECK, key) if command == Command.SET else b""
        self._writer.write(request(command, key, payload) + confirmation)
        if command == Command.GET:
            return _blob(await _read_blob(self._reader))
        reply = await self._reader.readexactly(8 if command == Command.ADD else 4)
        if confirmation and reply != _PRESENT:
            raise _GiveUp("the store did not confirm a SET")
        return b"" if confirmation else reply

    async def _dial(self, framed: bool) -> None:
        started = time.monotonic()
        while True:
            try:
                await asyncio.wait_for(self._connect(framed), self._patience.answer)
                return
            except NETWORK_ERRORS as error:
                self.hang_up()
                waited_s, refused = time.monotonic() - started, isinstance(error, ConnectionRefusedError)
                limit_s = self._patience.refused if refused else self._patience.redial
                if waited_s > (limit_s if self._marked else self._patience.first_contact):
                    host, port = self._relay.store
                    raise _GiveUp(f"the store at {host}:{port} did not answer for {waited_s:.0f} s") from None
                await asyncio.sleep(min(0.01 + waited_s / 100, 0.25))

    async def _connect(self, framed: bool) -> None:
        self._reader, self._writer = await asyncio.open_connection(*self._relay.store)
        sock = self._writer.get_extra_info("socket")
        if self._writer.get_extra_info("sockname") == self._writer.get_extra_info("peername"):
            raise ConnectionRefusedError  # on loopback, TCP can connect a socket to itself
        # Without these, a firewall that drops silently would leave us waiting for ever.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, max(int(self._patience.answer / 2), 1))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(self._patience.answer * 1000))
        if not framed:
            return
        # Only an answer shows that the store is up: a sidecar accepts earlier.
        reply = await self._exchange(Command.CHECK, self._relay.marker)
        if reply not in (_PRESENT, _ABSENT):
            raise ConnectionResetError
        if reply == _ABSENT and self._marked:
            raise _GiveUp("the store is no longer this attempt's")
        if reply == _ABSENT:
            await self._exchange(Command.SET, self._relay.marker, _blob(b"1"))
        self._marked = True
