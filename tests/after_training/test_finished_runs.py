"""A run is called finished, and its `model/` is used, only if that is whole and is what the recipe asks for."""

import shutil
import sys

import pytest

from tests.after_training.rig import files_below, predictions_in
from tests.checkpoints.test_damage import zero_a_block
from tests.data.rig import chat, write_records
from tests.rigs.commands import run_module
from tests.rigs.nodes import LoopbackNodes
from tests.training.rig import patched, steps_of

pytestmark = [pytest.mark.paddle, pytest.mark.slow, pytest.mark.xdist_group("finished runs")]

KEYS = [f"train.{key}" for key in ("max_steps=5", "eval_steps=1", "keep_best=true", "early_stopping=1")]
FINISHED = "this run is finished"


@pytest.fixture(scope="module")
def finished(dense, tmp_path_factory):
    """It has ended early at step 3, and its model is of step 2."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert "ended early at step 3" in dense.run(folder, *KEYS, *patched("best_at_step_2"))
    return folder


@pytest.fixture
def copy(finished, run_dir):
    return shutil.copytree(finished, run_dir)


def contents(folder):
    return {path.name: content for path, content in files_below(folder).items()}


def test_a_whole_run_is_finished(dense, copy):
    (copy / "model/NOTES.md").write_text("a user's own file is no damage")
    assert FINISHED in dense.run(copy, *KEYS)


@pytest.mark.parametrize("damage", ["emptied", pytest.param("zeroed", marks=pytest.mark.extended)])
def test_a_model_that_is_not_whole_is_exported_again(dense, finished, copy, damage):
    if damage == "zeroed":
        zero_a_block(copy / "model/model.safetensors")
    else:
        shutil.rmtree(copy / "model")
        (copy / "model").mkdir()
    before = contents(copy / "model")
    assert FINISHED not in dense.run(copy, *KEYS, *patched("best_at_step_2"))
    assert contents(copy / "model") == contents(finished / "model")
    assert contents(copy / "model-damaged-1") == before


def test_a_damaged_model_without_a_checkpoint_is_not_trained_again_unasked(dense, copy):
    zero_a_block(copy / "model/model.safetensors")
    for checkpoint in copy.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    before = files_below(copy)
    assert "model-damaged" in dense.run(copy, *KEYS, code=2)
    assert files_below(copy) == before


def test_without_early_stopping_it_trains_on(dense, copy):
    dense.run(copy, *KEYS[:-1])
    assert [step["step"] for step in steps_of(copy)] == [1, 2, 3, 4, 5]


def test_export_and_evaluate_take_the_step_of_the_model_and_no_other(dense, finished, copy, tmp_path):
    assert "the model of step 2" in run_module("harness", "export", copy, "out", cwd=tmp_path).stdout
    assert contents(tmp_path / "out") == contents(finished / "model")
    shutil.rmtree(copy / "model")
    shutil.rmtree(copy / "checkpoint-2")
    result = run_module("harness", "export", copy, "again", cwd=tmp_path)
    assert (result.returncode, "--step" in result.stdout) == (2, True), result.stdout
    assert "is of step 2" in dense.run(copy, "--evaluate", "eval.jsonl", code=2)


def test_a_run_does_not_continue_from_an_earlier_step_unasked(dense, copy, tmp_path):
    (copy / "checkpoint-3/weights-0.safetensors").unlink()
    assert "checkpoint-3 is damaged" in dense.run(tmp_path / "next", f"train.continue_from={copy}", code=2)


@pytest.mark.parametrize("use", ["--evaluate", pytest.param("--predict", marks=pytest.mark.extended), "model.path"])
def test_a_damaged_model_is_not_used(dense, copy, tmp_path, use):
    zero_a_block(copy / "model/model.safetensors")
    line = [tmp_path / "next", f"model.path={copy}/model"] if use == "model.path" else [copy, use, "eval.jsonl"]
    console = dense.run(*line, code=2)
    assert "model-damaged" in console and "model.safetensors" in console


def test_a_second_prediction_keeps_the_first(dense, copy, tmp_path):
    (copy / "predictions.jsonl").write_text("second")
    (copy / "predictions-1.jsonl").write_text("first")
    questions = write_records(tmp_path / "ask.jsonl", [chat("3 squared?")])
    assert "predictions-2.jsonl" in dense.run(copy, "--predict", questions, "--max-new-tokens", 1)
    assert [(copy / f"predictions-{n}.jsonl").read_text() for n in (1, 2)] == ["first", "second"]
    assert len(predictions_in(copy)) == 1


@pytest.mark.extended
def test_without_shared_storage_the_nodes_learn_from_node_0_whether_the_model_is_there(dense, tmp_path):
    def run_all():
        line = [sys.executable, "-m", "harness.run"]
        results = nodes.run_all(lambda node: [*line, *dense.arguments(tmp_path / f"disk-{node}", [], 1)])
        assert [result.returncode for result in results] == [0, 0], results[0].output
        return [FINISHED in result.output for result in results]

    with LoopbackNodes(2, tmp_path) as nodes:
        assert run_all() == [False, False]
        assert run_all() == [True, True]
        shutil.rmtree(tmp_path / "disk-0/model")
        assert run_all() == [False, False]
    assert (tmp_path / "disk-0/model/model.safetensors").exists()
