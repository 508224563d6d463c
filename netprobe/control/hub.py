"""The hub, which is node 0's end of the control channel.

It admits nodes, collects their values and detects lost nodes. Only *seated* nodes take part in exchanges and notices.
The others stand by: they may come and go without ending the session.
"""

import asyncio
import socket
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from netprobe.control import session_errors
from netprobe.control.greeting import GREETING_TIMEOUT_S, Answer, Caller, Credentials, Ending, Hello, challenge
from netprobe.control.link import BEAT_S, Link, Message, frame, small_segment_socket
from netprobe.control.membership import Arrivals, Seating, Standing
from netprobe.control.place import Place
from netprobe.support.decoding import ProtocolError, decode
from netprobe.support.errors import Exit
from netprobe.support.lobby import ACCEPTED_AT_ONCE, Lobby, widen_queue
from netprobe.support.terminal import printable
from netprobe.support.waiting import NETWORK_ERRORS, Tasks

LINGER_S = 8.0
"""After a failed join, how long the hub waits for the next late node, to tell it the reason."""
SHUTDOWN_S = 3.0
"""How long to wait for the other side to confirm the end of a session."""


@dataclass
class _Member:
    hello: Hello
    link: Link


@dataclass
class _Round:
    values: dict[int, Any] = field(default_factory=dict)
    complete: "asyncio.Future[None]" = field(default_factory=lambda: asyncio.get_running_loop().create_future())


def listen(place: Place) -> socket.socket:
    """Open the master port, on loopback alone if the job is on one machine.

    Otherwise it accepts IPv6 too, so that a node without IPv4 can be told that Paddle needs IPv4.
    """
    address = place.loopback_address or ""
    dual = not address and socket.has_dualstack_ipv6()
    sock = small_segment_socket(socket.AF_INET6 if dual or ":" in address else socket.AF_INET)
    try:
        if dual:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((address, place.master_port))
        sock.listen(socket.SOMAXCONN)
    except OSError:
        sock.close()
        raise
    return sock


class Hub:
    """The server that all nodes of one session connect to, including node 0 itself."""

    def __init__(
        self, place: Place, credentials: Credentials, rejoining: bool, seating: Seating | None, tasks: Tasks
    ) -> None:
        """Without `seating`, the session begins when all nodes are there, and all are seated."""
        self._place, self._credentials, self._rejoining, self._seating = place, credentials, rejoining, seating
        self._opened_at = time.monotonic()
        self._seated: dict[int, _Member] = {}
        """In the order of their ranks. It is empty until the session begins."""
        self._members: dict[int, _Member] = {}
        self._rounds: dict[str, _Round] = {}
        self._lobby = Lobby()
        self._differing: dict[int, dict[str, str]] = {}
        """The content of the job's own nodes that differ from node 0, by rank. They wait without a seat."""
        self._tasks = tasks
        self._server: asyncio.Server | None = None
        self._ending: Ending | None = None
        self._arrivals: set[str] = set()
        self._expected_arrivals = place.nnodes
        self._last_arrival = time.monotonic()
        self._turned_away = ""
        self._tasks.start(self._send_heartbeats())

    @property
    def _complete(self) -> bool:
        return bool(self._seated)

    async def listen(self, listener: socket.socket) -> None:
        self._server = await asyncio.start_server(self.accept, sock=listener, backlog=ACCEPTED_AT_ONCE)
        widen_queue(listener)

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._lobby.enter(writer.transport)
        self._tasks.start(self._serve(reader, writer))

    def statuses(self) -> dict[int, Any]:
        """Return the status from each seated node's latest heartbeat, by rank."""
        return {rank: member.link.peer_status for rank, member in (self._seated or self._members).items()}

    def standing_by(self) -> dict[int, tuple[Standing, Any]]:
        """Return the standing and the status of each node that stands by, by rank."""
        present = {rank: member for rank, member in self._unseated().items() if member.link.connected}
        return {rank: (member.hello.standing, member.link.peer_status) for rank, member in present.items()}

    def seat(self, ranks: list[int]) -> None:
        self._seated = {rank: self._members[rank] for rank in ranks}

    def announce_end(self, value: Any) -> None:
        """Send a value to the nodes that stand by. They get it before the session's end."""
        for member in self._unseated().values():
            member.link.send({"type": "job end", "value": value})

    def round(self, name: str) -> _Round:
        """Return the values collected so far for the exchange with this name."""
        if name not in self._rounds:
            self._rounds[name] = _Round()
        return self._rounds[name]

    def reply(self, name: str, replies: list[Any]) -> None:
        """Finish an exchange by sending each node its reply."""
        del self._rounds[name]
        frames: dict[int, bytes] = {}  # a value that goes to many nodes is encoded once
        for member, value in zip(self._seated.values(), replies, strict=True):
            if id(value) not in frames:
                frames[id(value)] = frame({"type": "reply", "name": name, "value": value})
            member.link.send(frames[id(value)])

    def end(self, ending: Ending, linger: bool = True) -> None:
        """End the session on all nodes. Without `linger`, `close` will not wait for nodes that have yet to arrive."""
        if not linger:
            self._expected_arrivals = 0
        if not self._ending:
            self._ending, self._last_arrival = ending, time.monotonic()
            self._broadcast({"type": "end", "ending": ending})

    async def close(self) -> None:
        try:
            # Only now: node 0 has decided meanwhile whether the job is over.
            for member in self._unseated().values() if self._complete and self._ending else ():
                member.link.send({"type": "end", "ending": self._ending})
            while self._awaits_latecomers() and time.monotonic() < self._last_arrival + LINGER_S:
                await asyncio.sleep(0.02)
            deadline = time.monotonic() + SHUTDOWN_S
            while any(member.link.connected for member in self._members.values()) and time.monotonic() < deadline:
                await asyncio.sleep(0.002)
        finally:
            if self._server:
                self._server.close()
            await self._tasks.cancel()

    def _awaits_latecomers(self) -> bool:
        faulty = self._ending is not None and self._ending.exit_code == Exit.PREFLIGHT_FAILED
        return faulty and not self._complete and len(self._arrivals) < self._expected_arrivals

    def _missing(self) -> list[int]:
        usable = {rank for rank, member in self._members.items() if member.hello.standing != "unfit"}
        return [rank for rank in range(self._place.nnodes) if rank not in usable]

    def _unseated(self) -> dict[int, _Member]:
        return {rank: member for rank, member in self._members.items() if rank not in self._seated}

    def _begin_if_ready(self) -> None:
        if self._complete or self._ending or 0 not in self._members:
            return
        if self._waiting_to_differ() and len(self._members.keys() | self._differing.keys()) == self._place.nnodes:
            self._end_for_differences()  # only now, so that the message can say which nodes are the odd ones
            return
        if self._seating:
            standings = {rank: member.hello.standing for rank, member in self._members.items()}
            ranks = self._seating(Arrivals(standings, time.monotonic() - self._opened_at, self._job_has_run()))
        else:
            ranks = sorted(self._members) if len(self._members) == self._place.nnodes else None
        if ranks:
            self.seat(ranks)
            joined = frame(self._joined_message())
            for member in self._members.values():
                member.link.send(joined)

    def _waiting_to_differ(self) -> dict[int, dict[str, str]]:
        """Return the content of the nodes that differ, unless a proper node has taken the rank, or the job has run."""
        waiting = {rank: content for rank, content in self._differing.items() if rank not in self._members}
        return waiting if waiting and not self._job_has_run() else {}

    def _end_for_differences(self) -> None:
        alike = dict.fromkeys(self._members, self._credentials.content)
        self.end(session_errors.different_contents(alike | self._waiting_to_differ()))

    def _job_has_run(self) -> bool:
        return any(member.hello.rejoining for member in self._members.values())

    def _joined_message(self) -> Message:
        unseated = [rank for rank in range(self._place.nnodes) if rank not in self._seated]
        return {"type": "joined", "unseated": unseated, "job_has_run": self._job_has_run()}

    def _broadcast(self, message: Message) -> None:
        data = frame(message)
        for member in (self._seated or self._members).values():
            member.link.send(data)

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(BEAT_S)
            statuses = self.statuses()
            late = [rank for rank in self._seated if any(rank not in each.values for each in self._rounds.values())]
            news = {"missing": self._missing()[:64], "late": late[:64], "master": statuses.get(0)}
            if self._turned_away and not self._complete:
                news["turned away"] = self._turned_away
            for member in self._members.values():
                member.link.beat(news)
            lost = [rank for rank, member in self._members.items() if member.link.lost]
            if needed := [rank for rank in lost if rank in self._seated]:
                how = "stopped answering on the control channel"
                self.end(session_errors.node_lost(needed, how, statuses[needed[0]]))
            for rank in lost:
                self._members[rank].link.disconnect()
                if rank not in self._seated:
                    del self._members[rank]
            self._begin_if_ready()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        caller = None
        try:
            caller = await self._challenge(reader, writer)
            hello = caller.hello

            def answer(kind: Any, **fields: Any) -> None:
                writer.write(frame(vars(Answer(kind, clock=time.time(), **caller.proofs, **fields))))

            known = self._members.get(hello.rank)
            reconnects = known and known.hello.instance == hello.instance
            if not caller.has_token:
                self._turned_away = f"; {hello.hostname[:64]!r} called with another job id or token"
                answer("stranger")
            elif not reconnects and (refusal := session_errors.refusal(self._place, self._credentials, caller)):
                self._keep_out(caller, refusal, answer)
            elif link := await self._admit(hello, answer):
                await link.run(reader, writer, hello.received if known and known.link is link else 0)
                member = self._members.get(hello.rank)
                if member and member.link is link and not link.connected and hello.rank not in self._seated:
                    del self._members[hello.rank]
        except (*NETWORK_ERRORS, ProtocolError):
            pass  # a health check or a port scan
        except Exception:
            if caller and caller.has_token:
                raise
            traceback.print_exc()  # a stranger must not be able to end the job, even through a bug of ours
        finally:
            writer.close()

    async def _challenge(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Caller:
        try:
            return await asyncio.wait_for(challenge(reader, writer, self._credentials), GREETING_TIMEOUT_S)
        finally:
            self._lobby.leave(writer.transport)

    def _keep_out(self, caller: Caller, refusal: Ending, answer: Callable[..., None]) -> None:
        """Answer a caller that gets no seat. A mistake on one of the job's own nodes also stops the job's start."""
        hello, shown, own = caller.hello, caller.shown, self._credentials
        starting = not (self._complete or self._rejoining or hello.rejoining or self._job_has_run())
        if starting and not self._ending and hello.rank not in self._members and session_errors.is_related(own, caller):
            if fault := shown.leaving or session_errors.disagreement(self._place, hello):
                self.end(fault)
            elif shown.content == own.content:
                self.end(refusal)
            else:
                self._differing[hello.rank] = shown.content
                self._begin_if_ready()
            if not self._ending:
                answer("later", reason=refusal.findings[0].message)
                return
        if starting and self._ending:
            self._note_arrival(hello)
            answer("refused", ending=self._ending)
            return
        reason = [*(shown.leaving.findings if shown.leaving else []), *refusal.findings][0].message
        self._turned_away = f"; a caller for rank {hello.rank} was turned away: {printable(reason)[:300]}"
        if member := self._members.get(hello.rank):
            conflict = session_errors.rank_conflict(member.hello, hello, self._missing())
            refusal = replace(refusal, findings=refusal.findings + conflict.findings)
        answer("refused", ending=refusal)

    async def _admit(self, hello: Hello, answer: Callable[..., None]) -> Link | None:
        """Answer a node's `Hello`. Return its link, or None if it is not admitted."""
        member = self._members.get(hello.rank)
        if member and member.hello.instance == hello.instance:
            if hello.rank == 0:
                answer("self")
                return None
            answer("resumed", received=member.link.received)
            return member.link
        if hello.joined:
            answer("later")
            return None
        self._note_arrival(hello)
        fault = session_errors.disagreement(self._place, hello)
        if member and hello.rejoining and self._complete:
            answer("later")  # most likely our own member, which has given up this session before we did
            return None
        if member and not fault and await self._is_alive(member):
            fault = session_errors.rank_conflict(member.hello, hello, self._missing())
        if not (self._complete or self._rejoining or hello.rejoining):  # a job that has been running is not disturbed
            if fault:
                self.end(fault)
            fault = self._ending
        elif not self._complete:
            fault = fault or self._ending
        if fault:
            answer("refused", ending=fault)
        elif (self._complete and self._ending) or hello.rank in self._members:
            answer("later")
        else:
            link = Link(partial(self._handle, hello.rank), self._tasks)
            self._members[hello.rank] = _Member(hello, link)
            answer("welcome")
            if self._complete:
                link.send(self._joined_message())
            self._begin_if_ready()
            return link
        return None

    def _note_arrival(self, hello: Hello) -> None:
        if hello.instance not in self._arrivals and not self._complete:
            self._arrivals.add(hello.instance)
            self._last_arrival = time.monotonic()
            self._expected_arrivals = max(self._expected_arrivals, hello.nnodes)

    async def _is_alive(self, member: _Member) -> bool:
        """Return whether a member still sends messages.

        If it does, a new node with the same rank is a conflict. If not, the new node replaces one that died silently.
        """
        heard, deadline = member.link.frames_heard, time.monotonic() + 3 * BEAT_S
        while member.link.connected and not self._ending and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            if member.link.frames_heard > heard:
                return not self._ending
        return False

    def _handle(self, rank: int, message: Message) -> None:
        kind = message.get("type")
        if self._complete and rank not in self._seated:
            if kind == "end" and rank in self._members:  # it leaves alone
                self._members[rank].link.send(message)
        elif kind == "offer" and not self._ending:
            pending = self.round(decode(str, message.get("name")))
            pending.values[rank] = message.get("value")
            if pending.values.keys() >= self._seated.keys() and self._complete and not pending.complete.done():
                pending.complete.set_result(None)
        elif kind == "notice":
            self._broadcast({"type": "notice", "node": rank, "value": message.get("value")})
        elif kind == "end":
            self.end(decode(Ending, message.get("ending")))
        elif kind == "expired" and not self._complete and self._waiting_to_differ():
            self._end_for_differences()
        elif kind == "expired" and not self._complete:
            self.end(session_errors.node_missing(self._place, self._missing(), self._turned_away))
