"""`python -m harness status` on a running job whose metrics are not as they should be."""

import json

import pytest

from tests.report.runs import write_lines, write_run
from tests.rigs.commands import run_module

GOOD = {"step": 10, "loss": 1.5, "tokens": 100, "seconds": 2}


@pytest.fixture
def running(tmp_path):
    state = write_run(tmp_path, steps=50, exit_code=None) / "run.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"state": "running"}))
    return tmp_path


def status_of(folder):
    result = run_module("harness", "status", folder, cwd=folder)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.parametrize("seconds", [float("nan"), float("inf"), "2", None])
def test_a_step_without_a_time_is_passed_over(seconds, running):
    write_lines(running / "metrics.jsonl", [GOOD, GOOD | {"step": 11, "seconds": seconds}])
    status = status_of(running)
    assert "10 of 50" in status
    assert "50 tokens/s, 2.00 s a step, 0:01:20 to go" in status


def test_metrics_that_cannot_be_read_are_named(running):
    (running / "metrics.jsonl").unlink()
    (running / "metrics.jsonl").symlink_to("/proc/self/mem")  # a file that even root cannot read from its start
    assert "metrics.jsonl: Input/output error" in status_of(running)
