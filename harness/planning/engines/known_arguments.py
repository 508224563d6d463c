"""Check `train.extra` against the library's `TrainingArguments`. Importing it would load Paddle, so this reads it."""

import re
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from netprobe.support.errors import InputError, nearest_hint

_LIBRARIES = {"paddleformers": "paddleformers'", "paddlenlp": "PaddleNLP's"}


def known_arguments(engine: str) -> list[str]:
    """List the fields of the installed library's dataclass. The list is empty if its source is not here."""
    spec = find_spec(engine)
    source = Path(spec.origin).parent / "trainer/training_args.py" if spec and spec.origin else None
    if not source or not source.is_file():
        return []
    # A syntax tree of this file would cost the agent a fifth of its memory.
    return re.findall(r"^    (\w+): .* = ", source.read_text(encoding="utf-8"), re.MULTILINE)


def refuse_unknown(keys: Iterable[str], known: list[str], engine: str) -> None:
    start = f"not an argument of {_LIBRARIES[engine]} Trainer"
    if faults := [f"train.extra.{key}: {start}{nearest_hint(key, known)}" for key in keys if key not in known]:
        raise InputError("\n".join(faults))
