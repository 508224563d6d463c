"""What an earlier release stored still opens. `version-N/` is a real run of that format, stopped after step 2 of 4.

Its data is model-written, its paths and host are made neutral, and its logs are left out.
Never rewrite such a folder: when a format changes, add the next one.
"""

import shutil
from pathlib import Path

import pytest

from tests.rigs.commands import read_json_lines, run_module


@pytest.fixture(params=sorted(Path(__file__).parent.glob("version-*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def harness(folder, *arguments):
    result = run_module(*arguments, cwd=folder)
    assert result.returncode == 0, result.stdout
    return result.stdout


def test_it_can_be_looked_at_and_exported(folder):
    assert "2 of 4" in harness(folder, "harness", "status", "run")
    assert "[worker-signal] node 0" in harness(folder, "harness", "explain", "run")
    harness(folder, "harness", "report", "run")
    assert "worker-signal" in (folder / "run/report.html").read_text()
    assert "step 2" in harness(folder, "harness", "export", "run", "out", "--base", "tiny")


@pytest.mark.paddle
def test_it_resumes_to_the_losses_of_its_own_release(folder):
    assert "resuming from checkpoint-2" in harness(folder, "harness.run", "recipe.yaml")
    losses = [
        [row["loss"] for row in read_json_lines(folder / name)] for name in ("run/metrics.jsonl", "expected.jsonl")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_a_newer_format_is_refused_not_misread(folder):
    (folder / "run/run.json").write_text('{"version": 99}')
    for command in (["harness", "status", "run"], ["harness.run", "recipe.yaml"]):
        result = run_module(*command, cwd=folder)
        assert (result.returncode, "newer release" in result.stdout) == (2, True)
