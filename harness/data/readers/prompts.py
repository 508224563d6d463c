"""Conversations for a model to answer: any chat record or pair, with or without its last reply."""

from collections.abc import Iterator

from harness.data.readers.chat_record import REPLIES, ChatReading, ChatRecord, chat_records
from harness.data.readers.preferences import pair_fields, parse_preference
from harness.data.readers.source import RecordFile
from harness.models.tokenizers.conversation import BadRecord, Conversation

# These hold the expected reply, or say how to train on it. The model sees none of them.
_ABOUT_THE_REPLY = (*REPLIES, "tgt", "label", "kto_tag", "weight", "loss_weight", "loss_scale")


def read_prompts(file: RecordFile) -> Iterator[tuple[int, Conversation]]:
    """Yield each record's line, and its conversation up to the reply that the model is to give."""
    reading = ChatReading(file)
    return reading.check.parse_all(chat_records(file), lambda record: _parse(record, reading))


def _parse(value: object, reading: ChatReading) -> Conversation:
    record = ChatRecord(value, reading)
    if pair_fields(record) and "response" not in record.named:
        messages, replies, tools = parse_preference(value, reading).chosen
        messages = messages[: replies[0]] if replies else messages
    else:
        for name in pair_fields(record):
            record.fields.pop(name, None)
        turns = record.turns(open_ended=True)
        if not turns:
            raise BadRecord("the record has no 'messages' and no 'prompt'. Name its field with data.columns.prompt.")
        for name in _ABOUT_THE_REPLY:
            record.fields.pop(name, None)
        messages, _, tools = record.conversations(turns)[0]
    if messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if not messages or messages[-1]["role"] not in ("user", "tool") or not messages[-1]["content"].strip():
        raise BadRecord("there is nothing to answer: the last reply must follow a text of the user or of a tool.")
    return Conversation(messages, [], tools)
