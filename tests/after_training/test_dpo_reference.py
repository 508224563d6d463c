"""DPO compares with the model that it began with. Against itself, a model has a loss of ln 2."""

import math
import shutil
from dataclasses import replace

import pytest

from harness.checkpoints.folder import Manifest
from tests.after_training.rig import scores_in
from tests.training.objectives_rig import ObjectiveJob
from tests.training.rig import WITH_LORA, evaluations_of, steps_of

pytestmark = [pytest.mark.paddle, pytest.mark.slow]
extended = pytest.mark.extended


def losses(run_dir):
    return {step["step"]: step["loss"] for step in steps_of(run_dir)}


def after_sft(task, tmp_path, lora):
    """Two steps of SFT, then three of DPO, each with its checkpoint."""
    task.run(tmp_path / "sft", *lora, "train.max_steps=2")
    job = ObjectiveJob.dpo(task, tmp_path, "sigmoid", beta=0.1)
    job.overrides += [*lora, f"train.continue_from={tmp_path}/sft", "train.max_steps=5", "train.save_steps=1"]
    job.run(tmp_path / "dpo")
    return job, tmp_path / "dpo"


def go_back_to_step_3(run_dir):
    for name in ("checkpoint-4", "checkpoint-5", "model", "cache"):
        shutil.rmtree(run_dir / name)


@pytest.mark.parametrize("lora", [WITH_LORA, pytest.param([], marks=extended)], ids=["lora", "all weights"])
def test_after_sft_also_when_the_source_and_the_cache_are_gone(dense, tmp_path, lora):
    job, run_dir = after_sft(dense, tmp_path, lora)
    unbroken, evaluations = losses(run_dir), evaluations_of(run_dir)
    assert [unbroken[3], evaluations[0][1]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert abs(evaluations[-1][1] - math.log(2)) > 1e-3

    shutil.rmtree(tmp_path / "sft")
    go_back_to_step_3(run_dir)
    job.run(run_dir)
    assert losses(run_dir) == pytest.approx(unbroken, abs=1e-5)
    scores = scores_in(job.run(run_dir, "--evaluate", job.files["eval"]))
    assert scores["eval_loss"] == pytest.approx(evaluations[-1][1], abs=2e-5)


@extended
def test_dpo_that_goes_on_from_dpo_keeps_its_reference_and_never_takes_another(dense, tmp_path):
    job, first = after_sft(dense, tmp_path, [])
    shutil.rmtree(tmp_path / "sft")
    job.run(tmp_path / "more", f"train.continue_from={first}/checkpoint-3", "parallel.tp=2", workers=2)
    assert losses(tmp_path / "more") == pytest.approx({step: losses(first)[step] for step in (4, 5)}, abs=1e-4)

    go_back_to_step_3(first)
    shutil.rmtree(first / "reference")
    assert "the weights that DPO began with" in job.run(first, code=2)


@extended
def test_a_run_whose_checkpoints_name_no_reference_goes_on_comparing_with_the_starting_model(dense, tmp_path):
    """So it is with the runs of earlier releases."""
    job, run_dir = after_sft(dense, tmp_path, [])
    go_back_to_step_3(run_dir)
    manifest = Manifest.read(run_dir / "checkpoint-3")
    replace(manifest, inputs=type(manifest.inputs)()).write(run_dir / "checkpoint-3")
    before = losses(run_dir)[4]
    for name in (run_dir / "reference", tmp_path / "sft"):
        shutil.rmtree(name)
    assert "with the starting model" in job.run(run_dir)
    assert abs(losses(run_dir)[4] - before) > 1e-3
