"""Mask secrets in all that is printed or stored.

A secret is found in two ways. Text that looks like one, such as `--password X`, is masked wherever it stands. And a
value that the job was given as a secret is masked even if it stands alone.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
_SHORTEST_SECRET = 6  # masking every "1" or "true" would only ruin the text
_MOST_SECRETS = 200  # each one costs a pass over the text
_SURE_WORDS = (
    r"secret|pass(?:word|wd|phrase)|credentials?|authorization|cookie|(?:api|access|private)[_-]?key(?:[_-]?id)?"
)
_SURE_NAME = re.compile(
    rf"({_SURE_WORDS})$|(^|[_-])(secret|password)[_-]|[_-](pass|pwd|ak|sk)$|^--token$|^(harness_|monitor\.)?notify$",
    re.I,
)
_POSSIBLE_NAME = re.compile(r"token$|[_-](key|auth)$", re.I)
_HARMLESS_NAME = re.compile(r"(?i:(pad|eos|bos|unk|sep|cls|mask)[_-]token)$|^(image_pull|token)_secret$")
"""A model's special tokens, and the recipe keys that hold the names of Kubernetes Secrets."""
_NAME_END = re.compile(
    r"""(?:secret[\w-]{0,30}|pass(?:word[\w-]{0,30}|wd|phrase|)|credentials?|auth(?:orization|)|cookie|token"""
    r"""|key(?:[_-]?id|)|pwd|ak|sk|harness_notify)(?=[\\"'=: \t])"""
)
"""Finds the end of every secret name in lower-case text. It is much faster than a search for whole names."""
_NAME_START = re.compile(r"[\w-]*\Z", re.A)
_VALUE = (
    r"""(?:(?P<quote>\\?["'])(?P<quoted>(?:\\.|[^\\\n]){0,4000}?)(?:(?P=quote)|$)"""
    r"""|(?:(?:Bearer|Basic|[Tt]oken) )?(?P<bare>[^\s=](?:(?!,["'])\S){0,4000}))"""
)
_AFTER_NAME = re.compile(rf"""(?:\\?["'])?[ \t]{{0,40}}(?P<sign>[:=])[ \t]{{0,40}}{_VALUE}""", re.M)
_IN_TABLE = re.compile(
    r"""(?P<sign> \.{3,80} |\t| {2,80}|["'], ["'])(?P<quote>)(?P<bare>[^\s"'|]{1,4000})(?= {0,80}(?:\||\r?$)|["']\))""",
    re.M,
)
"""A launcher's table of variables, a list of arguments with dots, or a pair in Python."""
_AFTER_FLAG = re.compile(rf"""(?P<sign>=|[ \t]+|\\?["'](?:[,:] ?| )){_VALUE}""", re.M)
_NO_VALUE = re.compile(r"(?i)|true|false|none|null|\*\*\*|--.*|[{\[(]")
_URL_USER = re.compile(r"://([^/\s]{1,500})@")
_QUERY = re.compile(r"""\?([\w%.-]{1,100}=[^\s"'<>`]*[^\s"'<>`).,:;\\])""")
_SIGNING_PARAMETER = re.compile(r"(?i)sig|token|key|auth|credential|secret|pass|hmac")
_KNOWN_FORM = re.compile(
    r"hf_[A-Za-z0-9]{30,}|ghp_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|sk-(?:[a-z]+-)?[A-Za-z0-9]{20}[\w-]*"
    r"|AKIA[A-Z0-9]{16}|bce-v3/[\w/-]{20,}|Bearer [\w/.+=-]{16,}|eyJ[\w-]{10,500}\.eyJ[\w-]{10,4000}\.[\w-]+"
)
"""The tokens of Hugging Face, GitHub, GitLab, model APIs, AWS and Baidu's cloud, and JSON Web Tokens."""


def is_secret(name: str) -> bool:
    """Return whether a variable's or option's name suggests a secret. Names such as `pad_token` do not."""
    return bool(_SURE_NAME.search(name) or _POSSIBLE_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def _holds_secret(name: str, value: str) -> bool:
    """Some names are also used for harmless things, as in `--text_key content`. Then the value decides."""
    if not is_secret(name) or _NO_VALUE.fullmatch(value):
        return False
    if name.isupper() or _SURE_NAME.search(name):
        return True
    if name.lower().endswith("token"):
        return len(value) >= _SHORTEST_SECRET and not re.fullmatch(r"[0-9.e+-]+(m?s)?|[<\[].*[>\]]", value)
    return _looks_random(value) and "." not in value


def _looks_random(value: str) -> bool:
    return len(value) >= 8 and not re.fullmatch(r"[A-Za-z][a-z_]{0,19}", value)


def _named_values(text: str) -> Iterator[tuple[int, int]]:
    """Find the values in `password=X`, `--password X`, `'HF_TOKEN': 'X'` and the like."""
    done = 0
    for ending in _NAME_END.finditer(text.replace("İ", "I").lower()):  # only this letter gets longer in lower case
        start = _NAME_START.search(text, max(ending.start() - 60, 0), ending.start())
        name = text[start.start() if start else ending.start() : ending.end()]
        if ending.start() < done or not is_secret(name):
            continue
        after = _AFTER_FLAG if name.startswith("-") else _AFTER_NAME
        if not (found := after.match(text, ending.end()) or _IN_TABLE.match(text, ending.end())):
            continue
        if found["quote"]:
            at, value = found.start("quoted"), found["quoted"]
        else:
            at, value = found.start("bare"), found["bare"].rstrip(""",;)]}'"`\\""")
            # A sentence about a secret, such as "HF_TOKEN: must be text".
            if found["sign"] == ":" and re.match(r"[A-Za-z][a-z]{0,11},? \S", text[at : at + 16]):
                continue
        if _holds_secret(name, value):
            done = at + len(value)
            yield at, done


def _signing_values(query: str) -> list[str]:
    pairs = (parameter.partition("=") for parameter in query.split("&"))
    return [value for name, _, value in pairs if _SIGNING_PARAMETER.search(name)]


def _spans(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each part of the text that looks like a secret, in order."""
    spans = [*_named_values(text), *(found.span(1) for found in _URL_USER.finditer(text))]
    spans += [found.span(1) for found in _QUERY.finditer(text) if _signing_values(found[1])]
    words = (found.span() for found in _KNOWN_FORM.finditer(text))
    spans += [(start, end) for start, end in words if not text[max(start - 1, 0) : start].isalnum()]
    return sorted(spans)


def _secrets_in(value: Any, name: str = "") -> Iterator[str]:
    """Find the secrets in nested JSON, such as an environment, a command or a recipe."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, str(key))
    elif isinstance(value, list):
        for item, flag in _with_flags(value):
            yield from _secrets_in(item, flag or name)
    elif isinstance(value, str):
        if _holds_secret(name, value):
            yield from (value, *value.splitlines(), re.sub(r"^(Bearer|Basic|[Tt]oken) ", "", value))
            yield from re.findall(r"\w{1,20}://[^\s\"']*[^\s\"',\]]", value)  # a list of webhooks
        if (word := re.fullmatch(r"([\w.-]+)=(.*)", value, re.S)) and _holds_secret(word[1], word[2]):
            yield word[2]  # one word of a command, so spaces do not end it
        text = f"://{value}" if name.lower().endswith("_proxy") else value
        yield from (text[start:end] for start, end in _spans(text))
        yield from (found[1].partition(":")[2] for found in _URL_USER.finditer(text))
        yield from (each for found in _QUERY.finditer(text) for each in _signing_values(found[1]) if len(each) >= 8)


def _with_flags(words: list[Any]) -> Iterator[tuple[Any, str]]:
    """Pair each word of a command with the flag that stands before it, if there is one."""
    flags = [word if isinstance(word, str) and re.fullmatch(r"--?[A-Za-z][\w.-]*", word) else "" for word in words]
    return zip(words, ["", *flags], strict=False)


def _spellings(secrets: Iterable[str]) -> set[str]:
    """Add the forms that a secret takes in Python's and JSON's strings, in a shell and in a URL."""
    forms: set[str] = set()
    for secret in secrets:
        forms |= {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], secret.replace("'", """'"'"'""")}
        forms |= (
            {unquote(secret), quote(secret, safe="", errors="replace")} if len(secret) >= _SHORTEST_SECRET else set()
        )
    return {form for form in forms if len(form.strip()) >= _SHORTEST_SECRET}


def _without(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text


def _longest_first(secrets: Iterable[str]) -> list[str]:
    return sorted(secrets, key=lambda secret: (-len(secret), secret))


class Redactor:
    """Masks the secrets of the given environments and inputs, and text that looks like a credential."""

    def __init__(self, *environments: Mapping[str, str | None], inputs: Any = None) -> None:
        """`inputs` is nested JSON that may hold secrets, such as a command or a recipe."""
        variables = [(name, value) for each in environments for name, value in each.items() if value]
        named = [value for name, value in variables if is_secret(name) and not _NO_VALUE.fullmatch(value)]
        own = _spellings([*named, *_secrets_in(list(environments))])
        self._of_environment = _longest_first(own)
        self._secrets = _longest_first(own | _spellings(_secrets_in(inputs)))

    def learn(self, lines: Iterable[str]) -> None:
        """Remember the secrets that a log names, because it may show them again without their names."""
        found = {secret for line in lines for secret in _secrets_in(line) if _looks_random(secret)}
        room = max(_MOST_SECRETS - len(self._secrets), 0)
        self._secrets = _longest_first({*self._secrets, *_longest_first(found)[:room]})

    def text(self, text: str) -> str:
        """Mask the known secrets, and all that looks like one."""
        text, parts, done = _without(self._secrets, text), [], 0
        for start, end in _spans(text):
            if start >= done:
                parts += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*parts, text[done:]])

    def unfinished(self, text: bytes) -> int:
        """Return how many bytes at the end of the text may be the start of a known secret."""
        secrets = [secret.encode(errors="replace") for secret in self._secrets]
        if text.endswith(tuple(secrets)):
            return 0
        return max((size for each in secrets for size in range(len(each)) if text.endswith(each[:size])), default=0)

    def comparable(self, text: str) -> str:
        """Mask a value that the nodes compare. A short fingerprint shows whether the masked parts differ.

        Secrets from the environment are left out of it, because each node may have its own.
        """
        masked, compared = self.text(text), _without(self._of_environment, text)
        if masked == compared:
            return masked
        return f"{masked} (fingerprint {hashlib.sha256(compared.encode(errors='replace')).hexdigest()[:4]})"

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
            return [self.values(item, flag or name) for item, flag in _with_flags(value)]
        return self.variable(name, value) if isinstance(value, str) else value
