"""Feed the metrics to the process that writes them to SwanLab or W&B.

That process belongs to node 0's agent and not to a worker, so a restart of the workers does not end its run.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any

from harness.recipe.schema import Recipe
from harness.runfolder.paths import numbers_of
from netprobe.support.redact import Redactor
from netprobe.support.waiting import Tasks, cancel

FINISH_TIMEOUT_S = 30.0
_MOST_WAITING_ROWS = 5000


class TrackerFeed:
    def __init__(self, recipe: Recipe, env: Mapping[str, str], redactor: Redactor, warn: Callable[[str], None]) -> None:
        self._recipe, self._env, self._redactor, self._warn = recipe, dict(env), redactor, warn
        self._queues: dict[str, asyncio.Queue[dict[str, Any]]] = {}
        self._watched = Tasks(lambda bug: warn(f"train.log_to has failed, and the job goes on without it: {bug!r}"))
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def start(self) -> None:
        """Start each tracker that does not run. After a failure it gets another chance with the next attempt."""
        for name in self._recipe.train.trackers:
            if name not in self._tasks or self._tasks[name].done():
                self._queues.setdefault(name, asyncio.Queue())
                self._tasks[name] = self._watched.start(self._run(name))

    def send(self, row: dict[str, Any]) -> None:
        for name, queue in self._queues.items():
            if queue.qsize() < _MOST_WAITING_ROWS:
                queue.put_nowait({"figures": numbers_of(row)})
            else:
                self._warn(f"train.log_to: {name} does not keep up, so it misses some steps; metrics.jsonl has all")

    async def close(self, exit_code: int) -> None:
        for queue in self._queues.values():
            queue.put_nowait({"exit_code": exit_code})
        if not await self._watched.finish(FINISH_TIMEOUT_S):
            late = " and ".join(name for name, task in self._tasks.items() if task.cancelled())
            self._warn(
                f"train.log_to: {late} did not finish in {FINISH_TIMEOUT_S:g} s; upload the rest with its `sync`"
            )

    async def _run(self, name: str) -> None:
        recipe, pipe = self._recipe, asyncio.subprocess.PIPE
        command = (sys.executable, "-m", "harness.monitor.trackers", name, str(recipe.run_dir))
        child = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL, env=self._env, start_new_session=True
        )
        assert child.stdin and child.stdout
        first = {"name": recipe.name, "config": self._redactor.values(recipe.model_dump(mode="json"))}
        feeding = self._watched.start(self._feed(child.stdin, first, self._queues[name]))
        try:
            fault = (await child.stdout.readline()).decode(errors="replace").strip()
            if await child.wait():
                self._warn(
                    f"train.log_to: {name} has failed, and the job goes on without it: {fault or 'no reason given'}"
                )
        finally:
            await cancel(feeding)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            await child.wait()

    @staticmethod
    async def _feed(pipe: asyncio.StreamWriter, line: dict[str, Any], queue: "asyncio.Queue[dict[str, Any]]") -> None:
        with contextlib.suppress(OSError):
            while True:
                pipe.write(json.dumps(line).encode() + b"\n")
                await pipe.drain()
                line = await queue.get()
