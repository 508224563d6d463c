"""What a chat template takes, and the error for a record that cannot be used."""

from typing import Any, NamedTuple

Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    trained: list[int]
    """The messages that are replies to train on."""
    tools: list[Any] | None = None


class BadRecord(Exception):
    """What is wrong with one record. Whoever knows its place adds that."""
