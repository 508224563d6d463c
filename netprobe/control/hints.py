"""What one source says about a node's place in its job."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Given:
    """A value, and where it came from."""

    text: str
    source: str


Hints = dict[str, Given]
"""The keys are `nnodes`, `rank`, `master` (a host, perhaps with a port), `port`, and `hosts` (joined by commas)."""


def read_variables(env: Mapping[str, str], **variables: str) -> Hints:
    """Give each key the value of its variable, if that is set."""
    return {key: Given(env[name].strip(), name) for key, name in variables.items() if env.get(name, "").strip()}
