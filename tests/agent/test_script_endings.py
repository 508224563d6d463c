"""A script's job is done only when its work is, and a stop is calm only if the script's save went through."""

import json
import sys

import pytest

from tests.rigs.commands import run_module
from tests.rigs.nodes import LoopbackNodes

TRAIN = """
import os, signal, sys, time
steps, end = int(sys.argv[1]), sys.argv[2]

def save(*_):
    time.sleep(600 if end == "slow-save" else 0.2)
    if end == "failing-save":
        raise OSError(28, "No space left on device")
    sys.exit(0)

if end.endswith("save"):
    signal.signal(signal.SIGTERM, save)
for step in range(steps):
    print("step", step, flush=True)
    time.sleep(0.1)
if end == "raise":
    raise ValueError("a bad batch")
open("trained", "w").close()
"""
PYTHON = f"{sys.executable} train.py"


@pytest.fixture
def start(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    with LoopbackNodes(1, tmp_path) as nodes:
        harness = [sys.executable, "-m", "harness.run", "output_dir=run"]
        yield lambda line, *keys: nodes.start(0, [*harness, *keys, "--", "sh", "-c", line])
        assert nodes.pids(0) == []


def failure_in(folder):
    return json.loads((folder / "run/node-0/failure.json").read_text())


@pytest.mark.slow
def test_a_training_that_is_left_in_the_background_is_named_and_never_done(start, tmp_path):
    job = start(f"nohup {PYTHON} 3000 end > log 2>&1 &", "recovery.max_restarts=2").wait(60)
    assert job.returncode == 4 and "restarting (" not in job.output, job.output
    assert "train.py 3000 end" in failure_in(tmp_path)["message"] and "wait $!" in failure_in(tmp_path)["fix"]


@pytest.mark.waits
@pytest.mark.parametrize("prefix", ["", "setsid"])
def test_a_background_process_that_ends_soon_is_waited_for(start, tmp_path, prefix):
    assert start(f"{prefix} {PYTHON} 15 end &").wait(60).returncode == 0
    assert (tmp_path / "trained").exists()


@pytest.mark.waits
def test_the_failure_of_a_background_process_is_the_jobs(start, tmp_path):
    assert start(f"{PYTHON} 2 raise &").wait(60).returncode == 4
    assert "a bad batch" in failure_in(tmp_path)["message"]


@pytest.mark.waits
def test_helpers_that_the_script_ends_and_sleeping_daemons_are_no_fault(start):
    job = start(f"setsid sleep 600 & sleep 600 & first=$!; sleep 600 & {PYTHON} 1 end; kill $first; kill -9 $!").wait(
        60
    )
    assert job.returncode == 0, job.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "shows"),
    [
        (f"exec {PYTHON} 3000 failing-save", "No space left"),
        pytest.param(f"exec {PYTHON} 3000 slow-save", "was killed", marks=pytest.mark.extended),
        (f"{PYTHON} 3000 failing-save; true", "No space left"),
        (f"{PYTHON} 3000 slow-save; true", "train.py 3000 slow-save"),
        pytest.param(f"{PYTHON} 3000 failing-save &", "No space left", marks=pytest.mark.extended),
        (f"{PYTHON} 3000 good-save; true", None),
        (f"exec {PYTHON} 3000 end", None),
    ],
    ids=["fails", "is killed", "fails in a shell", "is killed in a shell", "fails behind &", "works", "there is none"],
)
def test_a_save_during_a_stop(start, tmp_path, line, shows):
    job = start(line, "recovery.stop_timeout=2")
    job.wait_for("step 1")
    job.process.terminate()
    assert job.wait(60).returncode == 143
    explained = run_module("harness", "explain", "run", cwd=tmp_path).stdout
    for text in (job.output, explained):
        assert ("[save-failed]" in text and shows in text) if shows else "error" not in text, text
