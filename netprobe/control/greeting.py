"""The handshake between a node and the hub. They check the job's id and, by an HMAC, its token if it has one."""

import asyncio
import hmac
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from netprobe.control.membership import Standing
from netprobe.control.place import MAX_NODES
from netprobe.control.wire import MAX_GREETING_BYTES, frame, read_frame
from netprobe.records.findings import Finding
from netprobe.support.decoding import ProtocolError, decode
from netprobe.support.errors import Exit

PROTOCOL = 3
GREETING_TIMEOUT_S = 10.0


def new_nonce() -> str:
    return os.urandom(12).hex()


@dataclass(frozen=True)
class Credentials:
    """The job's id and optional token, which all its nodes share."""

    job_id: str
    token: str = field(default="", repr=False)

    @classmethod
    def from_env(cls, env: Mapping[str, str], default_job_id: str) -> "Credentials":
        return cls((env.get("HARNESS_JOB_ID") or default_job_id)[:200], env.get("HARNESS_TOKEN", "").strip())

    def proof(self, role: str, *parts: object) -> str:
        """Sign `parts` with the token. `role` keeps a node's signature from being reused as the hub's."""
        text = ascii((role, self.job_id, *parts))
        return hmac.new(os.fsencode(self.token), text.encode(), "sha256").hexdigest()

    def accepts(self, proof: str, role: str, *parts: object) -> bool:
        return proof.isascii() and hmac.compare_digest(proof, self.proof(role, *parts))


@dataclass(frozen=True)
class Hello:
    """The first message that a node sends to the hub."""

    netprobe: int
    """The protocol version. The greeting has the same form in all versions, so a mismatch can be reported."""
    job_id: str
    rank: int
    nnodes: int
    hostname: str
    instance: str
    """A random id, which distinguishes a reconnection from another process that claims the same rank."""
    nonce: str = ""
    received: int = 0
    joined: bool = False
    """True if the node is reconnecting to a session that it had joined. A new hub must not count it as joined."""
    rejoining: bool = False
    """True if the node was in an earlier session of this job."""
    standing: Standing = "fit"

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.nnodes <= MAX_NODES:
            raise ValueError("the rank or the node count is out of range")

    def signed(self, challenge: str) -> tuple[object, ...]:
        """Return the values that both sides' proofs cover."""
        return self.rank, self.nnodes, self.instance, self.nonce, challenge


@dataclass(frozen=True)
class Ending:
    """The reason why a session ended, and the exit code for it."""

    findings: list[Finding]
    exit_code: int
    last_status: Any = None
    """The status in the last heartbeat of a lost node."""
    regroups: bool = False
    """Nothing has failed. The nodes join a new session, so that others can be seated."""

    def __post_init__(self) -> None:
        if self.exit_code not in set(Exit) - {Exit.DONE}:
            raise ValueError("not one of our exit codes")


@dataclass(frozen=True)
class Answer:
    """The hub's answer to a `Hello`.

    `welcome` admits a new node, and `resumed` accepts a reconnection. `stranger` means a wrong job id or token.
    `refused` comes with an `ending`. `later` means try again. `self` tells node 0 that it has called its own hub.
    """

    kind: Literal["welcome", "resumed", "stranger", "refused", "later", "self"]
    proof: str = ""
    received: int = 0
    clock: float = 0.0
    ending: Ending | None = None


@dataclass(frozen=True)
class Greeted:
    answer: Answer
    clock_skew_s: float
    """How far our clock is ahead of the hub's, at least. Negative if it is behind."""


async def greet(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, hello: Hello, credentials: Credentials
) -> Greeted:
    """Do the node's side of the handshake, and return the hub's answer.

    The node sends first, because a proxy that detects the protocol waits for the client's first bytes.
    """
    writer.write(frame(vars(hello)))
    challenge = decode(str, (await read_frame(reader, MAX_GREETING_BYTES)).get("challenge"))
    asked = time.time()
    writer.write(frame({"proof": credentials.proof("node", *hello.signed(challenge))}))
    answer = decode(Answer, await read_frame(reader))
    if answer.kind != "stranger" and not credentials.accepts(answer.proof, "hub", *hello.signed(challenge)):
        raise ProtocolError("the hub does not know the job's token")
    return Greeted(answer, max(asked - answer.clock, 0) + min(time.time() - answer.clock, 0))


async def challenge(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, credentials: Credentials
) -> tuple[Hello, str | None]:
    """Do the hub's side of the handshake. Return the caller's `Hello` and the hub's proof for the answer.

    The proof is None if the caller has another job id or token.
    """
    hello, nonce = decode(Hello, await read_frame(reader, MAX_GREETING_BYTES)), new_nonce()
    writer.write(frame({"challenge": nonce}))
    proof = decode(str, (await read_frame(reader, MAX_GREETING_BYTES)).get("proof"))
    known = credentials.accepts(proof, "node", *hello.signed(nonce))
    return hello, credentials.proof("hub", *hello.signed(nonce)) if known else None
