"""Watch the run's folder for `python -m harness stop`, and answer it."""

import asyncio
from collections.abc import Callable

from harness.runfolder import stop
from harness.runfolder.paths import RunFolder
from netprobe.support.waiting import Tasks, cancel, first_of, in_thread

_ANSWER_TIMEOUT_S = 5.0


class StopWatch:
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
