"""Asyncio helpers to wait for threads, tasks and programs without getting stuck."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

NETWORK_ERRORS = (OSError, EOFError, asyncio.TimeoutError)


def in_thread(function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    """Run a function in a daemon thread, and return a future for its result.

    Unlike with asyncio.to_thread, a call that is stuck in DNS or on a dead mount cannot keep the process alive.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: Any) -> None:
        if not future.done():
            setter(value)

    def call() -> None:
        outcome: tuple[Callable[[Any], None], Any]
        try:
            outcome = future.set_result, function(*arguments)
        except Exception as error:
            outcome = future.set_exception, error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, *outcome)

    threading.Thread(target=call, daemon=True).start()
    return future


async def first_of(*futures: "asyncio.Future[Any]", timeout_s: float | None = None) -> bool:
    """Wait for any of the futures, and return whether one finished in time. The others are not cancelled."""
    done, _ = await asyncio.wait(futures, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)


async def cancel(*tasks: "asyncio.Future[Any]") -> None:
    """Cancel tasks whose results are no longer wanted, and wait until they have ended."""
    # Before Python 3.12, wait_for loses a cancellation that arrives together with its result, so repeat it.
    while pending := [task for task in tasks if task.cancel()]:
        await asyncio.wait(pending, timeout=0.1)
    await asyncio.gather(*tasks, return_exceptions=True)


class Tasks:
    """Background tasks that nobody awaits. An error in one goes to `on_bug` at once, and is kept in `bug`."""

    def __init__(self, on_bug: Callable[[BaseException], None] = lambda bug: None) -> None:
        self._on_bug = on_bug
        self._running: set[asyncio.Task[None]] = set()
        self.bug: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    def start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._note_end)
        return task

    def fail(self, bug: BaseException) -> None:
        if not self.bug.done():
            self.bug.set_result(bug)
        self._on_bug(bug)

    def raise_bug(self) -> None:
        if self.bug.done():
            raise self.bug.result()

    async def finish(self, timeout_s: float) -> bool:
        """Let the tasks end, also those that they start, and cancel the late ones. Return whether none was late."""
        deadline = time.monotonic() + timeout_s
        while self._running and (left_s := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._running, timeout=left_s)
        in_time = not self._running
        await self.cancel()
        return in_time

    async def cancel(self) -> None:
        await cancel(*self._running)

    def _note_end(self, task: "asyncio.Task[None]") -> None:
        self._running.discard(task)
        if not task.cancelled() and (bug := task.exception()):
            self.fail(bug)


async def run_program(command: Sequence[str], timeout_s: float) -> tuple[int | None, str]:
    """Run a program, and return its exit code and all its output.

    If it could not start or timed out, return None and the reason instead.
    """
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        return None, f"{command[0]}: {error.strerror}"
    finished = asyncio.ensure_future(process.communicate())
    try:
        if await first_of(finished, timeout_s=timeout_s):
            return process.returncode, finished.result()[0].decode(errors="replace")
        return None, f"{os.path.basename(command[0])} did not finish in {timeout_s:g} s"
    finally:
        if not finished.done():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await first_of(finished, timeout_s=1)  # a program that is stuck in a driver does not even die
            finished.cancel()
            # Left open, its pipe prints a traceback when Python exits. asyncio has no public way to close it.
            process._transport.close()  # type: ignore[attr-defined]
