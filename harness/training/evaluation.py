"""One pass over the evaluation data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from harness.data.batches import EvaluationBatches, Sequence
from harness.objectives import Objective
from harness.protocol.events import Progress, emit
from harness.training.session import StepTracker

Sums = dict[str, Any]


@dataclass
class Tally:
    sums: Sums = field(default_factory=dict)
    count: int = 0

    def add(self, sums: Sums, count: int) -> None:
        self.sums = {name: self.sums[name] + value if self.sums else value for name, value in sums.items()}
        self.count += count


@dataclass(frozen=True)
class Scores:
    figures: dict[str, float]
    """By their names in metrics.jsonl."""
    sums: Sums


def evaluate(
    session: StepTracker, batches: EvaluationBatches, objective: Objective, measure: Callable[[list[Sequence]], Sums]
) -> Scores | None:
    """`measure` returns a global batch's sums over all ranks. The result is None if a request to stop came first."""
    names = session.job.prepared.eval_names
    total, files = Tally(), [Tally() for _ in names]
    for index in range(len(batches)):
        sequences = batches.sequences(index)
        sums, count = measure(sequences), sum(map(objective.count, sequences))
        for tally in [total, *files[batches.part_of(index) :][:1]]:
            tally.add(sums, count)
        if session.stopping:
            return None
        if session.job.task and session.ranks.rank == 0:
            emit(Progress(label="evaluating", done=index + 1, total=len(batches), unit="batch"))
    figures = {f"eval_{name}": value for name, value in objective.figures(total.sums, max(total.count, 1)).items()}
    for name, tally in zip(names, files, strict=True):
        figures[f"eval_loss/{name}"] = tally.sums["loss"] / max(tally.count, 1)
    return Scores(figures, total.sums)
