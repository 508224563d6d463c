"""Read a recipe's YAML into dictionaries and lists of text, and remember the line of every key."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from harness.recipe.encoding import UTF_8, decode, encoding_notice
from harness.recipe.fields import Scalar
from netprobe.support.errors import InputError

MAX_BYTES = 2**20
MAX_DEPTH = 32
_NULLS = ("", "~", "null", "Null", "NULL")

KeyPath = tuple[str | int, ...]


@dataclass
class Document:
    source: str
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[KeyPath, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Mistakes that do not stop the reading, to be reported with the others."""
    warnings: list[str] = field(default_factory=list)

    def place(self, path: KeyPath) -> str:
        """Where the key was written, or else its nearest parent."""
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path, self.source)

    def override(self, argument: str) -> None:
        key, equals, text = argument.partition("=")
        path = tuple(key.split("."))
        if not equals or not all(path) or len(path) > MAX_DEPTH:
            raise InputError(f"command line: {argument!r} is not key.path=value; a command of your own goes after --")
        parent = self.values
        for depth, name in enumerate(path[:-1], 1):
            if not isinstance(parent.get(name), dict):
                parent[name] = {}
                self.places[path[:depth]] = "command line"
            parent = parent[name]
        self.places = {known: place for known, place in self.places.items() if known[: len(path)] != path}
        if text[:1] in ("[", "{", "'", '"'):
            parent[path[-1]] = _Reader(self, Path(), f"command line: {key}", numbered=False).read(text, path)
        else:
            parent[path[-1]] = None if text and text in _NULLS else Scalar(text)
        self.places[path] = "command line"


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give a recipe file; `python -m harness init` writes one") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: a recipe is at most 1 MiB. Is this the data file?")
    try:
        text, encoding = decode(raw)
    except UnicodeError:
        raise InputError(f"{path}: this is not text in an encoding that is recognised; save it as UTF-8") from None
    document = Document(str(path), warnings=[] if encoding == UTF_8 else [encoding_notice(path, encoding)])
    values = _Reader(document, path.absolute().parent, str(path)).read(text, ())
    if not isinstance(values, dict):
        raise InputError(f"{path}:1: there are no `key: value` lines; `python -m harness init` writes an example")
    document.values = values
    return document


class _Reader:
    def __init__(self, document: Document, base: Path, source: str, numbered: bool = True) -> None:
        self._document, self._base, self._source, self._numbered = document, base, source, numbered
        self._budget = MAX_BYTES

    def read(self, text: str, path: KeyPath) -> Any:
        try:
            self._refuse_deep_nesting(text)
            nodes = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value != ""]
        except yaml.MarkedYAMLError as error:
            raise InputError(self._describe(error, text)) from None
        except yaml.reader.ReaderError as error:
            place = self._at(text.count("\n", 0, error.position))
            raise InputError(f"{place}: remove the control character U+{ord(text[error.position]):04X}") from None
        if len(nodes) > 1:
            raise InputError(f"{self._at(nodes[1].start_mark.line)}: a second document starts here; remove the `---`")
        return self._convert(nodes[0], path) if nodes else (Scalar("") if path else None)

    def _at(self, line: int) -> str:
        return f"{self._source}:{line + 1}" if self._numbered else self._source

    def _refuse_deep_nesting(self, text: str) -> None:
        """Before composing, which recurses."""
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                line = event.start_mark.line if event.start_mark else 0
                raise InputError(f"{self._at(line)}: a recipe has at most {MAX_DEPTH} levels")

    def _describe(self, error: yaml.MarkedYAMLError, text: str) -> str:
        marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark] or [0]
        lines = text.splitlines()
        for number in (*marks, max(marks[0] - 1, 0)):
            line = "".join(lines[number : number + 1]).split(" #")[0]
            for slip, fix in (
                (r"\t", "YAML allows no tab here; use spaces"),
                (r"^\s*[\w.]+：", "replace the full-width colon ： with `: `"),
                (r"^ *[\xa0\u3000]|:[\xa0\u3000]", "replace the no-break or full-width spaces with plain ones"),
                (r"^\s*[\w.]+[:=]\S", "write `key: value`, with a space after the colon"),
            ):
                if re.search(slip, line):
                    return f"{self._at(number)}: {fix}"
        opened = f" ({error.context} from line {marks[-1] + 1})" if error.context and self._numbered else ""
        return f"{self._at(marks[0])}: not valid YAML: {error.problem}{opened}. Check indentation, quotes and brackets"

    def _convert(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        place = self._at(node.start_mark.line)
        self._budget -= 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 1)
        if self._budget < 0 or depth > MAX_DEPTH:
            raise InputError(f"{place}: with its aliases expanded, a recipe is at most 1 MiB and {MAX_DEPTH} levels")
        self._document.places.setdefault(path, place)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, path, depth)
        assert isinstance(node, yaml.ScalarNode)
        if node.style is None and node.value in _NULLS:
            return None
        scalar = Scalar(node.value)
        scalar.quoted, scalar.base = node.style is not None, self._base
        return scalar

    def _convert_mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        first_lines: dict[str, int] = {}
        for key, value in node.value:
            place = self._at(key.start_mark.line)
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be a word; is this a template that was not filled in?")
            self._budget -= len(key.value)
            if key.value == "<<":
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(parent, yaml.MappingNode):
                        raise InputError(f"{place}: `<<` takes an alias of a mapping")
                    merged = self._convert(parent, path, depth + 1) | merged
            elif key.value in first_lines:
                name = ".".join(map(str, (*path, key.value)))
                self._document.problems.append(
                    f"{place}: {name}: duplicate key, first given on line {first_lines[key.value]}; keep one"
                )
            else:
                first_lines[key.value] = key.start_mark.line + 1
                self._document.places[(*path, key.value)] = place
                values[key.value] = self._convert(value, (*path, key.value), depth + 1)
        return merged | values
