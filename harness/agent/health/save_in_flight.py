"""After a rank has failed, let a background save finish if it still can. That keeps all steps since the one before."""

import asyncio
import time
from dataclasses import dataclass

from harness.agent.health.activity import Activity
from netprobe.control.session import Session

_ASK_EVERY_S = 0.1


@dataclass(frozen=True)
class SaveState:
    """One node's part of the save in flight."""

    step: int = 0
    """0 if no worker of this node is saving."""
    gone_wrote: int | None = None
    """Of the workers that can do no more, the lowest step of which they have written their part."""
    out_of_time: bool = False


def save_state(workers: list[Activity], out_of_time: bool) -> SaveState:
    gone = [worker for worker in workers if worker.child.exit_code is not None or worker.stopped_at]
    saving = [worker.saving_step for worker in workers if worker not in gone and worker.saving_step > worker.saved_step]
    written = [max(worker.written_step, worker.saved_step) for worker in gone]
    return SaveState(max(saving, default=0), min(written, default=None), out_of_time)


def is_worth_waiting(nodes: list[SaveState]) -> bool:
    step = max(node.step for node in nodes)
    lacks_a_part = any(node.gone_wrote is not None and node.gone_wrote < step for node in nodes)
    return bool(step) and not lacks_a_part and not any(node.out_of_time for node in nodes)


async def let_save_finish(session: Session, workers: list[Activity], timeout_s: float) -> None:
    """All nodes call this together, and return together."""
    deadline = time.monotonic() + timeout_s
    while await session.agree("save", save_state(workers, time.monotonic() >= deadline), bool, is_worth_waiting):
        await asyncio.sleep(_ASK_EVERY_S)
