"""The recipe's data files into the cache: tokenised one by one, then mixed and packed."""

import math
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.cache import build_once
from harness.data.packing import choose, pack
from harness.data.readers.text import open_text
from harness.data.store import CACHE_VERSION, TokenFolder
from harness.data.writer import ExampleWriter
from harness.models.config import ModelShape
from harness.models.folder import tokenizer_digest
from harness.objectives import objective_of
from harness.planning.memory import sequence_limit
from harness.prepare.classes import choose_classes
from harness.prepare.data_warnings import skipped_records
from harness.prepare.prepared_data import DataSplit, PreparedData, Tokenised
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
        train_files = [self._tokenise(file) for file in self._data.train]
        eval_files = [self._tokenise(file) for file in self._data.eval or ()]
        labels = choose_classes(self._data, self._model, train_files, eval_files) if self.objective.has_classes else []
        train = self._group(train_files, labels, self._train.seed, shuffle=self._data.shuffle)
        steps = math.ceil(train.summary["sequences"] / self._train.global_batch_size)
        return PreparedData(
            train=train,
            eval=self._group(eval_files, labels, 0, shuffle=False) if eval_files else None,
            limit=self._limit,
            steps_per_epoch=steps,
            total_steps=self._train.max_steps or math.ceil(Fraction(str(self._train.epochs)) * steps),
            labels=labels,
            stop_ids=train_files[0].summary.get("stop_ids", []),
        )

    @cached_property
    def _settings(self) -> list[object]:
        """All but the file itself that its tokens depend on."""
        template = self._data.chat_template and file_digest(self._data.chat_template)
        reading = self._data.model_dump(include={"too_long", "encoding", "columns"})
        tokenizer = tokenizer_digest(self._model_dir)
        ending = ["eos"] if self._adds_eos else []
        return [VERSION, CACHE_VERSION, self.objective.name, tokenizer, template, self._limit, reading, *ending]

    def _tokenise(self, file: DataFile) -> Tokenised:
        content = file_digest(file.path)
        folder = self._cache / f"tokens-{digest([content, self._settings])}"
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
        with open_text(path, self._data.encoding) as file:
            summary = self.objective.tokenise(file, self.tokenizer, writer) | writer.summary
        if file_digest(path) != content:
            raise InputError(f"{path}: the file changed while it was read. Run the job again once it is complete.")
        return summary | {"version": CACHE_VERSION}

    def _group(self, files: list[Tokenised], labels: list[str], seed: int, *, shuffle: bool) -> DataSplit:
        packing = self._data.packing and self.objective.packing != "never"
        names, weights = [file.folder.name for file in files], [file.file.weight for file in files]
        index_of = {label: index for index, label in enumerate(labels)}

        def write(folder: Path) -> dict[str, Any]:
            stores = [TokenFolder(file.folder) for file in files]
            lengths = np.concatenate([store.lengths() for store in stores])
            members = choose([len(store) for store in stores], weights, seed)
            if packing:
                if shuffle:
                    np.random.RandomState([seed, 0, 2]).shuffle(members)
                members, ends = pack(members, lengths, self._limit, keep_order=not shuffle)
            else:
                ends = np.arange(1, len(members) + 1)
            for name, array in (("members", members), ("ends", ends)):
                (folder / name).write_bytes(array.astype("<i8", copy=False).data)
            chosen = lengths[members]
            return {
                "version": CACHE_VERSION,
                "token_folders": names,
                "classes": [[index_of[label] for label in file.summary["labels"]] for file in files]
                if labels
                else None,
                "examples": len(members),
                "sequences": len(ends),
                "tokens": int(chosen.sum()),
                "longest": int(np.add.reduceat(chosen, np.concatenate([[0], ends[:-1]])).max()),
            }

        folder = self._cache / f"set-{digest([names, weights, labels, seed, shuffle, packing])}"
        return DataSplit(files, folder, build_once(folder, write, PATIENCE_S))
