"""A full disk, and kills at random moments of background saves, lose no checkpoint and change no loss."""

import contextlib
import json
import re
import subprocess

import pytest

from tests.card.rig import MARKS, figures, train_on_cards
from tests.rigs.commands import read_json_lines

pytestmark = MARKS
KILLS = 3


@contextlib.contextmanager
def memory_disk(folder, size):
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "small", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "-l", folder], check=True)


@pytest.mark.parametrize(
    ("cards", "settings"),
    [pytest.param(2, ["parallel.sharding=2"], marks=pytest.mark.extended), (1, ["train.offload_optimizer=true"])],
    ids=["two-cards", "offload"],
)
def test_saves_survive(dense, tmp_path, cards, settings):
    arguments = [dense.folder / "recipe.yaml", "train.max_steps=14", "train.save_steps=1", *settings]
    arguments += ["train.keep_checkpoints=1", f"recovery.max_restarts={KILLS}"]
    train_on_cards(tmp_path / "calm", arguments, cards=cards)
    one_checkpoint = sum(path.stat().st_size for path in tmp_path.glob("calm/run/checkpoint-14/*"))

    folder, run_dir = tmp_path / "rough", tmp_path / "rough/run"
    with memory_disk(run_dir, int(1.7 * one_checkpoint)):
        train_on_cards(folder, arguments, cards=cards, code=4)
        assert json.loads((run_dir / "node-0/failure.json").read_text())["code"] == "disk-full"
        assert [path.name for path in run_dir.glob("checkpoint-*")] == ["checkpoint-1"]

        subprocess.run(["mount", "-o", "remount,size=64M", run_dir], check=True)
        kills = [f"env.KILL_SEED={cards}", f"env.KILL_BEFORE_ATTEMPT={KILLS}"]
        console = train_on_cards(
            folder, [*arguments, *kills], cards=cards, patches=["killed_at_random_moments_of_saves"]
        )
        assert len(re.findall(r"error \[worker-signal\].*SIGKILL", console)) == KILLS, console
        assert "checkpoint-damaged" not in console

        committed = 0
        for event in read_json_lines(run_dir / "timeline.jsonl"):
            assert event["event"] != "begin" or event["step"] >= committed
            committed = event["step"] if event["event"] == "checkpoint" else committed
        assert figures(run_dir) == figures(tmp_path / "calm/run")
