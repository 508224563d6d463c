"""Short ways to read records in a test."""

import json
import re
import tempfile
from pathlib import Path

import yaml

from harness.data.readers import open_records, read_conversations
from harness.recipe.data import Data


def read_file(path, reader=read_conversations, **data):
    """The records and the warnings."""
    with open_records(str(path), Data(train=str(path), **data)) as file:
        return [record for _, record in reader(file)], file.warnings


def read_records(records, reader=read_conversations, **options):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "data.jsonl")).write_text("".join(json.dumps(record) + "\n" for record in records))
        return read_file(path, reader, **options)


def suggested(message):
    """Each recipe line that a message suggests, as keys of the `data` section."""
    lines = re.findall(r"(?<=\s)data\.(\w+: (?:\[.*?\]|\{.*?\}|[\w-]+))(?=[.,\s]|$)", message)
    return list(map(yaml.safe_load, lines))


def parse_conversation(record):
    return read_records([record])[0][0]
