"""What an earlier release stored still opens. `version-N/` is a real run of that format, stopped after step 2 of 4.

Its data is model-written, its paths and host are made neutral, and its logs are left out.
Never rewrite such a folder: when a format changes, add the next one.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from harness.checkpoints.folder import Manifest
from harness.checkpoints.origin import known_state
from harness.planning.same_run import model_identity
from harness.recipe.training import Model
from harness.runfolder.migrations import FORMAT
from harness.runfolder.paths import RunFolder
from harness.runfolder.state import read_state
from netprobe.support.digests import file_digest
from tests.data.rig import write_records
from tests.rigs.commands import read_json_lines, run_module

NOTICE = "An earlier release began this run"


@pytest.fixture(params=sorted(Path(__file__).parent.glob("version-*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def harness(folder, *arguments):
    result = run_module(*arguments, cwd=folder)
    assert result.returncode == 0, result.stdout
    return result.stdout


def stored(tmp_path, version):
    return shutil.copytree(Path(__file__).parent / f"version-{version}", tmp_path / "stored")


def dry_run(folder, *overrides):
    return harness(folder, "harness.run", "recipe.yaml", "--dry-run", *overrides)


def test_it_can_be_looked_at_and_exported(folder):
    assert "2 of 4" in harness(folder, "harness", "status", "run")
    assert "[worker-signal] node 0" in harness(folder, "harness", "explain", "run")
    harness(folder, "harness", "report", "run")
    assert "worker-signal" in (folder / "run/report.html").read_text()
    assert "step 2" in harness(folder, "harness", "export", "run", "out", "--base", "tiny")


def column(folder, name, key):
    return [row[key] for row in read_json_lines(folder / name)]


def rewrite_state(folder, **identity):
    state = json.loads((folder / "run/run.json").read_text())
    state["identity"] |= {key.replace("_", ".", 1): value for key, value in identity.items()}
    (folder / "run/run.json").write_text(json.dumps(state))


@pytest.mark.paddle
def test_it_resumes_to_the_losses_of_its_own_release(folder):
    if json.loads((folder / "run/run.json").read_text())["version"] == 1:
        # Format 1 added no EOS to replies. With a tokenizer that names none, its data reads the same today.
        settings = folder / "tiny/tokenizer_config.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"eos_token": None}))
        rewrite_state(folder, model_path=model_identity(Model(path=str(folder / "tiny"))))
    assert "resuming from checkpoint-2" in harness(folder, "harness.run", "recipe.yaml")
    losses = [column(folder, name, "loss") for name in ("run/metrics.jsonl", "expected.jsonl")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert read_state(RunFolder(folder / "run")).version == Manifest.read(folder / "run/checkpoint-4").version == FORMAT


@pytest.mark.paddle
@pytest.mark.slow
def test_format_1_goes_on_with_todays_tokens_and_says_so_once(tmp_path):
    folder = stored(tmp_path, 1)
    assert harness(folder, "harness.run", "recipe.yaml").count(NOTICE) == 1
    assert column(folder, "run/metrics.jsonl", "tokens") == [50, 50, 52, 52]
    assert NOTICE not in dry_run(folder)
    (folder / "run/run.json").unlink()
    assert known_state(RunFolder(folder / "run")).began_in_format == 1


@pytest.mark.parametrize(("version", "notices"), [(1, 1), (2, 0), (3, 0)])
def test_the_notice_comes_only_where_the_data_may_read_differently(tmp_path, version, notices):
    assert dry_run(stored(tmp_path, version)).count(NOTICE) == notices


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_that_truncated_by_the_old_default_goes_on_so_and_a_new_one_does_not(tmp_path, version):
    folder = stored(tmp_path, version)
    rewrite_state(folder, data_max_length="25")
    assert "truncated to 25 tokens" in dry_run(folder, "data.max_length=25")
    new = run_module("harness.run", "recipe.yaml", "--dry-run", "data.max_length=25", "output_dir=new", cwd=folder)
    assert (new.returncode, "data.too_long: skip" in new.stdout) == (2, True), new.stdout


def test_a_run_that_continues_a_stored_one_has_the_same_data(folder):
    plan = dry_run(folder, "output_dir=new", "train.continue_from=run")
    assert "the data is the same" in plan


def test_the_line_that_a_new_refusal_asks_for_does_not_make_another_run(tmp_path):
    folder = stored(tmp_path, 2)
    write_records(folder / "data.jsonl", [{"instruction": "Sum up.", "article": "It rained all day.", "output": "Wet"}])
    rewrite_state(folder, data_train=f"content {file_digest(folder / 'data.jsonl')}")
    refused = run_module("harness.run", "recipe.yaml", "--dry-run", cwd=folder)
    assert (refused.returncode, "data.columns: {context: article}" in refused.stdout) == (2, True), refused.stdout
    assert NOTICE in dry_run(folder, "data.columns.context=article")
    state = read_state(RunFolder(folder / "run"))
    mapped = state.identity | {"data.columns": '{"context": "article"}'}
    assert not state.is_run(mapped | {"train.seed": "1"})
    assert not replace(state, state="finished").is_run(mapped) and not replace(state, version=FORMAT).is_run(mapped)


def test_a_newer_format_is_refused_not_misread(folder):
    (folder / "run/run.json").write_text('{"version": 99}')
    for command in (["harness", "status", "run"], ["harness.run", "recipe.yaml"]):
        result = run_module(*command, cwd=folder)
        assert (result.returncode, "newer release" in result.stdout) == (2, True)
