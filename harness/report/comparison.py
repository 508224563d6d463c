"""Put several runs side by side, for `status` and the report: the settings that differ, and their figures."""

import json
import os
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harness.report.sources import Run, read_run
from harness.runfolder.curves import Point, shown
from harness.runfolder.paths import RunFolder
from harness.runfolder.scorecards import Scorecard
from netprobe.support.redact import Redactor

MOST_COLUMNS = 4
"""With more runs than this, each run is a row."""
MOST_FIGURES = 8
READERS = 16
"""Reading a run whose agents may be dead means watching its files for some seconds."""
_NOT_COMPARED = ("name", "output_dir", "kubernetes", "slurm", "monitor", "cluster.master_addr", "cluster.node_rank")
_CONTENTS = ("model.path", "data.train", "data.chat_template")
_EVALUATION_KEYS = ("train.objective", "train.dpo.", "train.metric_", "data.eval", "data.max_length")
_SPLIT_KEYS = ("data.train", "train.seed")
_LOWER_IS_BETTER = ("loss", "ppl", "perplexity", "wer", "cer", "error", "mse", "rmse", "mae")
_HIGHER_IS_BETTER = ("accuracy", "acc", "f1", "precision", "recall", "auc", "bleu", "rouge", "match", "margin")

Row = tuple[str, list[str]]
"""A title, and a cell for each run."""


@dataclass(frozen=True)
class SideBySide:
    runs: dict[str, Run]
    """By their labels."""
    settings: dict[str, list[Any]]
    """For each key that differs, each run's value."""

    @property
    def setting_rows(self) -> list[Row]:
        return [(key, _cells(values)) for key, values in self.settings.items()]

    @property
    def figure_rows(self) -> list[Row]:
        runs = list(self.runs.values())
        rows = [
            ("state", [run.stage for run in runs]),
            ("step", [_progress(run) for run in runs]),
            ("last loss", [run.curves.describe_last("loss") for run in runs]),
        ]
        for name in evaluation_figures(runs):
            rows.append((f"best {name}", [_at_step(best_of(run, name)) for run in runs]))
            rows.append((f"last {name}", [run.curves.describe_last(name) for run in runs]))
        for file, cards in self._scored_files.items():
            for name in dict.fromkeys(name for card in cards if card for name in card.scores):
                rows.append((f"{name} on {file}", [_score(card, name) for card in cards]))
        rows.append(("tokens/s", [_median_speed(run) for run in runs]))
        rows.append(("restarts", [str(run.state.restarts) if run.state and run.state.restarts else "" for run in runs]))
        return [(title, [cell or "-" for cell in cells]) for title, cells in rows if any(cells)]

    @property
    def notes(self) -> list[str]:
        notes = [f"{label}: left out: {problem}" for label, run in self.runs.items() for problem in run.unreadable]
        evaluated = [run.state.recipe for run in self.runs.values() if run.state and run.curves.evaluations]
        holds_out = any((recipe.get("data") or {}).get("eval_fraction") for recipe in evaluated)
        watched = _EVALUATION_KEYS + (_SPLIT_KEYS if holds_out else ())
        if len(evaluated) > 1 and (keys := [key for key in self.settings if key.startswith(watched)]):
            notes.append(f"The runs differ in {', '.join(keys)}, so their evaluations do not measure the same thing.")
        for file, cards in self._scored_files.items():
            if len(ways := dict.fromkeys(card.title for card in cards if card)) > 1:
                notes.append(f"The scores on {file} do not measure the same thing: {' against '.join(ways)}.")
        return notes

    @cached_property
    def _scored_files(self) -> dict[str, list[Scorecard | None]]:
        """Each run's scorecard for each file."""
        cards = [scored_files(run) for run in self.runs.values()]
        return {file: [own.get(file) for own in cards] for file in sorted({file for own in cards for file in own})}

    def grid(self, rows: list[Row]) -> list[list[str]]:
        """Lay rows out as a table with a header, in the direction that keeps it narrow."""
        grid = [["", *self.runs], *([title, *cells] for title, cells in rows)]
        return grid if self.runs_are_columns else [list(column) for column in zip(*grid, strict=True)]

    @property
    def runs_are_columns(self) -> bool:
        return len(self.runs) <= MOST_COLUMNS


def compare_runs(folders: dict[str, RunFolder]) -> SideBySide:
    with ThreadPoolExecutor(READERS) as readers:
        runs = dict(zip(folders, readers.map(read_run, folders.values()), strict=True))
    return SideBySide(runs, _differences(list(runs.values())))


def evaluation_figures(runs: list[Run]) -> list[str]:
    """Leave out the loss of each single file."""
    names = (name for run in runs for name in run.curves.names if name.startswith("eval_") and "/" not in name)
    return list(dict.fromkeys(names))[:MOST_FIGURES]


def scored_files(run: Run) -> dict[str, Scorecard]:
    """Return the newest scores of the run's own weights on each file of `--predict` or `--evaluate`."""
    return {card.source: card for card in reversed(run.scorecards) if card.kind != "train" and not card.is_start}


def best_of(run: Run, name: str) -> Point | None:
    """A script's figure has no best, unless its name says which way is better."""
    if not run.own_script:
        return run.curves.best(name, higher_is_better=name != "eval_loss")
    words = {word.rstrip("0123456789") or word for word in name.lower().split("_")} | set(name.lower().split("_"))
    lower, higher = not words.isdisjoint(_LOWER_IS_BETTER), not words.isdisjoint(_HIGHER_IS_BETTER)
    return run.curves.best(name, higher_is_better=higher) if lower != higher else None


def _differences(runs: list[Run]) -> dict[str, list[Any]]:
    settings = [_settings(run) for run in runs]
    differences = {}
    for key in dict.fromkeys(key for own in settings for key in own):
        # A run of an earlier release lacks the keys that came later. That is no difference.
        known = [own.get(key) for own, run in zip(settings, runs, strict=True) if _has_key(run, key)]
        if any(value != known[0] for value in known):
            differences[key] = [own.get(key) for own in settings]
    for key in _CONTENTS:
        contents = [run.state.identity.get(key) if run.state else None for run in runs]
        if key not in differences and len(set(filter(None, contents))) > 1:  # the file was changed between the runs
            differences[key] = contents
    return differences


def _settings(run: Run) -> dict[str, Any]:
    if not (state := run.state) or not state.recipe:
        return {}
    recipe = Redactor(os.environ, inputs=state.recipe).values(state.recipe)
    workers = f"{state.nnodes} x {state.nproc_per_node} on {state.device}"
    return dict(_flatten(recipe)) | {"nodes x workers": workers}


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if prefix + name in _NOT_COMPARED:
            continue
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _has_key(run: Run, key: str) -> bool:
    if not run.state or not run.state.recipe:
        return False
    section, _, rest = key.partition(".")
    keys = run.state.recipe.get(section)
    return section == "env" or not isinstance(keys, dict) or rest.partition(".")[0] in keys


def _cells(values: list[Any]) -> list[str]:
    """Paths are stored whole, so leave out the folder that all of a row's paths share."""
    texts = [_text(value) for value in values]
    paths = [part for text in texts for part in text.split(", ") if part.startswith("/")]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths]).rstrip("/") if paths else ""
    return [text.replace(f"{shared}/", "") if shared else text for text in texts]


def _text(value: Any) -> str:
    if value is None or value == []:
        return "-"
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, dict) and value.keys() == {"path", "weight"}:
        return f"{value['path']}" + ("" if value["weight"] == 1 else f" x {value['weight']}")
    return " ".join(value.split()) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _progress(run: Run) -> str:
    if not run.steps:
        return ""
    step, total = f"{run.steps[-1]['step']:.0f}", run.state and run.state.total_steps
    return f"logged line {step}" if run.curves.is_counted else f"{step} of {total}" if total else step


def _at_step(point: Point | None) -> str:
    return f"{shown(point[1])} at {point[0]:.0f}" if point else ""


def _score(card: Scorecard | None, name: str) -> str:
    if not card or name not in card.scores or (mean := card.scores[name].mean) is None:
        return ""
    return _at_step((card.step, mean)) if card.step else shown(mean)


def _median_speed(run: Run) -> str:
    speeds = [speed for _, speed in run.speeds]
    return f"{statistics.median(speeds):,.0f}" if speeds else ""
