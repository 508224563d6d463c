"""Running `harness.prepare`: in a process of its own, since tokenisers and hub clients would make the agent large."""

import asyncio
import sys
from pathlib import Path
from typing import Any

from harness.agent.context import Context
from harness.agent.progress import show_message
from harness.agent.workers.children import Child, Children, Event, Listener
from harness.protocol.job import Job
from netprobe.records.settings import with_changes
from netprobe.support.errors import InputError

PREPARATION_TIMEOUT_S = 24 * 3600.0
"""A model of several hundred gigabytes may have to be downloaded."""


async def prepare(context: Context, job: Job) -> dict[str, Any]:
    path = Path(context.scratch.name, "prepare.json")
    path.write_text(job.as_json(), encoding="utf-8")
    env = with_changes(context.inherited, context.recipe.env)
    child = Child(0, [sys.executable, "-m", "harness.prepare", str(path)], env)
    last: dict[str, Event] = {}
    exited = asyncio.Event()

    def on_event(_: Child, event: Event) -> None:
        last[str(event.get("event"))] = event
        show_message(context.console, event)

    async def on_output(child: Child, text: str) -> None:
        """The libraries' noise matters only after a crash, and the child's tail has it."""

    children = Children([child], Listener(on_output, on_event, lambda _: exited.set()), context.redactor)
    try:
        await children.start()
        await asyncio.wait_for(exited.wait(), PREPARATION_TIMEOUT_S)
    except asyncio.TimeoutError:
        raise InputError("the model and data were not ready in 24 hours; download the model beforehand") from None
    finally:
        await children.kill()
    if child.exit_code == 0 and "prepared" in last:
        return last["prepared"]["result"]
    if error := last.get("error"):
        raise InputError("\n".join(filter(None, (error.get("message"), error.get("fix")))))
    last_words = "".join(f"\n  | {line}" for line in list(child.tail)[-3:])
    raise InputError(f"the model and data could not be prepared (exit code {child.exit_code}){last_words}")
