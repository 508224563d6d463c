"""Checks of a file's labels as a whole: several labels in one cell, and different spellings of one class."""

import re
import unicodedata
from collections import Counter

from harness.data.readers.source import RecordFile
from netprobe.support.errors import InputError

_SEPARATOR = re.compile(r"[,，;；|、]|(?<=\d) +(?=\d)")


def check_labels(file: RecordFile, first_lines: dict[str, int], listed: set[str]) -> None:
    """`first_lines` has each label's first line. A label that the user has `listed` in the recipe is meant as it is."""
    parts = {label: _parts(label) for label in first_lines}
    uses = Counter(part for found in parts.values() for part in found)
    for label, line in first_lines.items():
        # "Arts, Culture" is one class, unless both words also occur in other labels.
        if len(parts[label]) > 1 and all(uses[part] > 1 for part in parts[label]) and label not in listed:
            raise InputError(
                f"{file.path}:{line}: the label {label[:40]!r} lists several classes. This is multi-label data, but a "
                "record can have only one class. If each combination is a class of its own, list them in data.labels."
            )
    refuse_look_alikes({label: f"{file.path}:{line}" for label, line in first_lines.items()}, listed)


def refuse_look_alikes(places: dict[str, str], listed: set[str]) -> None:
    """`places` has the file and the line where each label first occurs."""
    spellings: dict[str, str] = {}
    for label, place in places.items():
        other = spellings.setdefault(_appearance(label), label)
        if other != label and not {label, other} <= listed:
            # Two spellings of an accent look the same in print.
            show = ascii if unicodedata.normalize("NFC", label) == unicodedata.normalize("NFC", other) else repr
            path, _, line = places[other].rpartition(":")
            where = f"line {line}" if place.startswith(f"{path}:") else places[other]
            raise InputError(
                f"{place}: the label {show(label[:40])} looks like {show(other[:40])} ({where}), but is another class. "
                "Spell them alike, or list all classes in data.labels."
            )


def _parts(label: str) -> set[str]:
    return {part.strip(" []'\"") for part in _SEPARATOR.split(label)} - {""}


def _appearance(label: str) -> str:
    """The label without case, full-width forms, invisible characters, repeated spaces and a full stop."""
    visible = (letter for letter in unicodedata.normalize("NFKC", label) if unicodedata.category(letter) != "Cf")
    return " ".join("".join(visible).split()).casefold().rstrip(".。")
