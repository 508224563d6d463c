"""Conversations for SFT, from every chat format that docs/guides/data.md lists, and for a model to answer."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from harness.data.readers.advice import UnknownColumns
from harness.data.readers.chat_files import read_chat
from harness.data.readers.chat_names import CHOSEN, REPLIES
from harness.data.readers.chat_record import ChatReading, ChatRecord
from harness.data.readers.messages import Turn, is_plain_message, take_flags
from harness.data.readers.preferences import pair_fields, parse_preference
from harness.data.readers.records import FLAG_VALUES, RecordFile, as_flag
from harness.models.tokenizers.conversation import BadRecord, Conversation, Message

_RECORD_FLAGS = ("kto_tag", "weight", "loss_weight", "loss_scale")
# These hold the expected reply, or say how to train on it. The model sees none of them.
_ABOUT_THE_REPLY = (*REPLIES, "tgt", "label", "kto_tag", "weight", "loss_weight", "loss_scale")


def read_conversations(file: RecordFile) -> Iterator[tuple[int, Conversation]]:
    """Yield each record's line and its conversation."""
    return read_chat(file, parse_conversation, ("response",))


def parse_conversation(value: object, reading: ChatReading) -> Conversation:
    # A short cut for the commonest record.
    messages = value.get("messages") if type(value) is dict and len(value) == 1 else None
    if type(messages) is list and all(map(is_plain_message, messages)):
        trained = [n for n, turn in enumerate(messages) if turn["role"] == "assistant" and turn["content"].strip()]
        return _with_a_prompt(Conversation(messages, trained), reading)
    record = ChatRecord(value, reading)
    if len(record.fields) + len(record.named) > 1:
        _refuse_preferences(record)
    turns = record.turns()
    if record.fields:
        turns = _apply_flags(record, turns)
    return _with_a_prompt(record.conversations(turns)[0], reading)


def _with_a_prompt(conversation: Conversation, reading: ChatReading) -> Conversation:
    if not conversation.trained:
        return conversation
    for message in conversation.messages:
        if message["role"] != "assistant" and message["content"].strip():
            return conversation
    if not any(message["role"] == "user" for message in conversation.messages):
        raise BadRecord(
            "the reply has no prompt. Fill that in, or remove the record. To train on documents, set train.objective: "
            "pretrain."
        )
    reading.check.remark("the prompt is empty, and the reply is trained as the answer to that")  # as the other tools do
    return conversation


def _refuse_preferences(record: ChatRecord) -> None:
    if not (names := pair_fields(record)):
        return
    if "response" not in record.named:
        message = f"this is preference data ({', '.join(names)}). Set train.objective: dpo."
        if better := [record.column_name(name) for name in names if name in CHOSEN]:
            raise UnknownColumns(message, [{"response": better[0]}], "For SFT on the better replies, set")
        if "sort" not in names:  # ms-swift: the record's own last reply is the better one.
            message += f" For SFT on the better replies, set {record.check.ignoring(names)}."
        raise BadRecord(message)
    for name in names:
        record.fields.pop(name, None)
        if name in ("chosen", "rejected"):
            record.named.pop(name, None)


def _apply_flags(record: ChatRecord, turns: list[Turn]) -> list[Turn]:
    """Leave out of training the replies that the record's `label`, `kto_tag` or weight marks with 0 or false."""
    replies = [index for index, turn in enumerate(turns) if turn.message["role"] == "assistant"]
    flags = [take_flags(record.fields, _RECORD_FLAGS)] * len(replies)
    label = record.fields.get("label", 1)
    items = label if isinstance(label, list) else [label]
    if record.label_is_of_replies or all(item in FLAG_VALUES for item in items):  # a topic is reported as not read
        record.fields.pop("label", None)
        labels = label if isinstance(label, list) else [label] * len(replies)
        if len(labels) != len(replies):
            raise BadRecord(f"label has {len(labels)} entries for {len(replies)} replies, but needs one for each.")
        flags = [as_flag(item, "label") and flag for item, flag in zip(labels, flags, strict=True)]
    if flags and not any(flags):
        record.check.remark("a record whose label, kto_tag or weight is 0 or false is not trained")
    for index, flag in zip(replies, flags, strict=True):
        if not flag:
            turns[index] = Turn(turns[index].message, False)
    return turns


class Question(NamedTuple):
    prompt: Conversation
    """Up to the reply that the model is to give."""
    reply: Message | None
    """The record's own, if it has one that training would learn."""


def question_at(conversation: Conversation, index: int) -> Question | None:
    """Ask for the message at `index`. Return None if no text of the user or of a tool comes before it."""
    messages, trained, tools = conversation
    if index < 1 or messages[index - 1]["role"] not in ("user", "tool") or not messages[index - 1]["content"].strip():
        return None
    return Question(Conversation(messages[:index], [], tools), messages[index] if index in trained else None)


def read_prompts(file: RecordFile) -> Iterator[tuple[int, Question]]:
    """Yield each record's line, and what it asks. Of a pair, the chosen reply is the record's own."""
    return read_chat(file, _parse_prompt, ())


def _parse_prompt(value: object, reading: ChatReading) -> Question:
    record, index = ChatRecord(value, reading), None
    if pair_fields(record) and "response" not in record.named:
        conversation = parse_preference(value, reading).chosen
        index = next(iter(conversation.trained), None)
    else:
        for name in pair_fields(record):
            record.fields.pop(name, None)
        turns = record.turns(open_ended=True)
        if not turns:
            raise record.unknown_columns("the record has no 'messages' and no 'prompt'.")
        with contextlib.suppress(BadRecord):  # a flag that cannot be read does not keep a prompt from being answered
            turns = _apply_flags(record, turns)
        for name in _ABOUT_THE_REPLY:
            record.fields.pop(name, None)
        conversation = record.conversations(turns)[0]
    if index is None:
        messages = conversation.messages
        index = len(messages) - bool(messages and messages[-1]["role"] == "assistant")
    if not (question := question_at(conversation, index)):
        raise BadRecord("there is nothing to answer: the last reply must follow a text of the user or of a tool.")
    return question
