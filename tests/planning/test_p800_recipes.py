"""The shipped P800 recipes against their models' shapes, and the memory estimate."""

import math

import pytest
from safetensors import safe_open

from harness import planning
from harness.job import Shape
from harness.models.config import published_shape, read_shape
from harness.planning import memory
from harness.recipe.load import load_recipe
from harness.starter.tiny_model import write_tiny_model
from tests.rigs.commands import ROOT

# tp, pp and billions of parameters
RECIPES = {
    "ernie45-0.3b-sft": (1, 1, 0.36),
    "ernie45-21b-sft": (4, 1, 21.8),
    "ernie45-21b-lora": (4, 1, 21.8),
    "ernie45-300b-sft": (8, 14, 300),
    "ernie45-300b-lora": (8, 2, 300),
    "ernie3-base-zh": (1, 1, 0.116),
}


def load(name, *overrides):
    recipe = load_recipe(ROOT / f"recipes/{name}.yaml", list(overrides))
    shape = Shape(device="xpu", nnodes=recipe.cluster.nnodes, nproc_per_node=recipe.cluster.nproc_per_node)
    return recipe, shape, published_shape(recipe.model.path, {})


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_suits_its_model_and_the_card(name):
    recipe, shape, model = load(name)
    assert (recipe.parallel.tp, recipe.parallel.pp, model.parameters / 1e9) == pytest.approx(RECIPES[name], rel=0.01)
    assert recipe.cluster.device == "xpu"
    assert (recipe.network.rdma == "required") == (shape.nnodes > 1)
    (warning,) = planning.check(recipe, shape, installed=False)
    assert "never on a P800" in warning
    assert memory.estimate(recipe, shape, model).fits


@pytest.mark.parametrize("config", [{}, {"moe_k": 2, "tie_word_embeddings": False}])
def test_the_parameter_count_is_that_of_the_weights(tmp_path, config):
    folder = write_tiny_model(tmp_path, hidden_size=16, **config)
    with safe_open(folder / "model.safetensors", "np") as file:
        names = [name for name in file.keys() if "norm" not in name and "bias" not in name]  # noqa: SIM118
        assert read_shape(folder, {}).parameters == sum(math.prod(file.get_slice(name).get_shape()) for name in names)


@pytest.mark.parametrize(("stage", "each"), [(1, (2, 4, 12 / 8)), (2, (2, 4 / 8, 12 / 8)), (3, (2 / 8, 4 / 8, 12 / 8))])
def test_bytes_for_each_parameter_under_sharding(stage, each):
    recipe, shape, model = load("ernie45-0.3b-sft", f"parallel.sharding_stage={stage}")
    needed = memory.estimate(recipe, shape, model)
    assert (needed.weights, needed.gradients, needed.optimizer) == tuple(size * model.parameters for size in each)


@pytest.mark.parametrize(
    ("name", "too_little"),
    [("ernie45-21b-sft", "parallel.tp=1 parallel.sharding=16"), ("ernie45-300b-sft", "cluster.nnodes=2 parallel.pp=2")],
)
def test_a_job_that_does_not_fit_gets_a_warning_with_one_that_does(name, too_little):
    recipe, shape, model = load(name, *too_little.split())
    (warning,) = [warning for warning in planning.check(recipe, shape, installed=False) if "By estimate" in warning]
    suggestion = [word for word in warning.split() if "=" in word]
    recipe, shape, model = load(name, *too_little.split(), *suggestion)
    assert len(planning.check(recipe, shape, installed=False)) == 1
    assert memory.estimate(recipe, shape, model).fits
    assert shape.nproc_per_node % recipe.parallel.tp == 0
