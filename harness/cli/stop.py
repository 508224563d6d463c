"""`python -m harness stop`: ask a job to save and stop, and wait until it has."""

import time
from collections.abc import Callable
from pathlib import Path

from harness.checkpoints.origin import known_state
from harness.recipe.cluster import Recovery
from harness.runfolder import stop
from harness.runfolder.paths import RunFolder, read_as
from harness.runfolder.status import SILENT_AFTER_S, STATUS_VERSION, Status
from netprobe.records.findings import name_nodes
from netprobe.support.errors import Exit

ANSWER_TIMEOUT_S = 70.0
"""Longer than a network file system keeps a folder's state."""
NO_SIGN_TIMEOUT_S = 2.5 * stop.LOOK_EVERY_S
"""For a folder without a live status. An agent that still prepares has written none."""
SHUTDOWN_S = 90.0


def stop_run(run_dir: Path, wait: bool) -> int:
    folder = RunFolder.existing(run_dir)
    request = stop.request_stop(folder)
    if not wait:
        print("asked the job to stop")
        return Exit.DONE

    def has_live_status() -> bool:
        statuses = (read_as(Status, folder.status(rank), STATUS_VERSION) for rank in folder.node_ranks())
        return any(each and each.exit_code is None and each.age_s < SILENT_AFTER_S for each in statuses)

    if not _within(NO_SIGN_TIMEOUT_S, lambda: bool(stop.answers(folder, request))):
        _within(ANSWER_TIMEOUT_S, lambda: bool(stop.answers(folder, request)) or not has_live_status())
    if not (answers := stop.answers(folder, request)):
        if has_live_status():
            print("no agent has answered. Its release may be too old for this command: send SIGTERM to one agent")
            return Exit.PEER_ABSENT
        print(f"no job is running in {folder.root}")
        return Exit.DONE

    state = known_state(folder)
    save_s = (state.recipe.get("recovery", {}) if state else {}).get("stop_timeout", Recovery().stop_timeout)
    print(f"{name_nodes(answers)} heard the request; the workers get up to {save_s:g} s to save")

    def has_ended() -> bool:
        ended = {rank for rank, note in stop.answers(folder, request).items() if note.exit_code is not None}
        return ended >= stop.answers(folder, request).keys() and not has_live_status()

    if not _within(save_s + SHUTDOWN_S, has_ended):
        print(f"the job has not ended yet; see `python -m harness status {run_dir}`")
        return Exit.PEER_ABSENT
    print("stopped")
    return Exit.DONE


def _within(seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return met
