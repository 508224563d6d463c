"""Account for every field of a record: it is used, harmless, ignored by the recipe, or named to the user."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from harness.data.readers.records import MAX_FAULTS, Parsed, Record, is_empty, parse_all
from harness.data.readers.source import RecordFile
from netprobe.support.errors import InputError

# These say which record this is, or where it came from.
_HARMLESS = re.compile(
    r"(.*_)?(u?u?ids?|idx|index|hash|url|source|timestamp)|[qp]id|unnamed:_\d+|__index_level_\d+__|"
    r"meta(data)?|category|domain|topic|task(_type)?|kind|type|lang(uage)?|licen[cs]e|dataset|split|origin|author|"
    r"model(_name)?|date|(created|updated)(_at)?|label_(text|name|desc?)|channel|序号|编号|来源|"
)
# These choose or weigh what is trained, in any kind of record.
_WEIGHTS = re.compile(r"(.*_)?(loss|weights?|masks?|kto)(_.*)?|train(able|_on.*)?|skip|exclude|ignore")
_MOST_NAMES = 1000


@lru_cache(maxsize=_MOST_NAMES)
def plain_name(name: str) -> str:
    """One spelling for a field's name: `System Prompt` is `system_prompt`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def may_hold_text(name: str) -> bool:
    """False for a field that is known to be an id, a source or the like."""
    return not _HARMLESS.fullmatch(plain_name(name))


@dataclass
class _Sightings:
    line: int
    count: int = 0


class FieldCheck:
    """Counts the fields that a reader did not use, and reports them when the file ends."""

    def __init__(self, file: RecordFile, serious: re.Pattern[str], column_for: Callable[[str], str | None]) -> None:
        """`serious` matches the fields that may change what is trained.

        `column_for` returns the key of `data.columns` that would use a field, if there is one.
        """
        self._file, self._serious, self._column_for = file, serious, column_for
        self.ignored = frozenset(map(plain_name, file.ignored_fields))
        self._errors: dict[str, _Sightings] = {}
        self._others: dict[str, _Sightings] = {}
        self._remarks: dict[str, _Sightings] = {}
        self._line = 0

    def unused(self, fields: Mapping[str, Any], inside: str = "") -> None:
        """Count fields that were not used. `inside` names the part of the record that holds them."""
        for name, value in fields.items():
            if is_empty(value) or name in self.ignored or f"{inside}.{name}" in self.ignored:
                continue
            weighs = _WEIGHTS.fullmatch(name) and not (name.endswith("weight") and value in (1, "1"))
            if weighs or not _HARMLESS.fullmatch(name):
                found = self._errors if weighs or self._serious.fullmatch(name) else self._others
                self._count(found, f"{inside}.{name}" if inside else name)

    def remark(self, text: str) -> None:
        """Count something that the user should know about this record."""
        self._count(self._remarks, text)

    def _count(self, found: dict[str, _Sightings], name: str) -> None:
        if name in found or len(found) < _MOST_NAMES:
            found.setdefault(name, _Sightings(self._line)).count += 1

    def parse_all(self, records: Iterable[Record], parse: Callable[[Any], Parsed]) -> Iterator[tuple[int, Parsed]]:
        def noting_lines() -> Iterator[Record]:
            for record in records:
                self._line = record[0]
                if self._file.for_prediction:
                    self._file.remember(record[1])
                yield record

        for parsed in parse_all(self._file.path, noting_lines(), parse):
            # The file will be refused, so the rest of it is only counted.
            if not self._errors:
                yield parsed
        self._report()

    def _report(self) -> None:
        path = self._file.path
        refusals = [
            f"{path}:{seen.line}: the field {name[:60]!r} ({_times(seen)}) is not read, and it may change what is "
            f"trained. {self._advice([name])}"
            for name, seen in list(self._errors.items())[:MAX_FAULTS]
        ]
        if refusals:
            raise InputError(_printable("\n".join(refusals)))
        if others := list(self._others.items())[:MAX_FAULTS]:
            listed = ", ".join(f"{name[:60]!r} ({_times(seen)}, from line {seen.line})" for name, seen in others)
            more = ", and more" * (len(self._others) > len(others))
            advice = self._advice([name for name, _ in others])
            self._file.warnings.append(_printable(f"{path}: these fields are not read: {listed}{more}. {advice}"))
        self._file.warnings += [f"{path}:{seen.line}: {text} ({_times(seen)})." for text, seen in self._remarks.items()]

    def _advice(self, names: list[str]) -> str:
        ignore = f"data.ignore_fields: [{', '.join(name[:60] for name in names)}]"
        for name in names:
            if "." not in name and not _WEIGHTS.fullmatch(name) and (column := self._column_for(name)):
                return f"To use it, set data.columns: {{{column}: {name[:60]}}}. To leave it out, set {ignore}."
        return f"Bring the records into a form that docs/data.md lists. To leave it out, set {ignore}."


def _times(seen: _Sightings) -> str:
    return "once" if seen.count == 1 else f"{seen.count:,} times"


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
