"""The parts of one chat record: its turns, its system text and its tools. SFT and DPO both build on them."""

from typing import Any

from harness.data.readers.advice import UnknownColumns
from harness.data.readers.chat_names import PROMPTS, REPLIES, SERIOUS, SYSTEMS, TURN_LISTS, guess_columns
from harness.data.readers.fields import FieldCheck, may_hold_text, plain_name, present_fields, take
from harness.data.readers.free_text import count_words
from harness.data.readers.messages import Turn, add_reasoning, only_candidate, read_turns, say
from harness.data.readers.records import RecordFile, as_flag, as_list, as_text, describe, is_empty, list_names
from harness.models.tokenizers.conversation import BadRecord, Conversation, Message

_USUAL_REPLY = {"prompt": "completion", "question": "answer"}
_MOST_WORDS_OF_A_TEMPLATE = 40
_MEDIA = frozenset(("images", "image", "videos", "video", "audios", "audio", "image_info", "video_info"))

_OTHER_KINDS = {
    "text_info": "ERNIEKit's format for images and video. Write a record of text alone with 'src' and 'tgt'",
    "completions": "a list of steps or of candidates, as in TRL's stepwise supervision. Write one 'completion'",
    "positive_messages": "ms-swift's format for embedding and reranking models, which are not trained here",
    "input_ids": "a list of tokens. Give the text, since the model's own tokenizer must make the tokens",
}


class ChatReading:
    """What the records of one file share."""

    def __init__(self, file: RecordFile, check: FieldCheck, replies: tuple[str, ...]) -> None:
        self.check, self.replies = check, replies
        self.columns = {key: plain_name(name) for key, name in file.columns if name}


class ChatRecord:
    """Each method removes from `fields` what it uses, so that the fields that are left can be reported."""

    def __init__(self, record: object, reading: ChatReading) -> None:
        if isinstance(record, list):
            record = {"messages": record}
        if not isinstance(record, dict):
            raise BadRecord(f'the record is {describe(record)}, but must be an object such as {{"messages": [...]}}.')
        self._record, self.check = record, reading.check
        self.fields = present_fields(record, self.check)
        if isinstance(inner := self.fields.get("input"), dict) and "messages" in inner:  # OpenAI's pairs
            self.fields = present_fields(self.fields.pop("input"), self.check) | self.fields
        if not _MEDIA.isdisjoint(self.fields) and any(self.fields.get(name) for name in _MEDIA):
            raise BadRecord("the record refers to images, video or audio, but only text is trained.")
        # A file may mix formats, so a record that lacks a column of the recipe is read by the usual names.
        self.named = {key: self.fields.pop(name) for key, name in reading.columns.items() if name in self.fields}
        self._columns, self._replies = reading.columns, reading.replies
        if "response" in self.named:  # The recipe has chosen among the record's replies.
            for name in (*REPLIES, "tgt"):
                self.fields.pop(name, None)
        # Beside `instruction` or `prompt`, a label may also be a topic.
        self.label_is_of_replies = not self.fields.keys().isdisjoint(("src", *TURN_LISTS))

    def take(self, column: str, *usual: str) -> tuple[str, Any]:
        """Remove the field that `data.columns` names, or else a usual one. Return its name and its value."""
        if not self.fields and not self.named:
            return "", None
        if column in self.named:
            return self._columns[column], self.named.pop(column)
        # A field with text wins over an empty one.
        return take(self.fields, *(name for name in usual if self.fields.get(name, "") != ""), *usual)

    def column_name(self, name: str) -> str:
        """Return the field that `data.columns` has under this key, or else the name itself."""
        return self._columns.get(name, name)

    def turns(self, *, open_ended: bool = False) -> list[Turn]:
        """Return all turns. If `open_ended`, the replies are a pair that the caller adds, so there may be none."""
        if "prompt" not in self.named:
            name, listed = take(self.fields, *TURN_LISTS)
            if name:
                return self._with_reply(read_turns(listed, name, self.check), *self.take("response"))
            if "src" in self.fields:
                return self._ernie_turns(open_ended)
        return self._one_turn(open_ended)

    def _ernie_turns(self, open_ended: bool) -> list[Turn]:
        users, replies = _texts(self.fields.pop("src"), "src"), _texts(self.take("response", "tgt")[1], "tgt")
        if replies and len(users) != len(replies) and not (open_ended and len(users) == len(replies) + 1):
            raise BadRecord(f"src has {len(users)} turns and tgt has {len(replies)}, but they must pair up.")
        replies = replies if replies or open_ended else [""] * len(users)
        turns = []
        for index, user in enumerate(users):
            turns += [say("user", user), *(say("assistant", reply) for reply in replies[index : index + 1])]
        if as_flag(self.fields.pop("is_system", 0), "is_system") and users:
            label = self.fields.get("label")
            if isinstance(label, list) and len(label) == len(users):
                self.fields["label"] = label[1:]
            return [say("system", users[0]), *turns[1 + bool(replies) :]]
        return turns

    def _one_turn(self, open_ended: bool) -> list[Turn]:
        self._read_source_as_input()
        name, prompt = self.take("prompt", *PROMPTS)
        reply = self.take("response", _USUAL_REPLY.get(name, "response"), *REPLIES)
        is_list = isinstance(prompt, list) and _all_objects(prompt)
        if not name and isinstance(reply[1], list) and _all_objects(reply[1]) and "response" in self._columns:
            return self.replies(reply[1], reply[0])  # A side of a pair may be a whole conversation.
        if not name and open_ended:
            return []
        if not name or not (reply[0] or open_ended or is_list or self._reply_is_null(name)):
            raise self._unknown_format()
        if is_list:
            turns = read_turns(prompt, name, self.check)
            return self._with_reply([Turn(turn.message, False) for turn in turns] if reply[0] else turns, *reply)
        parts = [as_text(prompt, name), as_text(self.fields.pop("input", ""), "input")]
        if "context" in self.named or not isinstance(self.fields.get("context"), dict):
            name, context = self.take("context", "context")
            parts += [text for text in _texts(context, name) if text not in parts]
        turns = [*self._history(), say("user", "\n".join(filter(None, parts)))]
        return self._with_reply(turns, *reply) if reply[0] or open_ended else [*turns, say("assistant", "")]

    def _read_source_as_input(self) -> None:
        """Beside `target`, `source` is the text to translate or to rewrite. Elsewhere it is the record's origin."""
        fields = self.fields
        if "target" not in fields or not isinstance(fields.get("source"), str) or self.named.keys() - {"system"}:
            return
        if all(is_empty(fields.get(name)) for name in PROMPTS if name != "instruction"):
            fields["input"] = fields.pop("source")
            if "instruction" in fields:
                self.check.remark("'source' stands beside 'target', so it is read as a part of the prompt")

    def _reply_is_null(self, prompt: str) -> bool:
        names = set(map(plain_name, self._record))
        if not names.isdisjoint((*REPLIES, self._columns.get("response"))):
            return True
        # If another text is left, that may be the reply under an unusual name.
        left = set(filter(may_hold_text, self.fields)) - {"input", "context", *SYSTEMS}
        return prompt == "instruction" and not any(isinstance(self.fields[name], str) for name in left)

    def _history(self) -> list[Turn]:
        history = self.fields.pop("history", None)
        history = [] if is_empty(history) else as_list(history, "history")
        if _all_objects(history):
            return read_turns(history, "history", self.check)
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRecord("history must be a list of [user, reply] pairs.")
        roles = ("user", "assistant")
        return [say(role, as_text(text, "history")) for pair in history for role, text in zip(roles, pair, strict=True)]

    def _with_reply(self, turns: list[Turn], name: str, reply: object) -> list[Turn]:
        if not name:
            return turns
        added = self.replies(reply, name)
        messages = [turn.message for turn in added]
        if added and messages[: len(turns)] == [turn.message for turn in turns]:
            added = added[len(turns) :]  # The field repeats the prompt.
        elif added and messages[0]["role"] in ("system", "user"):
            return whole_conversation(turns, added)
        if added and turns and turns[-1].message["role"] == "assistant" == added[0].message["role"]:
            raise BadRecord(f"the prompt ends inside a reply, and {name} goes on with it. Write it in one piece.")
        if len(added) == 1 and "reasoning_content" not in added[0].message:
            add_reasoning(added[0].message, self.fields)
        return turns + added

    def replies(self, value: object, name: str) -> list[Turn]:
        """Read a reply that is a text, a message or a list of messages."""
        if isinstance(value, dict) or (isinstance(value, list) and _all_objects(value)):
            return read_turns(value if isinstance(value, list) else [value], name, self.check)
        return [say("assistant", only_candidate(value, name))]

    def blank_prompt(self) -> BadRecord | None:
        """Return the error for a record whose prompt is null, or an empty cell."""
        names = {plain_name(name): name for name in self._record}
        prompts = [names[name] for name in (self._columns.get("prompt"), *PROMPTS, *TURN_LISTS) if name in names]
        if prompts and all(is_empty(self._record[name]) for name in prompts):
            return BadRecord(f"{prompts[0][:40]} is empty. Fill it in, or remove the record.")
        return None

    def _unknown_format(self) -> BadRecord:
        if kind := next((name for name in _OTHER_KINDS if name in self.fields), ""):
            return BadRecord(f"{kind!r} is {_OTHER_KINDS[kind]}.")
        if blank := self.blank_prompt():
            return blank
        message = (
            "no known chat format: a record needs 'messages', 'src' and 'tgt', 'instruction' and 'output', or "
            f"'conversations', and this one has {list_names(self._record)}."
        )
        if wrapped := [name for name, value in self._record.items() if isinstance(value, list) and _all_objects(value)]:
            message += f" If {wrapped[0][:40]!r} holds the records, save that list alone."
        elif [name for name in self.fields if may_hold_text(name)] in (["text"], ["tgt"]):
            message += " To train on documents, set train.objective: pretrain."
        return self.unknown_columns(message)

    def unknown_columns(self, message: str) -> UnknownColumns:
        guesses = guess_columns(self._record, self._replies, self.check.ignored)
        if "chosen" in self._replies:
            return UnknownColumns(message, guesses, "If the names are right, and `chosen` is the better reply, set")
        return UnknownColumns(message, guesses)

    def conversations(self, *versions: list[Turn]) -> list[Conversation]:
        """Add the record's system text, context and tools to each list of turns, and report the unused fields."""
        tools, system, context = None, "", ""
        if self.fields or self.named:
            tools, system = self._tools(), self._system()
            context = "\n".join(_texts(*reversed(self.take("context"))))
        conversations = []
        for turns in versions:
            if system and not (turns and turns[0].message["role"] == "system"):
                turns = [say("system", system), *turns]
            elif system:
                self.fields["system"] = system  # A second system text is reported, unless it repeats the first.
            messages = [turn.message for turn in turns]
            if context:
                first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
                if first is None:
                    raise BadRecord("the record has a context, but no turn of the user to add it to.")
                messages[first] = messages[first] | {"content": f"{messages[first]['content']}\n{context}"}
            trained = [
                index
                for index, (message, wanted) in enumerate(turns)
                if wanted and message["role"] == "assistant" and (message["content"].strip() or "tool_calls" in message)
            ]
            conversations.append(Conversation(messages, trained, tools))
        if self.fields or self.named:
            self._report_unused(conversations)
        return conversations

    def _tools(self) -> list[Any] | None:
        name, tools = take(self.fields, "tools", "functions")
        return None if not tools or is_empty(tools) else as_list(tools, name) or None

    def _system(self) -> str:
        # PaddleNLP keeps the system text in `context`.
        if isinstance(self.fields.get("context"), dict):
            inner = present_fields(self.fields.pop("context"), self.check)
            if "system" in inner and not self.fields.get("system"):
                self.fields["system"] = inner.pop("system")
            if not all(map(is_empty, inner.values())):
                self.fields["context"] = inner
        name, system = self.take("system", *SYSTEMS)
        return as_text(system, name) if name else ""

    def _report_unused(self, conversations: list[Conversation]) -> None:
        """Data sets often repeat the prompt or the answer in a field of its own. Nothing is lost with such a field."""
        left = self.fields | {self._columns[key]: value for key, value in self.named.items()}
        messages = [message for conversation in conversations for message in conversation.messages]
        for name, value in left.items():
            comparable = SERIOUS.fullmatch(name) and type(value) in (str, int, float)
            if comparable and any(str(value).strip() in message["content"] for message in messages):
                left[name] = None
        self.check.unused(left, is_lost=lambda text: _is_lacking(text, messages))


def whole_conversation(prompt: list[Turn], whole: list[Turn]) -> list[Turn]:
    """Return `whole`, which a record has beside its prompt, with that prompt's system text. It must have the rest."""
    system = prompt[:1] if prompt and prompt[0].message["role"] == "system" != whole[0].message["role"] else []
    known = [turn.message for turn in whole]
    if any(turn.message["content"].strip() and turn.message not in known for turn in prompt[len(system) :]):
        raise BadRecord("the replies come with another prompt than the record's own. Name one in data.ignore_fields.")
    return system + whole


def _is_lacking(text: str, messages: list[Message]) -> bool:
    """False for a text that a message has, and for one that only puts a template round them all, as Alpaca's does."""
    text, contents = text.strip(), [message["content"].strip() for message in messages]
    if any(text in content for content in contents):
        return False
    rest, at = [], 0
    # Alpaca's template has its instruction and its input apart.
    for line in (line for content in contents for line in content.splitlines()):
        if (found := text.find(line, at)) < 0:
            return True
        rest.append(text[at:found])
        at = found + len(line)
    return count_words(" ".join([*rest, text[at:]])) > _MOST_WORDS_OF_A_TEMPLATE


def _all_objects(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) for item in items)


def _texts(value: object, name: str) -> list[str]:
    if isinstance(value, list):
        return [as_text(item, f"{name}[{index}]") for index, item in enumerate(value)]
    return [] if value is None else [as_text(value, name)]
