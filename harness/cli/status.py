"""`python -m harness status`: show a run's current state, using only the files in its folder."""

import contextlib
from datetime import timedelta
from pathlib import Path

from harness.checkpoints.origin import known_state
from harness.diagnosis.failure import FAILURE_VERSION, Failure
from harness.runfolder.goodput import KEPT, goodput_of
from harness.runfolder.metrics import Figures, read_metrics
from harness.runfolder.paths import RunFolder, read_as
from harness.runfolder.state import RunState
from harness.runfolder.status import STATUS_VERSION, Status
from harness.runfolder.timeline import model_entry, read_timeline
from netprobe.support.terminal import table

_SPEED_STEPS = 20


def describe_run(run_dir: Path) -> str:
    """Format a run's progress, last failure and nodes as two tables."""
    folder = RunFolder.existing(run_dir)
    state = known_state(folder)
    ranks = sorted({*folder.node_ranks(), *range(state.nnodes if state else 0)})
    statuses = {rank: read_as(Status, folder.status(rank), STATUS_VERSION) for rank in ranks}
    stage: str = state.state if state else "no worker was started"
    if stage == "running" and not any(
        each and each.exit_code is None and not each.silent for each in statuses.values()
    ):
        stage = "no agent is alive; run the same command again to resume"
    rows = [["run", f"{state.name if state else folder.root.name}: {stage}"]]
    if state:
        alive_at = max((each.time for each in statuses.values() if each), default=0.0)
        try:
            metrics = read_metrics(folder.metrics)
        except OSError as error:
            rows.append(["step", f"not known: {folder.metrics}: {error.strerror}"])
        else:
            rows += _progress(metrics, state) + _goodput(folder, metrics, alive_at)
        rows += _model(folder)
        rows.append(["restarts", str(state.restarts)])
    failures = (read_as(Failure, folder.failure(rank), FAILURE_VERSION) for rank in ranks)
    if failure := next(filter(None, failures), None):
        rows.append(["last failure", f"[{failure.code}] {failure.where or 'no single node'}: {failure.message}"])
    nodes = [["node", "host", "state", "memory", "workers"], *(_node(rank, statuses[rank]) for rank in ranks)]
    return f"{table(rows)}\n\n{table(nodes)}"


def _model(folder: RunFolder) -> list[list[str]]:
    with contextlib.suppress(OSError):  # the goodput's row names this fault
        if entry := model_entry(read_timeline(folder.timeline)):
            return [["model/", f"step {entry.step}, {entry.message}"]]
    return []


def _goodput(folder: RunFolder, metrics: list[Figures], alive_at: float) -> list[list[str]]:
    try:
        goodput = goodput_of(read_timeline(folder.timeline), metrics, alive_at)
    except OSError as error:
        return [["goodput", f"not known: {folder.timeline}: {error.strerror}"]]
    if not goodput:
        return []
    shares = {term: seconds / goodput.wall_s for term, seconds in goodput.seconds.items() if term != KEPT}
    rest = ", ".join(f"{term} {share:.1%}" for term, share in shares.items() if share >= 0.0005)
    return [["goodput", f"{goodput.ratio:.1%} of {timedelta(seconds=round(goodput.wall_s))}; {rest}"]]


def _progress(metrics: list[Figures], state: RunState) -> list[list[str]]:
    steps = [row for row in metrics if row.keys() >= {"loss", "tokens", "seconds"}][-_SPEED_STEPS:]
    if not steps:
        return []
    last, seconds = steps[-1], max(sum(row["seconds"] for row in steps), 1e-9)
    speed = f"{sum(row['tokens'] for row in steps) / seconds:,.0f} tokens/s, {seconds / len(steps):.2f} s a step"
    if state.state == "running" and state.total_steps:
        speed += f", {timedelta(seconds=round((state.total_steps - last['step']) * seconds / len(steps)))} to go"
    rows = [["step", f"{last['step']} of {state.total_steps}"], ["loss", f"{last['loss']:.4f}"], ["speed", speed]]
    evaluations = [row for row in metrics if "eval_loss" in row][-1:]
    return rows + [["eval_loss", f"{row['eval_loss']:.4f} at step {row['step']}"] for row in evaluations]


def _node(rank: int, status: Status | None) -> list[str]:
    if not status:
        return [str(rank), "-", "no status in this folder", "-", "-"]
    state = f"silent for {timedelta(seconds=round(status.age_s))}" if status.silent else status.state
    used, limit = status.memory_bytes, status.memory_limit_bytes
    memory = f"{used / 2**30:.1f} of {limit / 2**30:.1f} GiB" if used and limit else "-"
    workers = ", ".join(f"{each.rank} {each.phase or 'running'} (pid {each.pid})" for each in status.workers)
    return [str(rank), status.hostname, state, memory, workers or "-"]
