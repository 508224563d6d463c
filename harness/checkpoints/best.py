"""The best evaluation so far. Each checkpoint keeps a copy, so that it survives a restart."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Best:
    data: str = ""
    """Identifies the evaluation data. Scores on other data cannot be compared."""
    before: float | None = None
    """The score before the first step. It cannot be the best, because the run has no checkpoint of it."""
    step: int | None = None
    score: float = 0.0
    counted: int = 0
    """The step of the last evaluation. A resumed run repeats that one, and must not count it twice."""
    misses: int = 0
    """Evaluations since the best."""

    def after(self, step: int, score: float, *, higher_is_better: bool) -> "Best":
        if step <= self.counted:
            return self
        if self.step is None or (score > self.score if higher_is_better else score < self.score):
            return replace(self, step=step, score=score, counted=step, misses=0)
        return replace(self, counted=step, misses=self.misses + 1)
