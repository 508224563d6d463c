"""Notice that preparing the model and data has stopped, as on a dead mount or in a chat template that never ends.

Healthy preparation reads, writes or sends an event many times a minute. The kernel counts all three as file traffic.
"""

import asyncio
import contextlib
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from harness.recipe.schema import Recipe
from netprobe.observe.sysfs import children, read
from netprobe.support.errors import InputError
from netprobe.support.waiting import first_of, in_thread

T = TypeVar("T")

STALL_TIMEOUT_S = 120.0
_LOOK_S = 0.5
_ANSWER_S = 2.0
"""How long an input gets to show that its storage answers, once something has stalled."""


def stall_timeout_s(recipe: Recipe) -> float:
    recovery = recipe.recovery
    return STALL_TIMEOUT_S if recovery.hang_timeout == "auto" else recovery.hang_timeout


def file_traffic(*proc_folders: str) -> list[str]:
    """Read the counts of bytes that these processes or threads have moved. It is empty if the kernel keeps none."""
    return re.findall(r"(?:char|read_bytes): ([0-9]+)", "\n".join(read(Path(folder, "io")) for folder in proc_folders))


async def stalls(work: "asyncio.Future[Any]", traffic: Callable[[], list[str]], limit_s: float) -> bool:
    """Wait for `work`. Return True, with the work still going, if its traffic has not changed for `limit_s`."""
    seen: list[str] = []
    quiet_looks = 0  # looks are counted, not seconds, so that a pause of the whole node is no stall
    while not await first_of(work, timeout_s=_LOOK_S):
        earlier, seen = seen, traffic()
        quiet_looks = quiet_looks + 1 if seen and seen == earlier else 0
        if quiet_looks * _LOOK_S >= limit_s:
            return True
    return False


async def read_inputs(recipe: Recipe, function: Callable[[], T]) -> T:
    """Call a function that reads the model's or the data's files, in a thread. Raise InputError if it stalls."""
    threads: list[str] = []

    def call() -> T:
        threads.append(f"/proc/self/task/{threading.get_native_id()}")
        return function()

    work = in_thread(call)
    if await stalls(work, lambda: file_traffic(*threads), stall_timeout_s(recipe)):
        raise await explain_stall(recipe, os.getpid(), [])
    return work.result()


async def explain_stall(recipe: Recipe, pid: int | None, stack: list[str]) -> InputError:
    """Build the error for a stalled process. `stack` has its frames, innermost first, if they are known."""
    start = f"preparing the model and data made no progress for {stall_timeout_s(recipe):g} s"
    slow = "If it is only slow, set recovery.hang_timeout to more seconds."
    inputs = _input_paths(recipe)
    reading = [path for path in _open_files(pid) if path.startswith(tuple(inputs))]
    where = f" while reading {reading[0]}" if reading else ""
    if any(frame.startswith("<template>") for frame in stack):
        template = (recipe.data and recipe.data.chat_template) or "that the model brings"
        return InputError(f"{start}{where}: the chat template {template} does not end. Correct its loops.")
    probes = {path: in_thread(_touch, path) for path in [*reading, *inputs, str(recipe.run_dir)]}
    await asyncio.wait(probes.values(), timeout=_ANSWER_S)
    if silent := [path for path, probe in probes.items() if not probe.done()]:
        return InputError(f"{start}: {silent[0]} does not answer. Check its mount on this node. {slow}")
    return InputError(f"{start}{where}. {slow}" + "".join(f"\n  | {frame}" for frame in stack[:4]))


def _input_paths(recipe: Recipe) -> list[str]:
    if not recipe.model or not recipe.data:
        return []
    files = [file.path for file in recipe.data.train + (recipe.data.eval or [])]
    others = (recipe.data.chat_template, recipe.model.path, recipe.train.continue_from)
    return [path for path in (*files, *others) if path and os.path.isabs(path)]


def _open_files(pid: int | None) -> list[str]:
    """List them by their links alone. psutil would also ask each file's storage, which may be what hangs."""
    paths = []
    for link in children(Path(f"/proc/{pid}/fd")):
        with contextlib.suppress(OSError):
            paths.append(os.readlink(link))
    return paths


def _touch(path: str) -> None:
    with contextlib.suppress(OSError):
        os.statvfs(path)  # unlike stat, a network file system does not answer this from its cache
