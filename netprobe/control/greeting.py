"""How a node and the hub recognise each other: by the job's id, and by an HMAC if the job has a token."""

import asyncio
import hmac
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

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
    job_id: str
    token: str = field(default="", repr=False)

    @classmethod
    def from_env(cls, env: Mapping[str, str], default_job_id: str) -> "Credentials":
        return cls((env.get("HARNESS_JOB_ID") or default_job_id)[:200], env.get("HARNESS_TOKEN", "").strip())

    def proof(self, role: str, *parts: object) -> str:
        text = ascii((role, self.job_id, *parts))
        return hmac.new(os.fsencode(self.token), text.encode(), "sha256").hexdigest()

    def accepts(self, proof: str, role: str, *parts: object) -> bool:
        return proof.isascii() and hmac.compare_digest(proof, self.proof(role, *parts))


@dataclass(frozen=True)
class Hello:
    netprobe: int
    """The protocol's version. The greeting keeps its shape in all versions, so that they can name each other."""
    job_id: str
    rank: int
    nnodes: int
    hostname: str
    instance: str
    """Tells a reconnect from another process that claims the rank."""
    nonce: str = ""
    received: int = 0
    joined: bool = False
    """It only wants its session back. A hub that has replaced its old one must not count it as arrived."""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.nnodes <= MAX_NODES:
            raise ValueError("the rank or the node count is out of range")

    def signed(self, challenge: str) -> tuple[object, ...]:
        return self.rank, self.nnodes, self.instance, self.nonce, challenge


@dataclass(frozen=True)
class Ending:
    """Why a session is over."""

    findings: list[Finding]
    exit_code: int
    last_status: Any = None
    """What the latest beat of a lost node carried."""

    def __post_init__(self) -> None:
        if self.exit_code not in set(Exit) - {Exit.DONE}:
            raise ValueError("not one of our exit codes")


@dataclass(frozen=True)
class Answer:
    kind: Literal["welcome", "resumed", "stranger", "refused", "later", "self"]
    proof: str = ""
    received: int = 0
    clock: float = 0.0
    ending: Ending | None = None


@dataclass(frozen=True)
class Greeted:
    answer: Answer
    clock_skew_s: float
    """How far our clock is ahead of the hub's at least."""


async def greet(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, hello: Hello, credentials: Credentials
) -> Greeted:
    """The node speaks first, since a proxy that sniffs the protocol waits for that."""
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
    """The caller's hello, and our proof for it, or None if it is a stranger."""
    hello, nonce = decode(Hello, await read_frame(reader, MAX_GREETING_BYTES)), new_nonce()
    writer.write(frame({"challenge": nonce}))
    proof = decode(str, (await read_frame(reader, MAX_GREETING_BYTES)).get("proof"))
    known = credentials.accepts(proof, "node", *hello.signed(nonce))
    return hello, credentials.proof("hub", *hello.signed(nonce)) if known else None
