"""Read chat records as the first release did, mistakes included. A run that it began must resume on the same tokens.

The results of this module must never change. Faults need no good message here: the present reader gives that.
"""

from collections.abc import Callable
from typing import Any

from harness.data.readers.fields import FieldCheck
from harness.data.readers.records import as_flag, as_list, as_text
from harness.models.tokenizers.conversation import BadRecord, Conversation, Message

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
}
_PROMPT_AND_REPLY = (("prompt", "completion"), ("prompt", "response"), ("query", "response"), ("question", "answer"))
_MISREAD = (
    "THIS RUN TRAINS ON MISREAD RECORDS. The release that began it read this record wrongly, and a resumed run must do "
    "the same. Start again in a new output_dir to have it read correctly"
)
_Turns = list[tuple[Message, bool]]


def keeping_old_results(parse: Callable[[Any], Conversation], check: FieldCheck) -> Callable[[Any], Conversation]:
    """Wrap today's `parse`, so that the old result wins, with a warning if the two differ."""

    def parse_as_then(record: Any) -> Conversation:
        try:
            old = _conversation(record)
        except (BadRecord, LookupError, TypeError, AttributeError, ValueError):
            return parse(record)
        try:
            same = parse(record) == old._replace(tools=old.tools or None)
        except BadRecord:
            same = False
        if not same:
            check.remark(_MISREAD)
        return old

    return parse_as_then


def _conversation(record: Any) -> Conversation:
    fields = _fields({"messages": record} if isinstance(record, list) else record)
    turns = _turns(fields)
    if (system := as_text(fields.get("system", ""), "")) and not (turns and turns[0][0]["role"] == "system"):
        turns.insert(0, ({"role": "system", "content": system}, False))
    trained = [
        index
        for index, (message, flag) in enumerate(turns)
        if message["role"] == "assistant" and flag and (message["content"].strip() or "tool_calls" in message)
    ]
    tools = as_list(fields["tools"], "") if fields.get("tools") else None
    return Conversation([message for message, _ in turns], trained, tools)


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in record.items() if value is not None}


def _turns(fields: dict[str, Any]) -> _Turns:
    for name in ("messages", "conversations", "conversation"):
        if name in fields:
            return _labelled([_message(_fields(turn)) for turn in as_list(fields[name], "")], fields)
    if "src" in fields:
        users, replies = (_listed(fields.get(name, [])) for name in ("src", "tgt"))
        return _labelled(_paired(list(zip(users, replies or [""] * len(users), strict=True))), fields)
    if "instruction" in fields:
        prompt = "\n".join(filter(None, (as_text(fields.get(name, ""), "") for name in ("instruction", "input"))))
        last = [prompt, fields.get("response", fields.get("output", ""))]
    else:
        pairs = [[fields[prompt], fields[reply]] for prompt, reply in _PROMPT_AND_REPLY if {prompt, reply} <= {*fields}]
        last = pairs[0]
    return _paired([as_list(pair, "") for pair in (*as_list(fields.get("history") or [], ""), last)])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _paired(pairs: list[Any]) -> _Turns:
    return [
        ({"role": role, "content": as_text(text, "")}, True)
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _labelled(turns: _Turns, fields: dict[str, Any]) -> _Turns:
    replies = [index for index, (message, _) in enumerate(turns) if message["role"] == "assistant"]
    label = fields.get("label", 1)
    for index, flag in zip(replies, label if isinstance(label, list) else [label] * len(replies), strict=True):
        turns[index] = turns[index][0], as_flag(flag, "") and turns[index][1]
    return turns


def _message(fields: dict[str, Any]) -> tuple[Message, bool]:
    content = fields.get("content", fields.get("value", ""))
    parts = [part["text"] for part in content] if isinstance(content, list) else [content]
    role = _ROLES[str(fields.get("role", fields.get("from"))).strip().lower()]
    message: Message = {"role": role, "content": "".join(as_text(part, "") for part in parts)}
    if fields.get("tool_calls"):
        message["tool_calls"] = as_list(fields["tool_calls"], "")
    message |= {
        key: as_text(fields[key], "") for key in ("name", "tool_call_id", "reasoning_content") if fields.get(key)
    }
    return message, all(as_flag(fields[key], "") for key in ("weight", "loss", "label") if key in fields)
