"""An agent's end: the request to stop, a message for its peers or for the scheduler, and the HTML report."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from harness.agent.console import Console
from harness.runfolder import stop
from harness.runfolder.paths import RunFolder
from netprobe.control import session_errors
from netprobe.control.greeting import Ending
from netprobe.support.waiting import Tasks, cancel, first_of, in_thread, run_program

REPORT_TIMEOUT_S = 20.0
_TERMINATION_LOG = Path("/dev/termination-log")
_TERMINATION_BYTES = 4096
_ANSWER_TIMEOUT_S = 5.0


class StopWatch:
    """Watches the run's folder for `python -m harness stop`, and answers it."""

    def __init__(self, folder: RunFolder, node_rank: int, on_request: Callable[[], None], tasks: Tasks) -> None:
        self._folder, self._rank, self._on_request = folder, node_rank, on_request
        self._request = ""
        self._watching = tasks.start(self._watch())

    async def close(self, exit_code: int) -> None:
        await cancel(self._watching)
        if self._request:
            await self._answer(exit_code)

    async def _watch(self) -> None:
        known = None
        while True:
            latest = await in_thread(stop.latest_request, self._folder)
            if known is not None and latest and latest != known:
                self._request = latest
                await self._answer(None)
                self._on_request()
            known = latest if known is None else latest or known
            await asyncio.sleep(stop.LOOK_EVERY_S)

    async def _answer(self, exit_code: int | None) -> None:
        note = stop.StopNote(self._request, exit_code)
        await first_of(in_thread(stop.answer, self._folder, self._rank, note), timeout_s=_ANSWER_TIMEOUT_S)


def bad_input(node_rank: int, text: str) -> Ending:
    """Build the ending that tells the other nodes about this node's bad input."""
    return session_errors.error(
        "bad-input", [node_rank], text[:4000], f"Correct it on node {node_rank}, and start all again."
    )


def hub_unavailable(node_rank: int, text: str) -> Ending:
    fix = (
        "Run the same command again later; the download goes on where it stopped. Or try another model.hub or a mirror "
        "in HF_ENDPOINT. If this node is offline, download the model elsewhere and set model.path to its folder."
    )
    return session_errors.error("hub-unavailable", [node_rank], text, fix)


def write_termination_message(env: Mapping[str, str], text: str) -> None:
    """Write the text that Kubernetes shows in `kubectl describe pod`, shortened to its size limit."""
    named = env.get("HARNESS_TERMINATION_LOG")
    if named or _TERMINATION_LOG.is_file():
        with contextlib.suppress(OSError):
            first, *rest = text.encode(errors="replace").splitlines(keepends=True)
            while len(rest) > 1 and len(first) + sum(map(len, rest)) > _TERMINATION_BYTES:
                del rest[0]  # keep the cause (first line) and the fix (last line)
            Path(named or _TERMINATION_LOG).write_bytes(b"".join([first, *rest])[:_TERMINATION_BYTES])


async def write_report(folder: RunFolder, console: Console) -> None:
    """Write report.html in a separate process, to keep the plotting libraries out of the agent's memory."""
    status, output = await run_program([sys.executable, "-m", "harness", "report", str(folder.root)], REPORT_TIMEOUT_S)
    if status == 0:
        console.say(f"report: {folder.report}")
    else:
        console.warn(f"the report was not written: {(output.strip().splitlines() or [str(status)])[-1]}")
