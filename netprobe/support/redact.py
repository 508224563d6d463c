"""Mask secrets in reports and logs."""

import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
_SECRET_WORDS = r"token|secret|password|passwd|credentials?|api[_-]?key|access[_-]?key|private[_-]?key"
_SECRET_NAME = re.compile(rf"({_SECRET_WORDS})$|(^|[_-])(secret|password)[_-]|[_-](key|pass|pwd|ak|sk|auth)$", re.I)
_URL_USER = re.compile(r"(?<=://)[^/\s]{1,500}@")
_ASSIGNMENT = re.compile(r"(?i)((?:[a-z]_|-|\b)(?:secret|password|api[_-]?key|(?:access|auth|hf|hub)[_-]token)=)\S+")
_SHORTEST_SECRET = 6  # masking every "1" or "true" would only ruin the text


def is_secret(name: str) -> bool:
    """Return whether a variable's or option's name suggests a secret. Names such as `pad_token` do not."""
    return bool(_SECRET_NAME.search(name)) and not re.search(r"(?i)(pad|eos|bos|unk|sep|cls|mask)[_-]token$", name)


class Redactor:
    """Masks the values of the given environments' secret variables, and text that looks like a credential."""

    def __init__(self, *environments: Mapping[str, str | None]) -> None:
        secrets = {
            value
            for environment in environments
            for name, value in environment.items()
            if value and len(value) >= _SHORTEST_SECRET and is_secret(name)
        }
        self._secrets = sorted(secrets, key=len, reverse=True)

    def text(self, text: str) -> str:
        """Mask known secrets, credentials in URLs, and assignments such as `password=...`."""
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return _ASSIGNMENT.sub(rf"\1{MASK}", _URL_USER.sub(f"{MASK}@", text))

    def variable(self, name: str, value: str) -> str:
        """Return a variable's value in a form that is safe to show."""
        if is_secret(name):
            return MASK
        if name.lower().endswith("_proxy") and "://" not in value:
            return re.sub(r"^.*@", f"{MASK}@", value)
        return self.text(value)

    def values(self, value: Any, name: str = "") -> Any:
        """Mask secrets in nested JSON, such as a recipe.

        In a list, the word after a flag like `--password` is masked.
        """
        if isinstance(value, dict):
            return {key: self.values(item, key) for key, item in value.items()}
        if isinstance(value, list):
            flags = [item if isinstance(item, str) and item.startswith("--") else "" for item in value]
            return [self.values(item, flag) for item, flag in zip(value, ["", *flags], strict=False)]
        return self.variable(name, value) if isinstance(value, str) else value
