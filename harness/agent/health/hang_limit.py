"""How long a worker may go without progress. docs/design/hangs.md states the rules. Nothing here reads a clock."""

from dataclasses import dataclass

from harness.protocol.events import Checkpoint, Event, Phase, Reported, StepDone

SHORTEST_S = 60.0
BEFORE_BKCL_S = 540.0
"""BKCL gives up after 600 s. The harness must be first, or there are no stacks to name a rank by."""
FIRST_STEPS = 2
"""These build kernels, connections and the optimizer's state, so they say little about the later steps."""
MARGIN = 10.0
EARLY_MARGIN = 200.0
"""Divided by the number of times seen, and added to `MARGIN`: a few steps may all have been short ones."""
LEAST_MARGIN = 3.0
SLOW_PHASES = ("save", "finish save", "export")
SLOW_PHASE_PATIENCE = 4
"""The limit is multiplied by this in slow phases: a long flush to a shared disk shows no progress."""


@dataclass
class _Durations:
    count: int = 0
    longest_s: float = 0.0
    """It is never forgotten, because the longest batch may come only once in an epoch."""

    def add(self, seconds: float) -> None:
        self.count, self.longest_s = self.count + 1, max(self.longest_s, seconds)

    def limit_s(self, if_none_s: float) -> float:
        if not self.count:
            return if_none_s
        generous_s = self.longest_s * (MARGIN + EARLY_MARGIN / self.count)
        return float(round(max(SHORTEST_S, min(generous_s, BEFORE_BKCL_S), self.longest_s * LEAST_MARGIN)))


class HangLimit:
    """One worker's limit. It is `timeout_s`, unless it `learns` a better one from the times of the worker's events."""

    def __init__(self, timeout_s: float, learns: bool = False) -> None:
        self._timeout_s, self._learns = timeout_s, learns
        self._steps = _Durations()
        self._pauses = {"evaluate": _Durations(), "save": _Durations(), "finish save": _Durations()}
        """The longest time between two events, in each finished evaluation and save."""
        self._phase = ""
        self._step: int | None = None
        self._steps_to_skip = FIRST_STEPS
        self._step_began_at: float | None = None
        self._event_at: float | None = None
        self._longest_pause_s = 0.0

    @property
    def for_steps_s(self) -> float:
        return self._steps.limit_s(self._timeout_s)

    @property
    def seconds(self) -> float:
        """The limit in the worker's current phase."""
        if self._phase == "train":
            return self.for_steps_s
        limit_s = self._timeout_s
        if pauses := self._pauses.get(self._phase):
            # An evaluation's batch is less work than a step, but its first may build kernels for new shapes.
            like_a_step = self._phase == "evaluate" and self._steps.count
            limit_s = pauses.limit_s(BEFORE_BKCL_S if like_a_step else limit_s)
            limit_s = max(limit_s, self._steps.limit_s(0))
        return limit_s * (SLOW_PHASE_PATIENCE if self._phase in SLOW_PHASES else 1)

    def note(self, event: Event, now: float) -> None:
        if self._learns:
            self._learn(event, now)
        if isinstance(event, Phase | Reported):
            self._phase = event.name if isinstance(event, Phase) else "train"

    def skip_current(self) -> None:
        """Learn nothing from the step or pause that is under way, because a fault has made it long."""
        self._step_began_at = self._event_at = None

    def _learn(self, event: Event, now: float) -> None:
        if self._event_at is not None:
            self._longest_pause_s = max(self._longest_pause_s, now - self._event_at)
        self._event_at = now
        match event:
            case Phase():
                if self._phase in self._pauses:
                    self._pauses[self._phase].add(self._longest_pause_s)
                self._longest_pause_s, self._step_began_at = 0.0, now
            case Checkpoint():
                self._pauses["finish save"].add(event.seconds)
            case StepDone() | Reported() if event.step != self._step or isinstance(event, StepDone):
                self._step = event.step
                if self._steps_to_skip:
                    self._steps_to_skip -= 1
                elif self._step_began_at is not None:
                    self._steps.add(now - self._step_began_at)
                self._step_began_at = now
