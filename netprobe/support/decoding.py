"""Check JSON that comes from another process or from a file, and turn it into typed records."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")


class ProtocolError(Exception):
    """The data does not have the form that this release expects."""


def decode(kind: type[T], value: Any) -> T:
    """Convert parsed JSON to the type `kind`, or raise ProtocolError.

    Unknown fields are ignored. A record may check its values further in `__post_init__`.
    """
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
