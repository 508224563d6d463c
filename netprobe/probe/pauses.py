"""Measure how long this process was kept from running, for example by a CPU quota or a stalled host.

Such a pause makes probes time out, just as packet loss does.
"""

import asyncio
import time

_TICK_S = 0.1


class Pauses:
    """Adds up how late a repeating timer fires."""

    def __init__(self) -> None:
        self._total_s = 0.0
        self._wait_for_tick()

    @property
    def total_s(self) -> float:
        late_s = time.monotonic() - self._due
        return self._total_s + (late_s if late_s > _TICK_S else 0)

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._total_s = self.total_s
        self._wait_for_tick()

    def _wait_for_tick(self) -> None:
        self._due: float = time.monotonic() + _TICK_S
        self._timer: asyncio.TimerHandle = asyncio.get_running_loop().call_later(_TICK_S, self._tick)
