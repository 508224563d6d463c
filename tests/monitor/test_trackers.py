"""`train.log_to` with the real SwanLab and W&B. They are offline, and in a namespace that has no way out."""

import json
import re
import sys

import psutil
import pytest

from harness.monitor.trackers import Tracker, follow
from harness.planning import installation
from harness.recipe.load import load_recipe
from netprobe.support.errors import InputError
from tests.deploy.programs import losses, steps_made, write_demo
from tests.rigs.commands import ROOT, wait_until
from tests.rigs.pods import Pods

OFFLINE = {"WANDB_MODE": "offline", "SWANLAB_MODE": "offline"}
ALONE = ["parallel.tp=1", "parallel.pp=1", "train.sample_prompts=[]"]


def wandb_losses(path):
    from wandb.proto import wandb_internal_pb2

    found, content = {}, path.read_bytes()
    blocks = [content[start : start + 2**15] for start in range(0, len(content), 2**15)]
    pending, blocks[0] = b"", blocks[0][7:]  # LevelDB's log format, after the file's header
    for block in blocks:
        while len(block) >= 7:
            size, is_last = int.from_bytes(block[4:6], "little"), block[6] in (1, 4)
            pending, block = pending + block[7 : 7 + size], block[7 + size :]
            if is_last:
                history, pending = wandb_internal_pb2.Record.FromString(pending).history, b""
                values = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item}
                found |= {values["_step"]: values["train/loss"]} if "train/loss" in values else {}
    return found


@pytest.mark.paddle
@pytest.mark.pods
@pytest.mark.slow
def test_one_job_is_one_run_through_a_restart_and_a_second_start(tmp_path):
    write_demo(tmp_path)
    run_dir, settings = tmp_path / "runs/demo", ["train.log_to=[wandb, swanlab, tensorboard]", "train.max_steps=150"]
    command = [sys.executable, "-m", "harness.run", "demo.yaml", *ALONE, *settings, "train.save_steps=20"]
    with Pods(1, tmp_path) as pods:
        agent = pods.start(0, command, OFFLINE | {"HOME": tmp_path})
        wait_until(lambda: steps_made(run_dir) > 25, "some steps", 240)
        workers = psutil.Process(agent.process.pid).children(recursive=True)
        next(each for each in workers if "harness.training" in each.cmdline()).kill()
        agent.wait_for("resuming from")
        killed_at = steps_made(run_dir)
        wait_until(lambda: steps_made(run_dir) > killed_at + 5, "more steps", 240)
        agent.process.terminate()
        assert agent.wait().returncode == 143, agent.output
        again = pods.start(0, command, OFFLINE | {"HOME": tmp_path}).wait()
        assert again.returncode == 0 and "train.log_to" not in agent.output + again.output, agent.output + again.output
        assert pods.pids(0) == []

    for tracker in ("wandb", "swanlab"):  # a folder for each start of the command, and one id
        run_id = json.loads((run_dir / tracker / "run-id.json").read_text())["id"]
        starts = (run_dir / tracker).rglob("*run-*_*")  # run-DATE_TIME-ID, which holds a file run-ID
        assert [path.name.endswith(run_id) for path in starts] == [True, True]
    [to_sync] = run_dir.glob("wandb/offline-run-*/*.wandb")
    assert list(wandb_losses(to_sync).items()) == list(enumerate(losses(run_dir), 1))
    assert all(b"train/loss" in path.read_bytes() for path in run_dir.glob("swanlab/run-2*/*.swanlab"))
    assert len(list(run_dir.glob("swanlab/run-2*/*.swanlab"))) == 2 and list(run_dir.glob("tensorboard/events.*"))


@pytest.mark.paddle
@pytest.mark.pods
@pytest.mark.slow
def test_a_tracker_that_fails_is_a_warning(tmp_path):
    write_demo(tmp_path)
    command = [sys.executable, "-m", "harness.run", "demo.yaml", *ALONE, "train.log_to=wandb", "train.max_steps=2"]
    with Pods(1, tmp_path) as pods:
        [result] = pods.run_all(command, {"HOME": tmp_path})
    assert result.returncode == 0 and re.search("wandb has failed.*(API key|login)", result.output), result.output


def test_a_step_that_a_restart_repeats_is_logged_once():
    logged = []
    rows = [{"step": 1, "loss": 3}, {"step": 2, "loss": 2}, {"step": 2, "loss": 2}, {"step": 2, "eval_loss": 1}]
    lines = [json.dumps(line) for line in (*({"figures": row} for row in rows), {"exit_code": 143})]
    assert follow(Tracker(lambda figures, step: logged.append((step, figures)), print), lines) == 143
    assert logged == [(1, {"train/loss": 3}), (2, {"train/loss": 2}), (2, {"eval/loss": 1})]


@pytest.mark.parametrize(("new", "expected"), [([{"step": 2, "loss": 2}, {"step": 3, "loss": 0}], 0), ([], 9)])
def test_recorded_steps_come_first_unless_the_resume_has_undone_them(new, expected):
    logged, past = [], [{"step": step, "loss": loss} for step, loss in enumerate([3, 2, 9], 1)]
    tracker = Tracker(lambda figures, step: logged.append((step, figures["train/loss"])), print, past)
    assert follow(tracker, [json.dumps({"figures": row}) for row in new]) == 4
    assert logged == [(1, 3), (2, 2), (3, expected)]


def test_a_missing_tracker_is_named_with_the_line_that_installs_it(monkeypatch):
    train = load_recipe(ROOT / "recipes/demo.yaml", ["train.log_to=[visualdl, swanlab]"]).train
    monkeypatch.setattr(installation, "_version", lambda name: None)
    with pytest.raises(InputError, match="pip install swanlab"):
        installation.check_loggers(train.trainer_logs + train.trackers)
