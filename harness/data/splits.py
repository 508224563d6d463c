"""Refuse a folder or a pattern that mixes a data set's training files with its validation or test files."""

import glob
import json
import os
import re
from collections.abc import Iterable
from itertools import groupby

from harness.data.files import expand, fixed_part
from harness.recipe.data import Data, DataFile
from netprobe.support.errors import InputError

_SPLITS = {
    **dict.fromkeys(("train", "training", "训练", "训练集"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation", "验证", "验证集"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "holdout", "heldout", "测试", "测试集"), "test"),
}
_WORD = re.compile(r"(?:训练|验证|测试)集?|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
KEEP_APART = "To keep them apart"
"""Starts the advice."""
_HELD_OUT = ("validation", "test")
_MOST_LISTED = 3
_MOST_FILES_OF_A_SET = 20


def mixed_splits(data: Data) -> list[str]:
    """Return a fault for each entry of `data.train` and `data.eval` that mixes them."""
    faults = []
    for key, entries in (("train", data.train), ("eval", data.eval or [])):
        for index, entry in enumerate(entries):
            splits = _splits(entry)
            held_out = [path for path, split in splits.items() if split in _HELD_OUT]
            # Among evaluation files, one whose name says nothing is an evaluation file too.
            others = [path for path, split in splits.items() if split == "train" or (key == "train" and not split)]
            if not held_out or not others:
                continue
            root = fixed_part(entry.path)
            evaluated = [path for path in held_out if splits[path] == "validation"] or held_out
            advice = _line(key, entries, index, [others if key == "train" else evaluated])
            if key == "train" and not data.eval and not data.eval_fraction and splits[evaluated[0]] == "validation":
                advice += f" and data.eval: {json.dumps(_shortest(evaluated), ensure_ascii=False)}"
            everything = _line(key, entries, index, [list(paths) for _, paths in groupby(splits, splits.get)])
            faults.append(
                f"data.{key}: {entry.path} has training data, such as {os.path.relpath(others[0], root)}, and "
                f"held-out data, such as {os.path.relpath(held_out[0], root)}. {KEEP_APART}, "
                f"set {advice}. To use all of them, set {everything}."
            )
    return faults


def _splits(entry: DataFile) -> dict[str, str | None]:
    """Map each file to the split that its name says, or else the name of a folder that the search went through."""
    root = fixed_part(entry.path)
    names = {file.path: os.path.relpath(file.path, root).split(os.sep)[::-1] for file in expand([entry])}
    splits = {path: _first_split(_WORD.findall("/".join(each))) for path, each in names.items()}
    if len(splits) <= _MOST_FILES_OF_A_SET or "train" in splits.values():
        return splits
    # In a corpus of many documents, "blood test.txt" is no test set. Only a whole name counts, as in test-01.txt.
    return {path: _first_split(re.sub(r"[-_]*\d.*|\..*", "", name) for name in each) for path, each in names.items()}


def _first_split(words: Iterable[str]) -> str | None:
    return next(filter(None, (_SPLITS.get(word.lower()) for word in words)), None)


def _shortest(paths: list[str]) -> list[str]:
    """Return a pattern for many files, if one stands for just these."""
    folder, start = os.path.split(os.path.commonprefix(paths))  # noqa: RUF071 (a part of a name is wanted)
    pattern = os.path.join(folder, glob.escape(start) + "*")
    try:
        fits = len(paths) > _MOST_LISTED and [file.path for file in expand([DataFile(path=pattern)])] == paths
    except InputError:
        fits = False
    return [pattern] if fits else paths


def _line(key: str, entries: list[DataFile], index: int, groups: list[list[str]]) -> str:
    """Return the recipe's line, with these files in place of one entry."""
    picked = [entries[index].model_copy(update={"path": path}) for group in groups for path in _shortest(group)]
    items = [
        each.path if each.weight == 1 else dict(each) for each in (*entries[:index], *picked, *entries[index + 1 :])
    ]
    return f"data.{key}: {json.dumps(items, ensure_ascii=False)}"
