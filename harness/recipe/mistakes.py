"""Pydantic's errors as sentences with a place, and the nearest valid key."""

import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError

from harness.recipe.document import Document, KeyPath
from harness.recipe.fields import Section
from harness.recipe.schema import Recipe
from netprobe.support.errors import nearest_hint

_PLAIN_WORDS = {
    "model_type": "should be a section of `key: value` lines",
    "dict_type": "should be `key: value` lines",
    "int_parsing": "should be a whole number",
    "int_type": "should be a whole number",
    "float_parsing": "should be a number",
    "float_type": "should be a number",
    "bool_parsing": "should be true or false",
    "bool_type": "should be true or false",
    "string_type": "should be text",
}


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def all_keys(section: type[Section] = Recipe) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (name,)
        for inner in sections_in(field.annotation):
            yield from ((name, *key) for key in all_keys(inner))


def _unknown_key(path: KeyPath) -> str:
    *parent, name = (part for part in path if isinstance(part, str))
    keys = list(all_keys())
    siblings = [key[-1] for key in keys if list(key[:-1]) == parent]
    if name != name.strip():
        return "unknown key; it starts or ends with a no-break or full-width space"
    if tuple(name.split(".")) in keys and "." in name:
        return "unknown key; in a file, nest the keys in place of the dots"
    if elsewhere := [".".join(key) for key in keys if key[-1] == name]:
        return f"unknown key; did you mean {elsewhere[0]}?"
    return "unknown key" + (nearest_hint(name, siblings) or f"; the keys here are {', '.join(siblings)}")


def _written_path(location: KeyPath, values: Any) -> KeyPath:
    """Return the key's path as the user wrote it, without pydantic's names for the branches of a union."""
    path: list[str | int] = []
    for part in location:
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and isinstance(part, int)):
            path.append(part)
            values = values[part]  # type: ignore[index]
    return tuple(path)


def describe(error: ValidationError, document: Document) -> list[str]:
    reasons: dict[KeyPath, list[str]] = {}
    seen: dict[KeyPath, str] = {}
    for item in error.errors():
        path = _written_path(item["loc"], document.values)
        if item["type"] == "missing":
            path, reason = (*path, item["loc"][-1]), "is required"
        elif item["type"] == "extra_forbidden":
            reason = _unknown_key(path)
        else:
            reason = _PLAIN_WORDS.get(item["type"]) or re.sub(r"^(Value error, |\w+ (?=should))", "", item["msg"])
            if isinstance(item["input"], str | None):
                seen[path] = " (it is empty)" if not item["input"] else f" (it is {item['input'][:60]!r})"
        if reason not in reasons.setdefault(path, []):
            reasons[path].append(reason)
    return [
        f"{document.place(path)}: {'.'.join(map(str, path))}: "
        + ", or ".join(texts).replace(", or should be", ", or")
        + seen.get(path, "")
        for path, texts in reasons.items()
        # A mistake inside a list is the better explanation than "should be text" of the list itself.
        if not any(other[: len(path)] == path and other != path for other in reasons)
    ]
