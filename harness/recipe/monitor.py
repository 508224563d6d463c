"""The recipe's `monitor` section."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from harness.recipe.fields import Section

NOTIFY_VARIABLE = "HARNESS_NOTIFY"


def _as_list(value: object) -> object:
    return value.split() if isinstance(value, str) else [] if value is None else value


class Monitor(Section):
    """How other tools [watch the job](guides/monitoring.md). These keys need the extra `monitor`."""

    port: int | None = Field(default=None, ge=1, le=65535)
    """Node 0 serves Prometheus's text format on this port, at `/metrics`."""
    notify: Annotated[list[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Apprise URLs that get a message on a failure, a restart, a slow node and the end. `HARNESS_NOTIFY` adds more."""
