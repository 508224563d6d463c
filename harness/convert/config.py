"""The other tool's config. It knows which keys have been read, so that none is dropped without a word."""

import math
from pathlib import Path
from typing import Any, TypeVar

from harness.recipe.document import read_document
from harness.recipe.fields import infer_types
from netprobe.support.errors import InputError

T = TypeVar("T", int, float, bool, str)

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_ONLY_PADDLEFORMERS = "per_device_train_batch_size tensor_model_parallel_size template template_backend bf16"


class ForeignConfig:
    def __init__(self, path: Path) -> None:
        self._document = document = read_document(path)
        if document.problems:
            raise InputError("\n".join(document.problems))
        self.unread: dict[str, Any] = {key: value for key, value in document.values.items() if value is not None}
        if "model_name_or_path" not in self.unread:
            is_recipe = self.unread.keys() & {"model", "command"}
            fix = "It looks like a recipe already" if is_recipe else "Give a config for `erniekit train`"
            raise InputError(f"{path}: there is no model_name_or_path. {fix}")
        self.is_erniekit = "batch_size" in self.unread or not self.unread.keys() & set(_ONLY_PADDLEFORMERS.split())
        self.notes: list[str] = list(document.warnings)

    @property
    def tool(self) -> str:
        return "ERNIEKit" if self.is_erniekit else "PaddleFormers"

    def take(self, keys: str, default: T) -> T:
        """Read the first of these keys that is given, as the type of `default`. The tools have renamed many keys."""
        key = next((key for key in keys.split() if key in self.unread), None)
        if key is None:
            return default
        text, kind = self.unread.pop(key), type(default)
        value = str(text) if kind is str and isinstance(text, str) else infer_types(text)
        if kind is bool and isinstance(value, str | int):  # their YAML reader also knows these words
            words = {
                "yes": True,
                "on": True,
                "true": True,
                "1": True,
                "no": False,
                "off": False,
                "false": False,
                "0": False,
            }
            value = words.get(str(value).lower(), value)
        elif kind in (int, float) and isinstance(text, str):
            value = _number(text, whole=kind is int)
        if type(value) is not kind:
            raise self.error(key, f"should be {_KINDS[kind]}")
        return value

    def note(self, key: str, text: str) -> None:
        self.notes.append(f"{self._document.place((key,))}: {key}: {text}")

    def error(self, key: str, text: str) -> InputError:
        return InputError(f"{self._document.place((key,))}: {key}: {text}")


def _number(text: str, whole: bool) -> int | float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    if not math.isfinite(value) or (whole and not value.is_integer()):
        return None
    return int(value) if whole else value
