"""Stored tokens as text for `--dry-run`."""

from itertools import groupby
from typing import Any

from harness.data.tokenise import MARK

_SHOWN_CHARACTERS = 400
_SHOWN_PARTS = 8


def with_trained_in_brackets(tokenizer: Any, tokens: list[int]) -> str:
    """Decode stored tokens, and put `[[ ]]` around those that are trained."""
    parts = []
    for trained, run in groupby(tokens, lambda token: token >= MARK):
        text = visible(tokenizer.decode([token % MARK for token in run], specials=True))
        parts.append(f"[[{text}]]" if trained else text)
    return "".join(parts[:_SHOWN_PARTS]) + (" ..." if len(parts) > _SHOWN_PARTS else "")


def show_first(unit: str, tokenizer: Any, folder: Any) -> str:
    """Describe a token folder's first example."""
    text = with_trained_in_brackets(tokenizer, folder.example(0).tolist())
    return f"the first {unit}, with its trained tokens in [[ ]]:\n{text}"


def visible(text: str) -> str:
    """Shorten the text, and escape its control characters so that a record cannot control the terminal."""
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
