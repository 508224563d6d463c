"""Give a pod's recipe back the values that `python -m harness k8s` has moved into a Secret."""

import json
from collections.abc import MutableMapping
from typing import Any

from netprobe.support.errors import InputError


def variable_for(key: str) -> str:
    """Return the variable that holds a dotted key's value: the text of an `env` entry, or the JSON of another key."""
    return key.removeprefix("env.") if key.startswith("env.") else f"HARNESS_RECIPE_{key.replace('.', '_').upper()}"


def restore_secrets(values: dict[str, Any], env: MutableMapping[str, str], keep_command: bool = False) -> None:
    """Change `values`, and take the variables that only carried a value out of `env`."""
    site = values.get("kubernetes")
    keys = site.get("from_secret") if isinstance(site, dict) else None
    for key in map(str, keys if isinstance(keys, list) else []):
        (section, _, name), variable = key.rpartition("."), variable_for(key)
        try:
            value = env[variable] if section == "env" else json.loads(env.pop(variable))
        except (KeyError, ValueError):
            raise InputError(
                f"kubernetes.from_secret: {variable} does not hold the value of {key}; keep the pod's `envFrom`"
            ) from None
        target = values.setdefault(section, {}) if section else values
        if isinstance(target, dict) and not (keep_command and key == "command"):
            target[name] = value
