"""Mask secrets in all that is printed or stored.

A secret is found in three ways. Text that looks like one, such as `--password X`, is masked wherever it stands. A value
that the job was given as a secret is masked even if it stands alone. And a value of the recipe's `env` or `command` is
taken for a secret unless it is known to be harmless.
"""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from netprobe.support.harmless import is_harmless_variable, is_path, is_plain, is_setting, keys_in, read_command
from netprobe.support.secret_forms import (
    MASK,
    NO_VALUE,
    QUERY,
    SHORTEST_SECRET,
    URL_USER,
    holds_secret,
    is_secret,
    looks_random,
    secret_spans,
    signing_values,
)

_MOST_SECRETS = 200  # each one costs a pass over the text


def _secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """Find the secrets in nested JSON, such as an environment, a command or a recipe."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, str(key))
    elif isinstance(value, list):
        for item, flag in _with_flags(value):
            yield from _secrets_in(item, flag or name)
    elif isinstance(value, str):
        if holds_secret(name, value):
            yield from (value, *value.splitlines(), re.sub(r"^(Bearer|Basic|[Tt]oken) ", "", value))
            yield from re.findall(r"\w{1,20}://[^\s\"']*[^\s\"',\]]", value)  # a list of webhooks
        if (word := re.fullmatch(r"([\w.-]+)=(.*)", value, re.S)) and holds_secret(word[1], word[2]):
            yield word[2]  # one word of a command, so spaces do not end it
        text = f"://{value}" if name.lower().endswith("_proxy") else value
        yield from (line for start, end in secret_spans(text) for line in text[start:end].splitlines())
        yield from (found[1].partition(":")[2] for found in URL_USER.finditer(text))
        yield from (each for found in QUERY.finditer(text) for each in signing_values(found[1]) if len(each) >= 8)


def _unknown_in_env(recipe: Mapping[str, Any]) -> Iterator[str]:
    """Find the values of `env` that are not known to be harmless, and the parts of those that are lists or URLs."""
    env, model = recipe.get("env"), recipe.get("model")
    public = str([recipe.get("name"), recipe.get("output_dir"), isinstance(model, Mapping) and model.get("path")])
    for name, value in env.items() if isinstance(env, Mapping) else ():
        if isinstance(value, str) and not is_harmless_variable(str(name), value):
            items = [item for item in re.findall(r"""[^\s,;"'{}[\]]+""", value) if not is_plain(item)]
            parts = [part for part in {value, *items} if not (is_path(part) or is_setting(part) or part in public)]
            yield from parts
            yield from (key for part in parts for key in keys_in(part))


def _unknown_in_command(command: Any) -> tuple[set[str], set[str]]:
    """Return a command's passwords and keys, and its other words that are not known to be harmless."""
    words = read_command(command) if _is_command(command) else ()
    unknown = [word for word in words if not word.is_harmless]
    keys = {key for word in unknown for key in keys_in(word.value) if not is_path(key) or key == word.value}
    passwords = {word.value for word in unknown if word.is_password}
    return keys | passwords | {each.partition(":")[2] for each in passwords}, {word.value for word in unknown}


def _is_command(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(word, str) for word in value)


def _with_flags(words: list[Any]) -> Iterator[tuple[Any, str]]:
    """Pair each word of a command with the flag that stands before it, if there is one."""
    flags = [word if isinstance(word, str) and re.fullmatch(r"--?[A-Za-z][\w.-]*", word) else "" for word in words]
    return zip(words, ["", *flags], strict=False)


def _spellings(secrets: Iterable[str]) -> set[str]:
    """Add the forms that a secret takes in Python's and JSON's strings, in a shell, in a URL and in base64."""
    forms: set[str] = set()
    for secret in secrets:
        forms |= {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], secret.replace("'", """'"'"'""")}
        if len(secret) >= SHORTEST_SECRET:
            forms |= {unquote(secret), quote(secret, safe="", errors="replace")}
            # What stands before the secret decides at which of its bytes a group of three begins.
            tails = (secret.encode(errors="replace")[start:] for start in range(3))
            forms |= {base64.b64encode(tail[: len(tail) // 3 * 3]).decode() for tail in tails}
    return {form for form in forms if len(form.strip()) >= SHORTEST_SECRET}


def _without(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text


def _without_forms(text: str) -> str:
    parts, done = [], 0
    for start, end in secret_spans(text):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _without_words(words: list[str], text: str) -> str:
    for word in (word for word in words if word in text):
        text = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", MASK, text)
    return text


def _longest_first(secrets: Iterable[str]) -> list[str]:
    return sorted(secrets, key=lambda secret: (-len(secret), secret))


class Redactor:
    """Masks the secrets of the given environments and inputs, and text that looks like a credential."""

    def __init__(self, *environments: Mapping[str, str | None], inputs: Any = None) -> None:
        """`inputs` is nested JSON that may hold secrets, such as a command or a recipe."""
        recipe = inputs if isinstance(inputs, Mapping) else {"command": inputs}
        variables = [(name, value) for each in environments for name, value in each.items() if value]
        named = [value for name, value in variables if is_secret(name) and not NO_VALUE.fullmatch(value)]
        own = _spellings([*named, *_secrets_in(list(environments))])
        self._of_environment = _longest_first(own)
        keys, words = _unknown_in_command(recipe.get("command"))
        of_env = set(_unknown_in_env(recipe))
        plain = set(filter(is_plain, of_env))
        # Nodes may differ in their `env`, so what they compare must not depend on it.
        self._without_env = _longest_first(own | _spellings([*_secrets_in(inputs), *keys]))
        self._secrets = _longest_first({*self._without_env, *_spellings(of_env - plain)})
        self._command_words = _longest_first(_spellings(words))
        self._doubtful = _longest_first({*self._command_words, *_spellings(plain)})

    def learn(self, lines: Iterable[str]) -> None:
        """Remember the secrets that a log names, because it may show them again without their names."""
        found = {secret for line in lines for secret in _secrets_in(line) if looks_random(secret)}
        room = max(_MOST_SECRETS - len(self._secrets), 0)
        self._secrets = _longest_first({*self._secrets, *_longest_first(found)[:room]})

    def text(self, text: str) -> str:
        """Mask the known secrets, and all that looks like one."""
        return _without_forms(_without(self._secrets, text))

    def for_others(self, text: str) -> str:
        """Mask a text that goes into a report or a message.

        This also masks the words of `env` and `command` that are only not known to be harmless, such as `resnet50`.
        """
        return _without_words(self._doubtful, self.text(text))

    def unfinished(self, text: bytes) -> int:
        """Return how many bytes at the end of the text may be the start of a known secret."""
        secrets = [secret.encode(errors="replace") for secret in self._secrets]
        if text.endswith(tuple(secrets)):
            return 0
        sizes = ((each, size) for each in secrets for size in range(1, min(len(each), len(text) + 1)))
        return max((size for each, size in sizes if text[-size] == each[0] and text.endswith(each[:size])), default=0)

    def comparable(self, text: str) -> str:
        """Mask a value that the nodes compare. A short fingerprint shows whether the masked parts differ.

        Secrets from the environment are left out of it, because each node may have its own.
        """
        compared = _without(self._of_environment, text)
        masked = _without_forms(_without(self._without_env, _without_words(self._command_words, text)))
        if masked == compared:
            return masked
        return f"{masked} (fingerprint {hashlib.sha256(compared.encode(errors='replace')).hexdigest()[:4]})"

    def variable(self, name: str, value: str) -> str:
        """Return a variable's value if it is known to be harmless, and the mask otherwise."""
        if not is_harmless_variable(name, value):
            return MASK
        if name.lower().endswith("_proxy") and "://" not in value:
            return re.sub(r"^.*@", f"{MASK}@", value)
        return self.text(value)

    def values(self, value: Any, name: str = "") -> Any:
        """Mask secrets in nested JSON, such as a recipe. Its `env` and `command` show only what is harmless.

        In another list, the word after a flag like `--password` is masked.
        """
        if name == "env" and isinstance(value, dict):
            return {key: item and self.variable(key, str(item)) for key, item in value.items()}
        if name == "command" and _is_command(value):
            return [self.text(word.shown) for word in read_command(value)]
        if isinstance(value, dict):
            return {key: self.values(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.values(item, flag or name) for item, flag in _with_flags(value)]
        if isinstance(value, str):
            return MASK if is_secret(name) else self.text(value)
        return value
