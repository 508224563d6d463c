"""`train.continue_from`, `train.keep_best` and `train.early_stopping` in real jobs."""

import shutil
from pathlib import Path

import pytest

from tests.after_training.rig import files_below, scores_in
from tests.rigs.commands import run_module
from tests.training.rig import evaluations_of, patched, steps_of, write_conversations

pytestmark = [pytest.mark.paddle, pytest.mark.slow]

CONSTANT = ["train.lr_schedule=constant", "train.warmup_steps=2", "data.shuffle=true", "train.learning_rate=0.003"]


def losses(run_dir):
    return {step["step"]: step["loss"] for step in steps_of(run_dir)}


def test_8_steps_and_8_more_in_another_layout_equal_16(dense, tmp_path):
    whole, first, second = (tmp_path / name for name in ("whole", "first", "second"))
    dense.run(whole, *CONSTANT, "train.max_steps=16")
    dense.run(first, *CONSTANT, "train.max_steps=8")
    assert f"train.continue_from={first}" in dense.run(first, *CONSTANT, "train.max_steps=16", code=2)
    source, before = [*CONSTANT, f"train.continue_from={first}"], files_below(first)
    assert "set train.max_steps above 8" in dense.run(second, *source, "train.max_steps=8", code=2)
    assert "was trained without LoRA" in dense.run(second, *source, "model.lora.rank=2", code=2)
    dense.run(second, *source, "train.max_steps=16", "parallel.pp=2", workers=2)
    assert losses(second) == pytest.approx({step: losses(whole)[step] for step in range(9, 17)}, abs=2e-5)
    assert evaluations_of(second)[0] == pytest.approx(evaluations_of(first)[-1], abs=2e-5)
    assert files_below(first) == before


def test_other_data_gets_its_own_epochs_and_schedule_and_then_needs_no_source(tmp_path):
    """The source is a run of the first release."""
    folder = shutil.copytree(Path(__file__).parents[1] / "formats/version-1", tmp_path / "old")
    write_conversations(folder / "other.jsonl", 3, seed=5)
    line = ["recipe.yaml", "output_dir=new", "train.continue_from=run/checkpoint-2", "data.train=other.jsonl"]
    line += ["data.max_length=256"]
    line += ["train.max_steps=null", "train.epochs=1", "train.global_batch_size=1", "train.micro_batch_size=1"]
    line += ["data.packing=false", "train.lr_schedule=linear", "train.learning_rate=0.003", "train.save_steps=2"]
    assert "for 3 more steps" in run_module("harness.run", *line, cwd=folder).stdout
    steps = steps_of(folder / "new")
    assert {each["step"]: each["learning_rate"] for each in steps} == pytest.approx({3: 0.003, 4: 0.002, 5: 0.001})
    unbroken = losses(folder / "new")
    for lost in ("run", "new/checkpoint-5", "new/model"):
        shutil.rmtree(folder / lost)
    assert "resuming from checkpoint-4" in run_module("harness.run", *line, cwd=folder).stdout
    assert losses(folder / "new") == unbroken


def test_a_damaged_source_is_refused_and_left_alone(dense, tmp_path):
    dense.run(first := tmp_path / "first", "train.save_steps=2")
    with (first / "checkpoint-4/weights-0.safetensors").open("r+b") as file:
        file.seek(-512, 2)
        file.write(bytes(512))
    before = files_below(first)
    console = dense.run(tmp_path / "second", f"train.continue_from={first}", "train.max_steps=6", code=2)
    assert "checkpoint-4 is damaged" in console and files_below(first) == before


def test_the_best_step_and_the_count_to_an_early_end_survive_a_kill(dense, reference, run_dir):
    """The evaluations are set to be best at step 2. Step 3 saves by itself, so the resumed run must recall one miss."""
    keys = ["max_steps=20", "eval_steps=1", "save_steps=3", "keep_checkpoints=1", "keep_best=true", "early_stopping=3"]
    hooks = patched("best_at_step_2", "killed_after_step_3")
    console = dense.run(run_dir, *(f"train.{key}" for key in keys), *hooks, "recovery.max_restarts=1")
    assert "resuming from checkpoint-3" in console
    assert [step for step, _ in evaluations_of(run_dir)] == [0, 1, 2, 3, 4, 5]
    assert sorted(path.name for path in run_dir.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-5"]
    for text in (
        console,
        (run_dir / "report.html").read_text(),
        run_module("harness", "status", run_dir, cwd=run_dir).stdout,
    ):
        assert "step 2, the best" in text and "ended early at step 5" in text
    scores = scores_in(dense.run(run_dir, "--evaluate", "eval.jsonl"))
    assert (scores["step"], scores["eval_loss"]) == (2, pytest.approx(evaluations_of(run_dir)[2][1] % 100, abs=2e-5))
