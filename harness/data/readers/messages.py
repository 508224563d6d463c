"""Turn the turns of a record, in any of their spellings, into the messages that a chat template takes."""

import json
from typing import Any, NamedTuple

from harness.data.readers.fields import FieldCheck, plain_name
from harness.data.readers.records import as_flag, as_list, as_text, describe, is_empty, list_names
from harness.models.tokenizers.conversation import BadRecord, Message

_CALL = "tool_call"
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
}
_PLAIN_ROLES = ("user", "assistant", "system")
_FLAGS = ("weight", "loss", "label", "loss_scale", "loss_weight", "loss_mask", "train", "trainable")
_REASONING = ("reasoning_content", "thoughts", "reasoning", "thinking")
PAIRS = (("prompt", "response"), ("human", "assistant"), ("user", "assistant"), ("query", "response"))
"""The fields of a turn that holds both a prompt and its reply."""
Fields = dict[str, Any]


class Turn(NamedTuple):
    message: Message
    trained: bool = True
    """Only matters for a reply."""


def present_fields(record: dict[str, Any], check: FieldCheck) -> Fields:
    """Return the fields by their plain names. Exports of tables write null or NaN for a field that a record lacks."""
    fields: Fields = {}
    for spelled, value in record.items():
        if value is None or value != value or (name := plain_name(spelled)) in check.ignored:
            continue
        if fields.setdefault(name, value) != value:
            raise BadRecord(f"the field {name[:40]!r} appears twice with different values. Keep one.")
    return fields


def take(fields: Fields, *names: str) -> tuple[str, Any]:
    """Remove the first of these fields that is there, and return its name and value; else ("", None)."""
    for name in names:
        if name in fields:
            return name, fields.pop(name)
    return "", None


def take_flags(fields: Fields, names: tuple[str, ...] = _FLAGS) -> bool:
    """Remove the fields that say whether a reply is trained, and return whether it is."""
    flags = [as_flag(fields.pop(name), name) for name in names if name in fields]
    return all(flags)


def say(role: str, text: str, trained: bool = True) -> Turn:
    return Turn({"role": role, "content": text}, trained)


def is_plain_message(item: object) -> bool:
    """Whether a turn is a role with its text and nothing else, as most are. It needs no further reading."""
    if type(item) is not dict or len(item) != 2 or item.get("role") not in _PLAIN_ROLES:
        return False
    if type(text := item.get("content")) is not str:
        return False
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:  # half a character, which the full reading names
        return False


def read_turns(listed: object, name: str, check: FieldCheck) -> list[Turn]:
    turns: list[Turn] = []
    for index, item in enumerate(as_list(listed, name)):
        if not isinstance(item, dict):
            raise BadRecord(f"{name}[{index}] is {describe(item)}, but must be an object with role and content.")
        try:
            if is_plain_message(item):
                turns.append(Turn(item))
                continue
            fields = present_fields(item, check)
            if "role" in fields or "from" in fields:
                _add_message(turns, fields, "content" in item, check)
            else:
                turns += _pair(fields)
            check.unused(fields, name)
        except BadRecord as fault:
            raise BadRecord(f"{name}[{index}]: {fault}") from None
    return turns


def _pair(fields: Fields) -> list[Turn]:
    """Qianfan and ms-swift put a prompt and its reply in one object."""
    prompt, reply = next((pair for pair in PAIRS if pair[0] in fields), ("", ""))
    if not prompt:
        raise BadRecord(f"there is no 'role' among {list_names(fields)}.")
    system = as_text(fields.pop("system", ""), "system")
    turns = [*([say("system", system)] if system else []), say("user", as_text(fields.pop(prompt), prompt))]
    if reply not in fields:
        return turns
    text = fields.pop(reply)
    while isinstance(text, list) and len(text) == 1:
        text = text[0]
    if isinstance(text, list) and text:
        raise BadRecord(f"{reply} holds {len(text)} candidates. Keep one, or write a pair as chosen and rejected.")
    return [*turns, say("assistant", as_text(text, reply), take_flags(fields))]


def _add_message(turns: list[Turn], fields: Fields, content_may_be_null: bool, check: FieldCheck) -> None:
    spelled = str(take(fields, "role", "from")[1])
    if not (role := _ROLES.get(spelled.strip().lower())):
        raise BadRecord(f"the role {spelled[:40]!r} is not system, user, assistant or tool.")
    _, content = take(fields, "content", "value")
    has_calls = "tool_calls" in fields or "function_call" in fields
    if content is None and not has_calls and not (role == "assistant" and content_may_be_null):
        raise BadRecord(f"there is no 'content' among {list_names(['role', *fields])}.")
    message: Message
    if role == _CALL:
        message = {"role": "assistant", "content": "", "tool_calls": _calls(content, spelled)}
    else:
        message = {"role": role, "content": _content(content, role, check)}
        if not is_empty(calls := fields.pop("tool_calls", None)):
            if calls := as_list(calls, "tool_calls"):
                message["tool_calls"] = calls
        elif not is_empty(call := fields.pop("function_call", None)):
            message["tool_calls"] = _calls(call, "function_call")
    for key in ("name", "tool_call_id"):
        if value := fields.pop(key, None):
            message[key] = as_text(value, key)
    add_reasoning(message, fields)
    # Only a reply is ever trained, so the weight of any other message says nothing.
    if message["role"] != "assistant":
        for key in _FLAGS:
            fields.pop(key, None)
    trained = take_flags(fields)
    if role == _CALL and turns and turns[-1].message["role"] == "assistant" and len(message) == 3:
        # ms-swift writes the text and each call of one reply as messages of their own.
        earlier = turns.pop()
        if earlier.trained != trained:
            raise BadRecord("this call and the message before it are one reply, but only one of them is to be trained.")
        message = earlier.message | {"tool_calls": earlier.message.get("tool_calls", []) + message["tool_calls"]}
    turns.append(Turn(message, trained))


def add_reasoning(message: Message, fields: Fields) -> None:
    if name := next((name for name in _REASONING if fields.get(name)), None):
        message["reasoning_content"] = as_text(fields.pop(name), name)


def _calls(value: object, name: str) -> list[Any]:
    """Return calls in the form that chat templates take, from one call or a list, as JSON text or not."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    calls: list[Any] = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) and ("name" in call or "function" in call) for call in calls):
        raise BadRecord(f'a {name} must be JSON such as {{"name": "weather", "arguments": {{}}}}.')
    return [call if "function" in call else {"type": "function", "function": call} for call in calls]


def _content(content: object, role: str, check: FieldCheck) -> str:
    if content is None:
        return ""
    if role == "tool" and not isinstance(content, str) and not _are_text_parts(content):
        return as_text(json.dumps(content, ensure_ascii=False, default=str), "content")
    if not isinstance(content, list):
        return as_text(content, "content")
    if not all(isinstance(part, dict) and part.get("type", "text") == "text" for part in content):
        raise BadRecord("content has a part that is not text, but only text is trained.")
    texts = []
    for part in content:
        fields = present_fields(part, check)
        texts.append(as_text(take(fields, "text", "value")[1], "a part of content"))
        check.unused(fields, "content")
    return "".join(texts)


def _are_text_parts(content: object) -> bool:
    """Whether a tool's result is text in parts. Any other list is the result itself."""
    shapes = ({"text"}, {"type", "text"}, {"type", "value"})
    return (
        isinstance(content, list)
        and bool(content)
        and all(
            isinstance(part, dict) and set(part) in shapes and part.get("type", "text") == "text" for part in content
        )
    )
