"""Frames of JSON, and the check that turns untrusted JSON into typed records."""

import asyncio
import dataclasses
import functools
import json
import types
from collections.abc import Callable
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_GREETING_BYTES = 4096
"""The limit for a peer that has not yet shown that it belongs to the job."""

Message = dict[str, Any]


class ProtocolError(Exception):
    """The other end does not speak our protocol."""


def frame(message: Message) -> bytes:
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


def decode(kind: type[T], value: Any) -> T:
    """Unknown fields are passed over. A record may check its values further in `__post_init__`."""
    try:
        return _decoder(kind)(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError) as error:
        raise ProtocolError(f"not a valid {getattr(kind, '__name__', 'value')}: {str(error)[:200]}") from None


def _expect(kinds: tuple[type, ...], value: Any) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"expected {kinds[0].__name__}, not {type(value).__name__}")
    return value


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin is Literal:
        return lambda value: arguments[arguments.index(value)]
    if origin in (Union, types.UnionType):  # only `X | None`
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        item = _decoder(arguments[0])
        return lambda value: [item(entry) for entry in _expect((list,), value)]
    if origin is dict:
        item = _decoder(arguments[1])
        return lambda value: {key: item(entry) for key, entry in _expect((dict,), value).items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {name: _decoder(hint) for name, hint in get_type_hints(kind).items()}
        return lambda value: kind(
            **{name: fields[name](entry) for name, entry in _expect((dict,), value).items() if name in fields}
        )
    return functools.partial(_expect, (float, int) if kind is float else (kind,))
