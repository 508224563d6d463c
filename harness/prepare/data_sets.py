"""Put the recipe's data into the cache: tokenise each file, then mix and pack their examples."""

import math
from dataclasses import asdict
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from harness.data.cache import build_once
from harness.data.files import class_names, expand
from harness.data.grouping import Grouping, write_data_set
from harness.data.readers import open_records
from harness.data.store import CACHE_VERSION
from harness.data.writer import ExampleWriter
from harness.models.config import ModelShape
from harness.models.folder import tokenizer_digest
from harness.objectives import objective_of
from harness.planning.memory import sequence_limit
from harness.prepare.classes import choose_classes
from harness.prepare.data_warnings import skipped_records
from harness.prepare.prepared_data import DataSplit, PreparedData, Tokenised
from harness.protocol.events import Alive, emit
from harness.recipe.data import DataFile
from harness.recipe.schema import Recipe
from netprobe.support.digests import digest, file_digest
from netprobe.support.errors import InputError
from netprobe.support.version import VERSION

# How long to wait for another node that tokenises the same file, before doing it too.
PATIENCE_S = 3600


class Preparation:
    def __init__(self, recipe: Recipe, model: ModelShape, model_dir: Path, cache: Path, *, adds_eos: bool) -> None:
        assert recipe.data
        self._data, self._train, self._model = recipe.data, recipe.train, model
        self._model_dir, self._cache = model_dir, cache
        self.objective = objective_of(recipe, model.engine)
        self._limit = sequence_limit(recipe, model)
        self._adds_eos = adds_eos

    @cached_property
    def tokenizer(self) -> Any:
        """Loaded only when a file is not in the cache."""
        return self.objective.load_tokenizer(self._model_dir, self._data)

    def run(self) -> PreparedData:
        if self._limit < self.objective.least_length:
            raise InputError(f"data.max_length: {self._limit} leaves no room for text beside [CLS] and [SEP].")
        train_files = [self._tokenise(file) for file in expand(self._data.train)]
        eval_files = [self._tokenise(file) for file in expand(self._data.eval or [])]
        labels = choose_classes(self._data, self._model, train_files, eval_files) if self.objective.has_classes else []
        train = self._group(train_files, labels, self._train.seed, shuffle=self._data.shuffle)
        steps = math.ceil(train.summary["sequences"] / self._train.global_batch_size)
        return PreparedData(
            train=train,
            eval=self._group(eval_files, labels, 0, shuffle=False) if eval_files else None,
            unit=self.objective.unit,
            limit=self._limit,
            steps_per_epoch=steps,
            total_steps=self._train.max_steps or math.ceil(Fraction(str(self._train.epochs)) * steps),
            labels=labels,
            stop_ids=train_files[0].summary.get("stop_ids", []),
        )

    @cached_property
    def _settings(self) -> list[object]:
        """Everything but the file itself that a file's tokens depend on."""
        template = self._data.chat_template and file_digest(self._data.chat_template)
        reading = self._data.model_dump(include={"too_long", "encoding", "columns", "ignore_fields"})
        rules = [self.objective.name, self._limit, self._adds_eos, reading, class_names(self._data)]
        return [VERSION, CACHE_VERSION, tokenizer_digest(self._model_dir), template, *rules]

    def _tokenise(self, file: DataFile) -> Tokenised:
        content = _content_of(file.path)
        # The readers tell some formats apart by the file's name.
        suffix = Path(file.path.lower().removesuffix(".gz")).suffix
        folder = self._cache / f"tokens-{digest([content, suffix, self._settings])}"
        summary = build_once(folder, partial(self._write_tokens, file.path, content), PATIENCE_S)
        if summary["largest_id"] >= self._model.vocabulary:
            raise InputError(
                f"{self._model_dir}: the tokenizer gives token {summary['largest_id']}, beyond the model's vocabulary "
                f"of {self._model.vocabulary}. Copy the model's own tokenizer files here."
            )
        if not summary["sizes"]["ends"]:
            reasons = skipped_records(file.path, summary, self._limit)
            raise InputError("\n".join([f"{file.path}: no record is left to train or evaluate on.", *reasons]))
        return Tokenised(file, folder, summary)

    def _write_tokens(self, path: str, content: str, folder: Path) -> dict[str, Any]:
        writer = ExampleWriter(folder, path, self._data, self._limit, adds_eos=self._adds_eos)
        # A run without the EOS was begun by the first release, and must go on reading its files as that release did.
        with open_records(path, self._data, legacy=not self._adds_eos) as file:
            summary = self.objective.tokenise(file, self.tokenizer, writer) | writer.summary
        if _content_of(path) != content:
            raise InputError(f"{path}: the file changed while it was read. Run the job again once it is complete.")
        return summary | {"version": CACHE_VERSION, "path": path, "warnings": file.warnings}

    def _group(self, files: list[Tokenised], labels: list[str], seed: int, *, shuffle: bool) -> DataSplit:
        grouping = Grouping(
            weights=[file.file.weight for file in files],
            seed=seed,
            shuffle=shuffle,
            style=self.objective.packing,
            packs=self._data.packing and self.objective.packing != "never",
            limit=self._limit,
        )
        index_of = {label: index for index, label in enumerate(labels)}

        def write(folder: Path) -> dict[str, Any]:
            classes = [[index_of[label] for label in file.summary["labels"]] for file in files] if labels else None
            summary = write_data_set(folder, [file.folder for file in files], grouping)
            return summary | {"version": CACHE_VERSION, "classes": classes}

        folder = self._cache / f"set-{digest([[file.folder.name for file in files], labels, asdict(grouping)])}"
        return DataSplit(files, folder, build_once(folder, write, PATIENCE_S))


def _content_of(path: str) -> str:
    emit(Alive())
    return file_digest(path, lambda: emit(Alive()))
