"""Write the results of `--evaluate` and `--predict`. Each appears whole, or not at all."""

import json
import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from harness.data.cache import DamagedCache
from harness.data.store import Array, TokenFolder
from harness.models.checksums import file_checksum
from harness.objectives import Objective
from harness.protocol.events import Note, Progress, emit
from harness.runfolder.paths import SCORES_VERSION, RunFolder
from harness.training.evaluation import Scores
from harness.training.failure import writing
from harness.training.session import StepTracker
from netprobe.support.files import publish, set_aside, staged, write_json

WINDOW = 1024
"""So many records for each replica are in memory at a time. An engine may answer them in any order."""
Predictor = Callable[[list[Array]], Iterator[dict[int, dict[str, Any]]]]
"""Given prompts, it yields for each batch the fields to add, by the prompts' positions. All ranks call it together."""


def write_scores(session: StepTracker, objective: Objective, scores: Scores) -> None:
    job = session.job
    if session.ranks.rank == 0:
        details = objective.details(scores.sums, job.prepared.labels)
        with writing(path := RunFolder(job.recipe.run_dir).scores):
            _keep_earlier(path)
            write_json(path, {"version": SCORES_VERSION, **scores.figures, **vars(job.prepared.about), **details})


def write_predictions(session: StepTracker, predict: Predictor) -> None:
    job, lines = session.job, _predicted_records(session, predict)
    if session.ranks.rank:
        for _ in lines:
            pass
        return
    # The draft is in this job's own folder, so that a kill leaves nothing in the run's.
    own, final = (RunFolder(folder).predictions for folder in (job.recipe.run_dir, job.recipe.run_dir.parent))
    with writing(final):
        with staged(own) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        _keep_earlier(final)
        publish(own, final)


def _keep_earlier(path: Path) -> None:
    if path.exists():
        emit(Note(f"the earlier {path.name} is kept as {set_aside(path)}"))


def _predicted_records(session: StepTracker, predict: Predictor) -> Iterator[str]:
    prepared, done = session.job.prepared, 0
    prompts = _prompts(prepared.prompts)
    while window := list(islice(prompts, WINDOW * session.ranks.dims.replicas)):
        answers: dict[int, dict[str, Any]] = {}
        for batch in predict([tokens for tokens, _ in window]):
            answers |= batch
            done += len(batch)
            if session.ranks.rank == 0:
                emit(Progress(label="predicting", done=done, total=prepared.about.records, unit="record"))
        for position, (_, record) in enumerate(window):
            yield json.dumps(record | answers[position], ensure_ascii=False) + "\n"


def _prompts(folders: list[str]) -> Iterator[tuple[Array, dict[str, Any]]]:
    for folder in map(Path, folders):
        tokens = TokenFolder(folder)
        with (folder / "records").open("rb") as records:
            for index, record in enumerate(islice(records, len(tokens))):
                tokens.rows.check_sizes()
                yield tokens.example(index), _parse_record(record, folder)
        if file_checksum(folder / "records") != tokens.summary["checksums"]["records"]:
            raise DamagedCache(folder, "`records` has a wrong checksum")


def _parse_record(line: bytes, folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        raise DamagedCache(folder, "`records` cannot be read") from None
