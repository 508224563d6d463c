"""The memory plan against the peak that the stand-in card counts."""

import pytest

from harness.models.config import read_shape
from harness.planning import memory
from harness.protocol.job import Shape
from harness.recipe.load import load_recipe
from tests.card.rig import MARKS, counted, train_on_cards
from tests.data.rig import chat, write_records
from tests.training.rig import Task

pytestmark = MARKS
OFFLOAD = "train.offload_optimizer=true"


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """Many weights, and few tokens."""
    folder = tmp_path_factory.mktemp("heavy")
    sizes = {"num_hidden_layers": 8, "hidden_size": 256, "intermediate_size": 512}
    task = Task.write(folder, **sizes, initializer_range=0.02)
    write_records(folder / "train.jsonl", [chat(f"{number}?", f"{number}!") for number in range(4)])
    return task


def peak_and_plan(task, folder, cards, settings, patches=()):
    settings = ["data.eval=null", "train.max_steps=2", "train.recompute=true", *settings]
    settings += [f"train.global_batch_size={cards}", "train.micro_batch_size=1"]
    path = task.folder / "recipe.yaml"
    train_on_cards(folder, [path, *settings], cards=cards, patches=["counting_on_the_card", *patches])
    shape = Shape(device="xpu", nnodes=1, nproc_per_node=cards)
    plan = memory.estimate(load_recipe(path, settings), shape, read_shape(task.folder / "base", {}))
    return max(counted(folder, "peak", 2)), plan


def peak_over_plan(*job):
    peak, plan = peak_and_plan(*job)
    ratio = peak / (plan.weights + plan.gradients + plan.optimizer)
    print(f"the peak is {ratio:.3f} times the plan's weights, gradients and optimizer")
    return ratio


@pytest.mark.parametrize(
    ("cards", "settings"),
    [(1, []), (1, [OFFLOAD]), (2, ["parallel.sharding=2"])],
    ids=["one card", "offload", "sharding"],
)
def test_the_plan_is_within_a_tenth_of_the_peak(heavy, tmp_path, cards, settings):
    assert peak_over_plan(heavy, tmp_path, cards, settings) == pytest.approx(1, abs=0.09)


@pytest.mark.extended
def test_without_its_guard_offload_keeps_all_master_weights_on_the_card(heavy, tmp_path):
    assert peak_over_plan(heavy, tmp_path, 1, [OFFLOAD], ["master_weights_stay_on_the_card"]) > 1.4


def test_logits_in_parts_take_what_the_plan_counts(tmp_path):
    task = Task.write(tmp_path / "task", num_hidden_layers=1, hidden_size=16, vocab_size=8192)
    write_records(task.folder / "train.jsonl", [chat("?", "0123456789" * 100)])
    settings = ["data.max_length=1024", "model.config.loss_subbatch_sequence_length=256"]
    peak, plan = peak_and_plan(task, tmp_path, 1, settings)
    print(f"the peak is {peak / (plan.total - plan.reserve):.3f} times the plan")
    assert peak == pytest.approx(plan.total - plan.reserve, rel=0.25)
