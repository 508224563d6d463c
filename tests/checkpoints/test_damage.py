"""Stored files that are not what was written: a job goes back to a sound checkpoint, or refuses and changes nothing."""

import shutil
from pathlib import Path

import pytest

from harness.models.folder import file_digests
from harness.models.tensor_files import read_header
from tests.rigs.commands import read_json_lines, run_module
from tests.training.rig import WITH_LORA, patched, steps_of

pytestmark = [pytest.mark.paddle, pytest.mark.xdist_group("damage")]
FORMAT_1 = Path(__file__).parents[1] / "formats/version-1"


def zero_a_block(path, at=None):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2 if at is None else at)
        file.write(bytes(512))


def results(run_dir):
    files = [run_dir / "metrics.jsonl", *run_dir.glob("checkpoint-*/*")]
    return {path: path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def sound(dense, tmp_path_factory):
    """It has the checkpoints 2, 3 and 4, and has lost its model."""
    folder = tmp_path_factory.mktemp("sound") / "run"
    dense.run(folder, "train.save_steps=1")
    shutil.rmtree(folder / "model")
    return folder


@pytest.fixture
def copy(sound, run_dir):
    return shutil.copytree(sound, run_dir)


@pytest.mark.slow
def test_all_ranks_go_back_past_damage_without_using_up_a_restart(dense, reference, copy):
    zero_a_block(copy / "checkpoint-4/weights-0.safetensors")
    zero_a_block(copy / "checkpoint-3/optimizer-0.safetensors")
    (copy / "run.json").write_bytes(b"")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": null}\n{"step": "3"}\n{"step": 4, "seconds": null}\n')
    console = dense.run(copy, "parallel.tp=2", workers=2)
    for step, name in ((4, "weights"), (3, "optimizer")):
        assert f"checkpoint-damaged: checkpoint-{step} is skipped" in console and f"{name}-0.safetensors has" in console
    assert "error" not in console and "Traceback" not in console
    reference.check(dense, copy)


@pytest.mark.slow
def test_damage_that_only_the_first_step_finds_in_the_last_sound_one_overwrites_nothing(dense, copy):
    zero_a_block(copy / "checkpoint-2/optimizer-0.safetensors")
    for step in (3, 4):
        (copy / f"checkpoint-{step}/checkpoint.json").unlink()
    before = results(copy)
    assert "error: checkpoint-damaged: no checkpoint" in dense.run(copy, "train.eval_steps=2", code=2)
    assert results(copy) == before


@pytest.mark.slow
def test_a_checkpoint_of_format_1_that_cannot_be_loaded_is_refused_not_retried(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "stored")
    zero_a_block(folder / "run/checkpoint-2/weights-0.safetensors", at=8)
    result = run_module("harness.run", "recipe.yaml", cwd=folder)
    assert (result.returncode, result.stdout.count("resuming from")) == (2, 1), result.stdout
    assert "checkpoint-2: weights-0.safetensors is not a safetensors file" in result.stdout


def test_a_run_with_only_incomplete_checkpoints_does_not_start_again(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "stored")
    (folder / "run/checkpoint-2/optimizer-0.safetensors").unlink()
    before = results(folder / "run"), (folder / "run/run.json").read_bytes()
    result = run_module("harness.run", "recipe.yaml", cwd=folder)
    assert (result.returncode, "checkpoint-damaged" in result.stdout) == (2, True), result.stdout
    assert (results(folder / "run"), (folder / "run/run.json").read_bytes()) == before


@pytest.mark.parametrize("content", [None, b"", b'{"vers'])
def test_format_1_cannot_replace_a_lost_run_json_and_says_so(tmp_path, content):
    folder = shutil.copytree(FORMAT_1, tmp_path / "stored")
    (folder / "run/run.json").unlink() if content is None else (folder / "run/run.json").write_bytes(content)
    result = run_module("harness.run", "recipe.yaml", cwd=folder)
    assert (result.returncode, "do not say which run" in result.stdout) == (2, True), result.stdout


@pytest.mark.slow
def test_a_lost_run_json_still_keeps_another_run_out(dense, copy):
    (copy / "run.json").unlink()
    assert "train.seed was 7, and is now 8" in dense.run(copy, "train.seed=8", code=2)
    assert "4 of 4" in run_module("harness", "status", copy, cwd=copy).stdout


@pytest.mark.slow
def test_export_passes_over_damage_with_a_warning_and_cleans_up_after_a_killed_one(copy, tmp_path):
    zero_a_block(copy / "checkpoint-4/weights-0.safetensors")
    for name in (".out.partial", ".out.a1b2c3_d.partial", ".outer.a1b2c3_d.partial"):
        (tmp_path / name / "new").mkdir(parents=True)
    asked = run_module("harness", "export", copy, "out", "--step", 4, cwd=tmp_path)
    assert (asked.returncode, "wrong checksum" in asked.stdout, (tmp_path / "out").exists()) == (2, True, False)
    newest = run_module("harness", "export", copy, "out", cwd=tmp_path).stdout
    assert "warning: checkpoint-damaged: checkpoint-4" in newest and "the model of step 3" in newest
    assert [path.name for path in tmp_path.glob(".*")] == [".outer.a1b2c3_d.partial"]


@pytest.mark.slow
def test_a_lora_run_refuses_a_base_that_has_changed(wide, run_dir, tmp_path):
    base = shutil.copytree(wide.folder / "base", tmp_path / "base")
    weights, settings = base / "model.safetensors", [f"model.path={base}", *WITH_LORA]
    wide.run(run_dir, *settings, *patched("sigterm_in_step_2"), code=143)
    before, original, sampled = results(run_dir), weights.read_bytes(), file_digests(base)

    def check_refusals(path):
        exported = run_module("harness", "export", run_dir, tmp_path / "out", cwd=tmp_path)
        assert (exported.returncode, f"{path} has changed" in exported.stdout) == (2, True), exported.stdout
        assert f"{path} has changed" in wide.run(run_dir, *settings, code=2)
        assert results(run_dir) == before

    zero_a_block(weights, at=read_header(weights)[0]["model.embed_tokens.weight"].offset_bytes + 8192)
    assert file_digests(base) == sampled, "only the tensors' checksums can see this change"
    check_refusals(weights)
    weights.write_bytes(original)
    (base / "chat_template.jinja").write_text("{{ messages }}")
    check_refusals(base / "chat_template.jinja")
    (base / "chat_template.jinja").unlink()
    wide.run(run_dir, *settings)
    assert len(steps_of(run_dir)) == 4 == read_json_lines(run_dir / "metrics.jsonl")[-1]["step"]
