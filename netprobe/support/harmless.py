"""Tell which values of a recipe's `env` and which words of its `command` are known to be no secrets.

A secret may have any name, so all the others are hidden.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from netprobe.support.secret_forms import MASK, SHORTEST_SECRET, holds_secret, is_secret

_SETTING = re.compile(
    r"(?i)|[-+]?([0-9]{1,9}(\.[0-9]{0,9})?|\.[0-9]{1,9})(e[-+]?[0-9]{1,3})?|[0-9]{1,5}([,:-][0-9]{1,5})+"
    r"|true|false|yes|no|on|off|auto|none|null|b?float(16|32|64)|\*\*\*"
)
_DOCUMENTED = re.compile(
    r"(BKCL|NCCL|GLOO)_\w*(IFNAME|NICS|NICS_ORDER|HCA)|\w+_VISIBLE_DEVICES|(?i:(https?|all|no)_proxy)"
    r"|PATH|PYTHONPATH|LD_LIBRARY_PATH|LD_PRELOAD|HOME|TMPDIR|TZ|LANG|MASTER_ADDR|POD_IP|WANDB_MODE|SWANLAB_MODE"
    r"|HF_ENDPOINT|HF_HOME|MODELSCOPE_CACHE|AISTUDIO_CACHE_HOME|PPNLP_HOME|HARNESS_(JOB_ID|MACHINE|TERMINATION_LOG)"
)
_OF_LIBRARIES = re.compile(r"(BKCL|XCCL|NCCL|GLOO|XPU|CUDA|FLAGS|GLOG|OMP|MKL|PADDLE|LC)_\w+")
_PATH = re.compile(r"[\w.@~+*-]*(/[\w.@=+*-]*)+|[\w.-]+\.(py|sh|ya?ml|jsonl?|txt|[ct]sv|toml|parquet|jinja|log)|\.\.?")
_PLAIN = re.compile(r"[A-Za-z][a-z]{0,10}(_[a-z]{1,11})*")
_PROGRAM = re.compile(r"python[0-9.]*|torchrun|mpirun|numactl|taskset|timeout")
_OPTION = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]{1,4}")
_ASSIGNMENT = re.compile(r"(-{0,2}[A-Za-z][\w.-]*=(?=[^=])|-[pu](?=.{4}))(.*)", re.S)
_PASSWORD_OPTIONS = ("-p", "-u", "--user", "--pw", "--key", "--auth")
_CHANGE_OF_KIND = re.compile(r"(?=[a-z][A-Z0-9]|[A-Z][0-9]|[0-9][A-Za-z])")


def is_plain(value: str) -> bool:
    """Return whether it is an ordinary word or name. Masking those wherever they stand would ruin a log."""
    return bool(_PLAIN.fullmatch(value))


def looks_like_key(token: str) -> bool:
    """Return whether digits, capitals and small letters alternate as they do in random text."""
    size = sum(map(str.isalnum, token))
    return size >= 12 and len(_CHANGE_OF_KIND.findall(token)) >= max(size / 4, 4)


def keys_in(text: str) -> list[str]:
    """Return the parts of a text, such as a URL or a shell's line, that look like keys."""
    pieces = re.findall(r"[\w+/-]+", text, re.A)
    return [each for piece in pieces for each in {piece, *piece.split("/")} if looks_like_key(each)]


def is_path(value: str) -> bool:
    """A key in base64 may hold slashes too. A folder named after a digest is no key."""
    rest = re.sub(r"\b[0-9a-f-]{8,}\b", "", value)
    mixed = (part for part in (rest, *rest.split("/")) if part not in (part.lower(), part.upper()))
    return bool(_PATH.fullmatch(value)) and not any(map(looks_like_key, mixed))


def is_setting(value: str) -> bool:
    return bool(_SETTING.fullmatch(value))


def is_harmless_variable(name: str, value: str) -> bool:
    if is_secret(name):
        return False
    if _OF_LIBRARIES.fullmatch(name) and "://" not in value and not keys_in(value):
        return True
    return is_setting(value) or bool(_DOCUMENTED.fullmatch(name))


@dataclass(frozen=True)
class Word:
    """One word of a command."""

    prefix: str
    """Its `--name=`, if it has one."""
    value: str
    is_harmless: bool
    is_password: bool = False
    """Whether its option says that it is a secret."""

    @property
    def shown(self) -> str:
        return self.prefix + (self.value if self.is_harmless else MASK)


def read_command(command: list[str]) -> Iterator[Word]:
    """Programs, options' names, numbers, paths, and plain words after an ordinary option are harmless."""
    for index, word in enumerate(command):
        before = command[index - 1] if index else ""
        option = before if _OPTION.fullmatch(before) else ""
        is_option = _OPTION.fullmatch(word) and not looks_like_key(word)
        if not index or is_option or (option == "-m" and re.fullmatch(r"[a-z_][a-z0-9_.]*", word)):
            yield Word("", word, bool(is_option) or not keys_in(word) or is_path(word))
            continue
        prefix, value = "", word
        if (parts := _ASSIGNMENT.fullmatch(word)) and not is_secret(option) and not looks_like_key(parts[1]):
            prefix, value = parts.groups()
            option = prefix.removesuffix("=")
        harmless = is_setting(value) or is_path(value) or bool(_PROGRAM.fullmatch(value))
        if holds_secret(option, value):
            yield Word(prefix, value, is_harmless=False, is_password=True)
        elif option in _PASSWORD_OPTIONS:
            harmless = harmless and not re.fullmatch("[0-9]{6,}", value)
            yield Word(prefix, value, harmless, is_password=not harmless)
        elif is_secret(option):
            yield Word(prefix, value, harmless)
        else:
            is_choice = is_plain(value) and (len(option) > 2 and not option.isupper())
            yield Word(prefix, value, harmless or is_choice or len(value) < SHORTEST_SECRET)
