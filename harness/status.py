"""`python -m harness status`: a run's live state, from its folder alone."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from harness.runfolder.paths import RunFolder, read_lines, read_record
from harness.runfolder.state import RunState, read_state
from netprobe.render import table

STALE_S = 60.0
"""A running agent writes its status every 5 s; the rest allows for clocks and caches."""
_SPEED_STEPS = 20


def describe_run(run_dir: Path) -> str:
    folder = RunFolder.existing(run_dir)
    state = read_state(folder)
    ranks = sorted({*folder.node_ranks(), *range(state.nnodes if state else 0)})
    statuses = {rank: read_record(folder.status(rank)) for rank in ranks}
    stage: str = state.state if state else "no worker was started"
    if stage == "running" and not any(status and _is_live(status) for status in statuses.values()):
        stage = "no agent is alive; run the same command again to go on"
    rows = [["run", f"{state.name if state else folder.root.name}: {stage}"]]
    if state:
        rows += [*_progress(folder, state), ["restarts", str(state.restarts)]]
    if failure := next(filter(None, (read_record(folder.failure(rank)) for rank in ranks)), None):
        rows.append(["last failure", f"[{failure.get('code')}] node {failure.get('node')}: {failure.get('message')}"])
    nodes = [["node", "host", "state", "memory", "workers"], *(_node(rank, statuses[rank]) for rank in ranks)]
    return f"{table(rows)}\n\n{table(nodes)}"


def _is_live(status: dict[str, Any]) -> bool:
    return "exit_code" not in status and (status.get("state") != "running" or _age_s(status) < STALE_S)


def _age_s(status: dict[str, Any]) -> float:
    return time.time() - status.get("time", 0)


def _progress(folder: RunFolder, state: RunState) -> list[list[str]]:
    metrics = read_lines(folder.metrics)
    steps = [row for row in metrics if "loss" in row][-_SPEED_STEPS:]
    if not steps:
        return []
    last, seconds = steps[-1], max(sum(row["seconds"] for row in steps), 1e-9)
    speed = f"{sum(row['tokens'] for row in steps) / seconds:,.0f} tokens/s, {seconds / len(steps):.2f} s a step"
    if state.state == "running" and state.total_steps:
        speed += f", {timedelta(seconds=round((state.total_steps - last['step']) * seconds / len(steps)))} to go"
    rows = [["step", f"{last['step']} of {state.total_steps}"], ["loss", f"{last['loss']:.4f}"], ["speed", speed]]
    evaluations = [row for row in metrics if "eval_loss" in row][-1:]
    return rows + [["eval_loss", f"{row['eval_loss']:.4f} at step {row['step']}"] for row in evaluations]


def _node(rank: int, status: dict[str, Any] | None) -> list[str]:
    if not status:
        return [str(rank), "-", "no status in this folder", "-", "-"]
    state = str(status.get("state"))
    if state == "running" and not _is_live(status):
        state = f"silent for {timedelta(seconds=round(_age_s(status)))}"
    used, limit = status.get("memory_bytes"), status.get("memory_limit_bytes")
    memory = f"{used / 2**30:.1f} of {limit / 2**30:.1f} GiB" if used and limit else "-"
    workers = ", ".join(f"{w['rank']} {w['phase'] or 'running'} (pid {w['pid']})" for w in status.get("workers", []))
    return [str(rank), str(status.get("hostname")), state, memory, workers or "-"]
