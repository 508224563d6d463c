"""`python -m harness convert`. The configs are model-written, with the keys of the two tools' published ones."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from harness.convert.recipe_text import convert
from harness.recipe.load import load_recipe
from netprobe.support.errors import InputError
from tests.deploy.programs import generate, losses, write_demo
from tests.rigs.commands import clean_env, run_module

ERNIEKIT = {
    "model_name_or_path": "baidu/ERNIE-4.5-21B-A3B-Paddle",
    "train_dataset_path": "./train.jsonl",
    "train_dataset_prob": "1.0",
    "eval_dataset_path": "./eval.jsonl",
    "do_eval": True,
    "fine_tuning": "Full",
    "batch_size": 2,
    "gradient_accumulation_steps": 3,
    "tensor_parallel_degree": 4,
    "pipeline_parallel_degree": 1,
    "sharding_parallel_degree": 1,
    "sharding": "stage1",
    "sequence_parallel": True,
    "learning_rate": "3e-5",
    "lr_scheduler_type": "cosine",
    "min_lr": 1e-6,
    "max_steps": 70,
    "compute_type": "bf16",
    "fuse_rope": True,
    "layerwise_lr_decay_bound": 1.0,
}
PADDLEFORMERS = {
    "model_name_or_path": "baidu/ERNIE-4.5-0.3B-PT",
    "train_dataset_path": "train.jsonl",
    "fine_tuning": "lora",
    "lora": True,
    "lora_rank": 16,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 4,
    "max_steps": -1,
    "num_train_epochs": 3,
    "sharding": "stage2",
    "recompute_granularity": "full",
    "bf16": True,
    "device": "xpu",
}


@pytest.fixture
def converted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(config, *overrides):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        result = convert(tmp_path / "config.yaml", overrides)
        (tmp_path / "recipe.yaml").write_text(result.text)
        return load_recipe(tmp_path / "recipe.yaml"), "\n".join(result.notes)

    return run


def test_an_erniekit_config_keeps_its_layout_schedule_and_batch(converted):
    recipe, notes = converted(ERNIEKIT)
    train = recipe.train
    assert (recipe.parallel.tp, recipe.parallel.sequence_parallel, recipe.model.lora) == (4, True, None)
    assert (train.global_batch_size, train.micro_batch_size, train.max_steps) == (6, 2, 70)
    assert (train.learning_rate, train.min_learning_rate, train.lr_schedule) == (3e-5, 1e-6, "cosine")
    assert (recipe.data.packing, recipe.data.max_length, len(recipe.data.eval)) == (True, 4096, 1)
    assert "It depends on the number of cards" in notes and "not carried" not in notes


@pytest.mark.parametrize(
    ("config", "cluster", "batch", "sharding"),
    [
        (ERNIEKIT, ["cluster.nnodes=2"], 24, 1),
        (ERNIEKIT | {"sharding_parallel_degree": 2}, ["cluster.hosts=a,b,c", "cluster.spares=1"], 24, 2),
        (ERNIEKIT | {"offload_optim": True}, ["cluster.nnodes=2"], 24, 4),
        (PADDLEFORMERS, ["cluster.nproc_per_node=4"], 16, 4),
        (PADDLEFORMERS | {"pipeline_model_parallel_size": 2, "sharding": "stage1"}, ["cluster.nnodes=1"], 16, 4),
    ],
)
def test_the_global_batch_is_the_other_tool_s_on_the_same_cards(converted, config, cluster, batch, sharding):
    recipe, notes = converted(config, *cluster)
    assert (recipe.train.global_batch_size, recipe.parallel.sharding) == (batch, sharding)
    assert "depends" not in notes and "change the recipe" not in notes


def test_a_layout_beyond_one_node_gets_its_nodes(converted):
    cluster = converted(ERNIEKIT | {"pipeline_parallel_degree": 4})[0].cluster
    assert (cluster.nnodes, cluster.nproc_per_node) == (2, 8)


@pytest.mark.paddle
@pytest.mark.slow
def test_absent_keys_get_the_defaults_of_the_installed_paddleformers(converted):
    script = """
import dataclasses, json
from paddleformers.cli.hparams import DataArguments, FinetuningArguments, ModelArguments
fields = [f for kind in (DataArguments, FinetuningArguments, ModelArguments) for f in dataclasses.fields(kind)]
print(json.dumps({f.name: f.default for f in fields if isinstance(f.default, (int, float, str))}))
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=clean_env(), text=True, timeout=300)
    defaults = json.loads(output.splitlines()[-1])
    bare = {"model_name_or_path": "a/b", "train_dataset_path": "t.jsonl", "stage": "DPO", "template": "ernie"}
    implicit, explicit = converted(bare, "cluster.nnodes=1")[0], converted(defaults | bare, "cluster.nnodes=1")[0]
    for section in ("model", "data", "parallel"):
        assert getattr(implicit, section) == getattr(explicit, section)
    assert implicit.train.model_dump(exclude={"log_to"}) == explicit.train.model_dump(exclude={"log_to"})


@pytest.mark.parametrize(
    ("keys", "dpo"),
    [
        ({"beta": 0.3, "sft_loss_ratio": 0.2}, {"loss": "sigmoid", "beta": 0.3, "sft_weight": 0.2}),
        ({"loss_type": "simpo", "simpo_gamma": 1}, {"loss": "simpo", "simpo_gamma": 1}),
        ({"loss_type": "orpo", "beta": 0.3, "pref_loss_ratio": 0.25}, {"loss": "orpo", "beta": 0.25, "sft_weight": 0}),
    ],
)
def test_dpo(converted, keys, dpo):
    train = converted(PADDLEFORMERS | {"stage": "DPO"} | keys)[0].train
    assert train.objective == "dpo" and train.dpo.model_dump(include=set(dpo)) == dpo


def test_probabilities_become_weights_that_give_each_file_the_same_share(converted, tmp_path):
    config = ERNIEKIT | {"train_dataset_path": "a.jsonl, b.jsonl", "train_dataset_prob": "0.5,0.5"}
    assert "a.jsonl is not here" in converted(config)[1]
    (tmp_path / "a.jsonl").write_text("{}\n" * 10)
    (tmp_path / "b.jsonl").write_text("{}\n\n" * 40)
    assert [file.weight for file in converted(config)[0].data.train] == [2.5, 0.625]
    assert [file.weight for file in converted(config | {"mix_strategy": "concat"})[0].data.train] == [1, 1]


@pytest.mark.parametrize(
    "key",
    [
        {"layerwise_lr_decay_bound": 0.5},
        {"rslora": True},
        {"offset_alpha": 1.0},
        {"lr_scheduler_type": "polynomial"},
        {"compute_type": "wint8"},
        {"save_strategy": "epoch"},
        {"device": "gpu"},
        {"download_hub": "elsewhere"},
        {"attn_impl": "ring"},
        {"a_key_of_next_year": {"nested": [1]}},
    ],
    ids=lambda key: next(iter(key)),
)
def test_what_is_not_carried_over_is_named_with_its_line(converted, key):
    assert re.search(rf"config.yaml:[0-9]+: {next(iter(key))}: .*not carried over", converted(ERNIEKIT | key)[1])


@pytest.mark.parametrize("config", [ERNIEKIT, PADDLEFORMERS], ids=["erniekit", "paddleformers"])
def test_no_number_is_dropped_in_silence(converted, config):
    recipe, notes = converted(config, "cluster.nnodes=4")
    for key in (key for key, value in config.items() if type(value) in (int, float) and value > 0):
        other, other_notes = converted(config | {key: config[key] * 2}, "cluster.nnodes=4")
        assert other != recipe or (key in other_notes and other_notes != notes), key


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stage": "VL-SFT"}, r"config.yaml:[0-9]+: stage: only SFT and DPO"),
        ({"stage": "DPO", "loss_type": "kto_pair"}, "loss_type: kto_pair is not built in"),
        ({"batch_size": "two"}, r"config.yaml:1: batch_size: should be a whole number"),
        ({"train_dataset_prob": "0.5,0.5"}, "should be 1 numbers"),
        ({"train_dataset_path": None}, "train_dataset_path: is required"),
        ({"model_name_or_path": None, "model": {"path": "a"}}, "a recipe already"),
        ({"adam_beta1": 2}, "train.adam_beta1: should be less than 1"),
    ],
)
def test_what_cannot_become_a_recipe_is_refused(converted, keys, message):
    with pytest.raises(InputError, match=message):
        converted(ERNIEKIT | keys)


@pytest.mark.paddle
@pytest.mark.slow
def test_a_converted_config_trains(tmp_path):
    write_demo(tmp_path)
    own = {"model_name_or_path": "./demo/model", "output_dir": "./out", "tensor_parallel_degree": 2, "max_steps": 8}
    own |= {"train_dataset_path": "./demo/train.jsonl", "eval_dataset_path": "./demo/eval.jsonl", "max_seq_len": 128}
    (tmp_path / "sft.yaml").write_text(yaml.safe_dump(ERNIEKIT | own | {"learning_rate": 0.003}))
    assert "harness convert sft.yaml" in run_module("harness.run", "sft.yaml", cwd=tmp_path).stdout
    done = generate("convert", "sft.yaml", cwd=tmp_path)
    assert done.returncode == 0 and "fuse_rope" in done.stderr
    (tmp_path / "recipe.yaml").write_text(done.stdout)
    result = run_module("harness.run", "recipe.yaml", cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert len(trained := losses(tmp_path / "out")) == 8 and trained[-1] < trained[0] - 0.3
