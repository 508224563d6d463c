"""What the families refuse, before any node joins."""

import json

import pytest

from harness.models.config import read_shape
from harness.models.families import FAMILIES
from harness.protocol.job import Shape
from harness.recipe.schema import Recipe
from netprobe.support.errors import InputError
from tests.rigs.commands import ROOT

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def check(folder, config, overrides=None):
    (folder / "config.json").write_text(json.dumps(SIZES | config))
    recipe = Recipe(model={"path": str(folder), "config": overrides or {}})
    model = read_shape(folder, recipe.model.config)
    return model.family.check(recipe, Shape(device="cpu", nnodes=1, nproc_per_node=1), model.config)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "setting",
    [
        {"use_sliding_window": True},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "longrope"}},
        {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"attention_dropout": 0.1},
        {"hidden_act": "gelu"},
        {"dual_chunk_attention_config": {"chunk_size": 262144}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, model_type, setting):
    (key,) = setting
    with pytest.raises(InputError, match=f"{key} in config.json: .*implemented"):
        check(tmp_path, {"model_type": model_type} | setting)
    with pytest.raises(InputError, match=f"model.config.{key}: .*implemented"):
        check(tmp_path, {"model_type": model_type}, setting)


def test_a_window_that_is_not_used_is_no_fault(tmp_path):
    """Qwen2.5 is published like this."""
    config = {"model_type": "qwen2", "use_sliding_window": False, "sliding_window": 131072, "rope_scaling": None}
    assert check(tmp_path, config | {"attention_dropout": 0.0}) == []


def test_another_architecture_is_refused_with_those_that_train(tmp_path):
    with pytest.raises(InputError, match=r"'qwen3_moe'.*Qwen3 \(qwen3\).*`command`"):
        check(tmp_path, {"model_type": "qwen3_moe"})


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_has_its_module_for_training(name):
    assert FAMILIES[name].name == name
    assert (ROOT / f"harness/training/families/{name}.py").exists()
