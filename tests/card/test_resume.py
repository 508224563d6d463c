"""On a card, some of AdamW's state lies on the host, and a resume must put it back there."""

import shutil
import subprocess
import sys

import pytest

from tests.card.rig import MARKS, figures, train_on_cards
from tests.rigs import card
from tests.rigs.commands import clean_env
from tests.training.rig import SETTINGS

pytestmark = MARKS

RESTORE_ON_THE_HOST = """
import numpy, paddle
from harness.training.state import assign_without_moving

paddle.set_device("xpu")
for tensor in (paddle.zeros([3]), paddle.to_tensor([0.0] * 3, place=paddle.CPUPlace())):
    assign_without_moving(tensor, numpy.arange(3))
    print(tensor.place, tensor.tolist())
"""


def train_then_repeat_from_step_2(task, folder, settings, cards):
    arguments, run_dir = [task.folder / "recipe.yaml", "train.save_steps=2", *settings], folder / "run"
    train_on_cards(folder, arguments, cards=cards)
    unbroken = figures(run_dir)
    for later in ("checkpoint-4", "model"):
        shutil.rmtree(run_dir / later)
    assert "resuming from checkpoint-2" in train_on_cards(folder, arguments, cards=cards)
    return unbroken, figures(run_dir)


@pytest.mark.parametrize(
    ("model", "cards", "settings"),
    [
        # With one worker fleet has no groups, and the library's MoE layer takes a path of its own.
        pytest.param("moe", 1, [], id="moe"),
        pytest.param("dense", 1, ["train.offload_optimizer=true", "model.dtype=float16"], id="offload-in-float16"),
    ],
)
def test_a_resumed_run_repeats_the_unbroken_one(request, tmp_path, model, cards, settings):
    unbroken, resumed = train_then_repeat_from_step_2(request.getfixturevalue(model), tmp_path, settings, cards)
    assert len(unbroken) == SETTINGS["max_steps"]
    assert resumed == unbroken


def test_restored_state_stays_where_it_was(tmp_path):
    env = clean_env(**card.environment(tmp_path))
    printed = subprocess.check_output([sys.executable, "-c", RESTORE_ON_THE_HOST], env=env, text=True, timeout=120)
    assert printed.splitlines() == ["Place(xpu:0) [0.0, 1.0, 2.0]", "Place(cpu) [0.0, 1.0, 2.0]"]
