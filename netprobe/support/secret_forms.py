"""Find secrets in text by their names, such as `--password X`, or by their form."""

import re
from collections.abc import Iterator

MASK = "***"
SHORTEST_SECRET = 6  # masking every "1" or "true" would only ruin the text
_SURE_WORDS = (
    r"secret|pass(?:word|wd|phrase)|credentials?|authorization|cookie|(?:api|access|private)[_-]?key(?:s|[_-]?id)?"
    r"|webhook(?:[_-]?url)?"
)
_SURE_NAME = re.compile(
    rf"({_SURE_WORDS})$|(^|[_-])(secret|password)[_-]|[_-](pass|pwd|ak|sk)$|^--token$|^(harness_|monitor\.)?notify$",
    re.I,
)
_POSSIBLE_NAME = re.compile(r"token$|[_-](key|auth)$", re.I)
_HARMLESS_NAME = re.compile(r"(?i:(pad|eos|bos|unk|sep|cls|mask)[_-]token)$|^(image_pull|token|from)_secret$")
"""A model's special tokens, and the recipe keys that hold the names of Kubernetes Secrets."""
_NAME_END = re.compile(
    r"""(?:secret[\w-]{0,30}|pass(?:word[\w-]{0,30}|wd|phrase|)|credentials?|auth(?:orization|)|cookie|token"""
    r"""|key(?:s|[_-]?id|)|webhook(?:[_-]?url|)|pwd|ak|sk|harness_notify)(?=[\\"'=: \t])"""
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
NO_VALUE = re.compile(r"(?i)|true|false|none|null|\*\*\*|--.*|[{\[(]")
URL_USER = re.compile(r"://([^/\s]{1,500})@")
QUERY = re.compile(r"""\?([\w%.-]{1,100}=[^\s"'<>`]*[^\s"'<>`).,:;\\])""")
_SIGNING_PARAMETER = re.compile(r"(?i)sig|token|key|auth|credential|secret|pass|hmac")
_KNOWN_FORM = re.compile(
    r"hf_[A-Za-z0-9]{30,}|ghp_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|sk-(?:[a-z]+-)?[A-Za-z0-9]{20}[\w-]*"
    r"|AKIA[A-Z0-9]{16}|bce-v3/[\w/-]{20,}|Bearer [\w/.+=-]{16,}|eyJ[\w-]{10,500}\.eyJ[\w-]{10,4000}\.[\w-]+"
)
"""The tokens of Hugging Face, GitHub, GitLab, model APIs, AWS and Baidu's cloud, and JSON Web Tokens."""
_IN_CONTEXT = (
    re.compile(r"""-u(?:ser)?(?<!\w-u)(?:[ =]["']?|["'], ["'])[^\s:"']{1,200}:(?!//)([^\s"'\\]{1,500})"""),  # curl's
    re.compile(r"""://[^\s"']{1,200}?(?:/(?:web)?hooks?/|slack\.com/services/|/bot(?=[0-9]+:))([\w:/-]{12,500})"""),
    re.compile(
        r"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\{1,4}n){0,4}"
        r"((?:[\w+/=\s\\:,]|-(?!-)){16,16000}?)(?:\s|\\{1,4}n){0,4}(?=-----END)"
    ),
    # A line of a PEM file, which a log may get without the lines before it.
    re.compile(r"^(?=([A-Za-z0-9+/]{64,70}={0,2})\r?$)(?=.*[a-z])(?=.*[A-Z])(?=.*[0-9])", re.M),
)
"""The first group of each is a secret: a password, the path of a webhook, or a private key."""


def is_secret(name: str) -> bool:
    """Return whether a variable's or option's name suggests a secret. Names such as `pad_token` do not."""
    return bool(_SURE_NAME.search(name) or _POSSIBLE_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def holds_secret(name: str, value: str) -> bool:
    """Some names are also used for harmless things, as in `--text_key content`. Then the value decides."""
    if not is_secret(name) or NO_VALUE.fullmatch(value):
        return False
    if name.isupper() or _SURE_NAME.search(name):
        return True
    if name.lower().endswith("token"):
        return len(value) >= SHORTEST_SECRET and not re.fullmatch(r"[0-9.e+-]+(m?s)?|[<\[].*[>\]]", value)
    return looks_random(value) and "." not in value


def looks_random(value: str) -> bool:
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
        if holds_secret(name, value):
            done = at + len(value)
            yield at, done


def signing_values(query: str) -> list[str]:
    pairs = (parameter.partition("=") for parameter in query.split("&"))
    return [value for name, _, value in pairs if _SIGNING_PARAMETER.search(name)]


def secret_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each part of the text that looks like a secret, in order."""
    spans = [*_named_values(text), *(found.span(1) for found in URL_USER.finditer(text))]
    spans += [found.span(1) for found in QUERY.finditer(text) if signing_values(found[1])]
    spans += [found.span(1) for form in _IN_CONTEXT for found in form.finditer(text)]
    words = (found.span() for found in _KNOWN_FORM.finditer(text))
    spans += [(start, end) for start, end in words if not text[max(start - 1, 0) : start].isalnum()]
    return sorted(spans)
