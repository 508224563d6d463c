"""Run `harness.prepare` in a process of its own, because tokenizers and hub clients would make the agent large."""

import asyncio
import sys
from pathlib import Path
from typing import Any

from harness.agent.console import Console
from harness.agent.progress import show_message
from harness.agent.workers.children import Child, Children, Listener
from harness.agent.workloads.workload import PREPARATION_TIMEOUT_S
from harness.protocol.events import Event, Fatal, Prepared
from harness.protocol.job import Job
from netprobe.support.errors import InputError
from netprobe.support.waiting import first_of


async def run_preparation(job: Job, scratch: Path, env: dict[str, str], console: Console) -> dict[str, Any]:
    """Return the value for `Job.prepared`, or raise InputError."""
    path = scratch / "prepare.json"
    path.write_text(job.as_json(), encoding="utf-8")
    child = Child(0, [sys.executable, "-m", "harness.prepare", str(path)], env)
    result: Prepared | Fatal | None = None
    exited: asyncio.Future[Child] = asyncio.get_running_loop().create_future()

    def on_event(_: Child, event: Event) -> None:
        nonlocal result
        result = event if isinstance(event, Prepared | Fatal) else result
        show_message(console, event)

    async def on_output(child: Child, text: str) -> None:
        """Show nothing. The libraries' output matters only after a crash, and the child's tail has it."""

    children = Children([child], Listener(on_output, on_event, exited.set_result), console.redactor)
    try:
        await children.start()
        if not await first_of(exited, children.bug, timeout_s=PREPARATION_TIMEOUT_S):
            raise InputError("the model and data were not ready in 24 hours; download the model beforehand")
    finally:
        await children.kill()
    if child.exit_code == 0 and isinstance(result, Prepared):
        return result.result
    if isinstance(result, Fatal):
        raise InputError("\n".join(filter(None, (result.message, result.fix))))
    last_lines = "".join(f"\n  | {line}" for line in list(child.tail)[-3:])
    raise InputError(f"the model and data could not be prepared (exit code {child.exit_code}){last_lines}")
