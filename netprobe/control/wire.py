"""Send and receive messages as frames: a length, then JSON."""

import asyncio
import json
from typing import Any

from netprobe.support.decoding import ProtocolError

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_GREETING_BYTES = 4096
MAX_SHOWING_BYTES = 2**17
"""The limits for a peer that has not yet shown that it belongs to the job."""

Message = dict[str, Any]


def frame(message: Message) -> bytes:
    """Encode a message as a 4-byte length followed by JSON."""
    body = json.dumps(message, separators=(",", ":"), default=vars).encode()
    if len(body) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a control message of {len(body)} bytes is over the limit of 16 MiB")
    return len(body).to_bytes(4, "big") + body


async def read_frame(reader: asyncio.StreamReader, limit: int = MAX_MESSAGE_BYTES) -> Message:
    size = int.from_bytes(await reader.readexactly(4), "big")
    if size > limit:
        raise ProtocolError(f"a frame of {size} bytes is over the limit of {limit}")
    try:
        message = json.loads(await reader.readexactly(size))
    except (ValueError, RecursionError):
        raise ProtocolError("a frame is not JSON") from None
    if not isinstance(message, dict):
        raise ProtocolError("a frame is not a JSON object")
    return message
