"""The chat formats in use (`messages`, ERNIE's `src`/`tgt`, Alpaca, ShareGPT), each turned into one `Conversation`."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from harness.data.readers.json_records import read_json
from harness.data.readers.records import as_text, describe, list_names, parse_all
from harness.data.readers.text import TextFile
from harness.models.tokenizers.conversation import BadRecord, Conversation, Message
from netprobe.support.errors import InputError

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
}
_PROMPT_AND_REPLY = (("prompt", "completion"), ("prompt", "response"), ("query", "response"), ("question", "answer"))
_MEDIA = frozenset(("images", "image", "videos", "video", "audios", "image_info", "video_info"))


def read_conversations(file: TextFile) -> Iterator[tuple[int, Conversation]]:
    if file.path.lower().removesuffix(".gz").endswith((".csv", ".tsv")) and not file.head().startswith(("{", "[")):
        raise InputError(f"{file.path}: CSV and TSV are for classification. A chat model needs JSON lines.")
    return parse_all(file.path, read_json(file), parse_conversation)


def parse_conversation(record: object) -> Conversation:
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise BadRecord(f'the record is {describe(record)}, but must be an object such as {{"messages": [...]}}.')
    fields = _fields(record)
    if not _MEDIA.isdisjoint(fields) and any(fields.get(name) for name in _MEDIA):
        raise BadRecord("the record refers to images, video or audio, but only text is trained.")
    messages, flags = _turns(fields)
    if (system := as_text(fields.get("system", ""), "system")) and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
        flags.insert(0, False)
    trained = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and flags[index] and (message["content"].strip() or "tool_calls" in message)
    ]
    return Conversation(messages, trained, _embedded_list(fields["tools"], "tools") if fields.get("tools") else None)


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """Exports of tables write null for each field that a record lacks."""
    return {name.strip().lower(): value for name, value in record.items() if value is not None}


def _turns(fields: dict[str, Any]) -> tuple[list[Message], list[bool]]:
    for name in ("messages", "conversations", "conversation"):
        if name in fields:
            return _listed_turns(fields, name)
    if "src" in fields:
        users, replies = _texts(fields, "src"), _texts(fields, "tgt")
        if replies and len(users) != len(replies):
            raise BadRecord(f"src has {len(users)} turns and tgt has {len(replies)}, but they must pair up.")
        return _paired_turns(users, replies or [""] * len(users), _flags(fields, len(users)))
    if "instruction" in fields:
        parts = [as_text(fields.get(name, ""), name) for name in ("instruction", "input")]
        return _with_history(fields, "\n".join(filter(None, parts)), "response" if "response" in fields else "output")
    for prompt, reply in _PROMPT_AND_REPLY:
        if prompt in fields and reply in fields:
            return _with_history(fields, as_text(fields[prompt], prompt), reply)
    if wrapped := [name for name, value in fields.items() if isinstance(value, list) and _all_objects(value)]:
        raise BadRecord(f"if {wrapped[0]!r} holds the records, save that list alone; if turns, name it 'messages'.")
    raise BadRecord(
        "no known chat format: a record needs 'messages', 'src' and 'tgt', 'instruction' and 'output', or "
        f"'conversations', and this one has {list_names(fields)}."
    )


def _all_objects(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) for item in items)


def _embedded_list(value: object, name: str) -> list[Any]:
    """A list, also where an export has stored it as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRecord(f"{name} is text that does not hold a valid JSON list.") from None
    if not isinstance(value, list):
        raise BadRecord(f"{name} is {describe(value)}, but must be a list.")
    return value


def _listed_turns(fields: dict[str, Any], name: str) -> tuple[list[Message], list[bool]]:
    messages, flags = [], []
    for index, turn in enumerate(_embedded_list(fields[name], name)):
        if not isinstance(turn, dict):
            raise BadRecord(f"{name}[{index}] is {describe(turn)}, but must be an object with role and content.")
        try:
            message, flag = _message(turn)
        except BadRecord as fault:
            raise BadRecord(f"{name}[{index}]: {fault}") from None
        messages.append(message)
        flags.append(flag)
    if "label" in fields:
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, flag in zip(replies, _flags(fields, len(replies)), strict=True):
            flags[index] &= flag
    return messages, flags


def _message(turn: dict[str, Any]) -> tuple[Message, bool]:
    fields = _fields(turn)
    spelled = fields.get("role", fields.get("from"))
    if spelled is None:
        raise BadRecord(f"there is no 'role' among {list_names(turn)}.")
    role = _ROLES.get(str(spelled).strip().lower())
    if role is None:
        raise BadRecord(f"the role {str(spelled)[:40]!r} is not system, user, assistant or tool.")
    content = fields.get("content", fields.get("value"))
    if content is None and "tool_calls" not in fields and not (role == "assistant" and "content" in turn):
        raise BadRecord(f"there is no 'content' among {list_names(fields)}.")
    message: Message = {"role": role, "content": _content("" if content is None else content)}
    if len(fields) == 2 and content is not None:
        return message, True
    if fields.get("tool_calls"):
        message["tool_calls"] = _embedded_list(fields["tool_calls"], "tool_calls")
    for key in ("name", "tool_call_id", "reasoning_content"):
        if fields.get(key):
            message[key] = as_text(fields[key], key)
    return message, all(_flag(fields[key], key) for key in ("weight", "loss", "label") if key in fields)


def _content(content: object) -> str:
    if not isinstance(content, list):
        return as_text(content, "content")
    if not all(isinstance(part, dict) and part.get("type", "text") == "text" for part in content):
        raise BadRecord("content has a part that is not text, but only text is trained.")
    return "".join(as_text(part.get("text"), "a part of content") for part in content)


def _each(value: object, name: str, parse: Callable[[object, str], Any]) -> list[Any]:
    if isinstance(value, list):
        return [parse(item, f"{name}[{index}]") for index, item in enumerate(value)]
    return [parse(value, name)]


def _texts(fields: dict[str, Any], name: str) -> list[str]:
    return _each(fields.get(name, []), name, as_text)


def _flag(value: object, name: str) -> bool:
    if value not in (0, 1, "0", "1"):
        raise BadRecord(f"{name} is {str(value)[:40]!r}, but must be 1 (train on this reply) or 0 (do not).")
    return value in (1, "1")


def _flags(fields: dict[str, Any], replies: int) -> list[bool]:
    label = fields.get("label", 1)
    flags = _each(label, "label", _flag)
    if not isinstance(label, list):
        return flags * replies
    if len(flags) != replies:
        raise BadRecord(f"label has {len(flags)} entries for {replies} replies, but needs one for each.")
    return flags


def _paired_turns(users: list[str], replies: list[str], flags: list[bool]) -> tuple[list[Message], list[bool]]:
    messages: list[Message] = []
    for user, reply in zip(users, replies, strict=True):
        messages += [{"role": "user", "content": user}, {"role": "assistant", "content": reply}]
    return messages, [flag for trained in flags for flag in (False, trained)]


def _with_history(fields: dict[str, Any], prompt: str, reply: str) -> tuple[list[Message], list[bool]]:
    history = _embedded_list(fields.get("history") or [], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("history must be a list of [user, reply] pairs.")
    users = [*(as_text(pair[0], "history") for pair in history), prompt]
    replies = [*(as_text(pair[1], "history") for pair in history), as_text(fields.get(reply, ""), reply)]
    return _paired_turns(users, replies, [True] * len(users))
