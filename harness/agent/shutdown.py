"""What an agent says and leaves behind: the verdict, the report, and a message for the scheduler."""

import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from harness.agent.context import Context
from netprobe.control import session_errors
from netprobe.control.greeting import Ending
from netprobe.render import render_findings, render_report, render_verdict
from netprobe.report import Report
from netprobe.support.errors import Exit
from netprobe.support.terminal import paint
from netprobe.support.waiting import run_program

REPORT_TIMEOUT_S = 20.0
_TERMINATION_LOG = Path("/dev/termination-log")
_TERMINATION_BYTES = 4096


def bad_input(node_rank: int, text: str) -> Ending:
    return session_errors.error(
        "bad-input", [node_rank], text[:4000], f"Correct it on node {node_rank}, and start all again."
    )


def describe_preflight(context: Context, report: Report) -> str:
    colour, rank = context.console.colour, context.place.rank
    if context.options.mode != "train":
        return render_report(report, rank, colour)
    env = report.nodes[rank].env
    chosen = " ".join(f"{name}={env[name]}" for name in ("BKCL_SOCKET_IFNAME", "BKCL_RDMA_NICS") if name in env)
    return "\n".join(
        filter(None, [render_findings(report.findings, colour), f"{render_verdict(report, colour)}; {chosen}"])
    )


def write_termination_message(env: Mapping[str, str], text: str) -> None:
    """Kubernetes shows it in `kubectl describe pod`."""
    named = env.get("HARNESS_TERMINATION_LOG")
    if named or _TERMINATION_LOG.is_file():
        with contextlib.suppress(OSError):
            first, *rest = text.encode(errors="replace").splitlines(keepends=True)
            while len(rest) > 1 and len(first) + sum(map(len, rest)) > _TERMINATION_BYTES:
                del rest[0]  # the cause comes first and the fix last
            Path(named or _TERMINATION_LOG).write_bytes(b"".join([first, *rest])[:_TERMINATION_BYTES])


async def finish(context: Context, code: int, last_words: str, wrote_folder: bool) -> None:
    console, folder = context.console, context.folder
    if code in (Exit.TERMINATED, Exit.INTERRUPTED):
        console.say(
            "stopped" + ("" if context.recipe.command else "; the same command resumes from the last checkpoint")
        )
    elif code and last_words:
        write_termination_message(context.inherited, last_words)
    elif not code and wrote_folder and context.options.mode == "train":
        result = (
            ""
            if context.recipe.command
            else f"; the model is in {folder.model}" + " on node 0" * bool(context.place.rank)
        )
        console.say(paint("done", "ok", console.colour) + result)
    if wrote_folder and context.writer.keeps_run_files:
        # In a process of its own: plotting would make the agent large.
        status, output = await run_program(
            [sys.executable, "-m", "harness", "report", str(folder.root)], REPORT_TIMEOUT_S
        )
        if status == 0:
            console.say(f"report: {os.fspath(folder.report)}")
        else:
            console.warn(f"the report was not written: {(output.strip().splitlines() or [str(status)])[-1]}")
    context.scratch.cleanup()
