"""Small DPO and pretraining jobs, and their comparison with PyTorch."""

import json
import random

import pytest

from tests.data.rig import write_records
from tests.rigs.commands import read_json_lines
from tests.training.rig import BATCH, LORA, SETTINGS, TRAIN_RECORDS, steps_of

TOLERANCE = 1e-4
PIECE_LENGTH = 48
EVERYTHING = 1000
"""The reference's batch for a packed job that has all its data in each step."""


def write_pairs(path, count, seed):
    """Model-written pairs of unequal length. Some have an earlier turn, which is context."""
    chance, records = random.Random(seed), []
    for number in chance.sample(range(100), count):
        earlier = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Yes."}] * (number % 3 == 0)
        records.append(
            {
                "messages": [*earlier, {"role": "user", "content": f"{number}的平方？"}],
                "chosen": f"{number * number}" + "!" * chance.randrange(6),
                "rejected": f"about {number * 2}" + "?" * chance.randrange(6),
            }
        )
    return write_records(path, records)


def write_documents(path, count, seed):
    """Model-written documents. Some fill several pieces."""
    chance = random.Random(seed)
    sizes = [chance.choice([1, 2, 3, 11]) for _ in range(count)]
    texts = [" ".join(f"{n}的平方是{n * n}." for n in chance.sample(range(30), size)) for size in sizes]
    return write_records(path, [{"text": text} for text in texts])


class ObjectiveJob:
    """Overrides that turn a `Task`'s recipe into a job of another objective, and what PyTorch gets for that job."""

    def __init__(self, task, folder, write, counts, function, overrides, **arguments):
        self.task, self._function, self._arguments = task, function, arguments
        self._settings = dict(SETTINGS)
        self.files = {name: write(folder / f"{name}.jsonl", count, seed=count) for name, count in counts.items()}
        self.overrides = [*overrides, *(f"data.{name}={path}" for name, path in self.files.items())]

    @classmethod
    def dpo(cls, task, folder, loss, beta, sft_weight=0):
        dpo = {"loss": loss, "beta": beta, "sft_weight": sft_weight}
        overrides = ["train.objective=dpo", f"train.dpo={json.dumps(dpo)}"]
        return cls(task, folder, write_pairs, {"train": TRAIN_RECORDS, "eval": 5}, "train_on_pairs", overrides, dpo=dpo)

    @classmethod
    def pretrain(cls, task, folder):
        overrides = ["train.objective=pretrain", f"data.max_length={PIECE_LENGTH}"]
        counts = {"train": 9, "eval": 4}
        return cls(task, folder, write_documents, counts, "pretrain", overrides, max_length=PIECE_LENGTH)

    def change_settings(self, **settings):
        self._settings |= settings
        self.overrides += [f"train.{key}={value}" for key, value in settings.items()]

    def run(self, run_dir, *overrides, **options):
        return self.task.run(run_dir, *self.overrides, *overrides, **options)

    def check(self, reference, run_dir, *, batch=BATCH, lora=False, tolerance=TOLERANCE, names=None):
        """Compare every step's figures, or only those in `names`, and the last evaluation's."""
        how = {"batch": batch, "settings": self._settings, "lora": LORA if lora else None, **self._arguments}
        expected = reference.ask(self._function, model=self.task.folder / "base", **self.files, **how)
        steps, evaluation = steps_of(run_dir), read_json_lines(run_dir / "metrics.jsonl")[-1]
        assert [step["step"] for step in steps] == list(range(1, SETTINGS["max_steps"] + 1))
        for ours, theirs in zip([*steps, evaluation], [*expected.pop("steps"), expected], strict=True):
            for name, value in theirs.items():
                # Before the first update a margin is 0, so rounding alone decides whether the pair counts as right.
                undecided = name == "accuracy" and abs(theirs["margin"]) < 1e-5
                if not undecided and (names is None or name.removeprefix("eval_") in names):
                    allowed = {"rel": 5 * tolerance} if name == "grad_norm" else {"abs": tolerance}
                    assert ours[name] == pytest.approx(value, **allowed), (name, ours, theirs)
