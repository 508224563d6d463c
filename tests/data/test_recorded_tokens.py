"""A job trains only on the tokens that it prepared, which are those of all nodes and of the run so far."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness.checkpoints.folder import Manifest
from harness.data.batches import TrainingBatches
from harness.planning import identity
from netprobe.support.errors import InputError
from tests.data.rig import chat, prepared_job, write_recipe, write_records
from tests.rigs.nodes import LoopbackNodes
from tests.training.objectives_rig import write_pairs
from tests.training.rig import Task, patched, steps_of

PAIRS = {"train": {"objective": "dpo", "global_batch_size": 4}, "data": {"packing": False}}


def seen(batches):
    sequences = batches.sequences(1)
    return [([each.tolist() for each in s.examples], s.reply_tokens, s.members, s.forks) for s in sequences]


@pytest.mark.parametrize("damage", ["zeros", "a bit", "cut"])
def test_damage_to_any_file_of_an_open_cache_is_found_and_the_next_preparation_repairs_it(tmp_path, chat_model, damage):
    write_pairs(tmp_path / "train.jsonl", 4, seed=1)
    job = prepared_job(tmp_path, chat_model, **PAIRS)
    sound = seen(TrainingBatches(job))
    paths = [path for path in (tmp_path / "run/cache").glob("*/*") if path.suffix != ".json"]
    assert {"tokens", "ends", "targets", "forks", "members"} <= {path.name for path in paths}
    for path in paths:
        batches, content = TrainingBatches(job), path.read_bytes()
        assert seen(batches) == sound
        with path.open("r+b") as file:
            if damage == "cut":
                file.truncate(0)
            else:
                file.write(bytes(len(content)) if damage == "zeros" else bytes([content[0] ^ 1]))
        with pytest.raises(InputError, match="cache is damaged"):
            seen(batches)
        assert seen(TrainingBatches(prepared_job(tmp_path, chat_model, **PAIRS))) == sound


def test_a_changed_summary_or_a_removed_folder_is_found(tmp_path, chat_model):
    write_pairs(tmp_path / "train.jsonl", 4, seed=1)
    job = prepared_job(tmp_path, chat_model, **PAIRS)
    batches, summary = TrainingBatches(job), Path(job.prepared.train, "summary.json")
    summary.write_text(summary.read_text().replace('"sequences": 4', '"sequences": 3'))
    with pytest.raises(InputError, match="cache is damaged"):
        TrainingBatches(job)
    shutil.rmtree(tmp_path / "run/cache")
    with pytest.raises(InputError, match="cache is damaged"):
        seen(batches)


@pytest.mark.slow
@pytest.mark.paddle
def test_a_job_whose_cache_is_zeroed_restarts_and_rebuilds_it(tmp_path):
    task, run_dir = Task.write(tmp_path), tmp_path / "run"
    one_batch = ["train.global_batch_size=20", "train.learning_rate=1e-9", "train.min_learning_rate=0"]
    console = task.run(run_dir, *one_batch, *patched("cache_zeroed_after_step_2"), "recovery.max_restarts=1")
    assert "[cache-damaged]" in console
    losses = [step["loss"] for step in steps_of(run_dir)]
    assert losses == pytest.approx([losses[0]] * 4, abs=1e-4)


@pytest.mark.parametrize(("changed", "refusal"), [("tokens", "other tokens"), ("model", "is not the model")])
def test_a_resume_checks_what_the_run_has_recorded(tmp_path, chat_model, changed, refusal):
    write_records(tmp_path / "train.jsonl", [chat("a", "b")])
    job, checkpoint = prepared_job(tmp_path, chat_model), tmp_path / "run/checkpoint-1"
    checkpoint.mkdir()

    def record(**changes):
        inputs, layout = replace(job.prepared.inputs, **changes), {"nnodes": 1, "nproc_per_node": 1}
        Manifest(1, "id", layout, False, [], "paddleformers", identity=identity(job.recipe), inputs=inputs).write(
            checkpoint
        )

    record()
    shutil.rmtree(tmp_path / "run/cache")
    assert prepared_job(tmp_path, chat_model).prepared.inputs == job.prepared.inputs
    record(**{changed: "another"})
    with pytest.raises(InputError, match=refusal):
        prepared_job(tmp_path, chat_model)


@pytest.mark.waits
def test_nodes_whose_tokens_differ_do_not_start(tmp_path, chat_model):
    """The preflight does not compare the files of `data.eval`."""
    for name in ("train", "eval-0", "eval-1"):
        write_records(tmp_path / f"{name}.jsonl", [chat("a", name)])
    line = [sys.executable, "-m", "harness.run", write_recipe(tmp_path, chat_model)]
    with LoopbackNodes(2, tmp_path) as nodes:
        results = nodes.run_all(lambda node: [*line, f"data.eval=eval-{node}.jsonl"])
    for result in results:
        assert result.returncode == 2 and "node 1 has other tokens to evaluate on" in result.output, result.output
    assert not list(tmp_path.glob("run/*/worker-*.log"))
