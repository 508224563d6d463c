"""Each shipped P800 recipe's settings on a tiny model: its losses, its export, and the kernels that it asks for."""

import math
import shutil

import pytest
import yaml

from tests.card.kernels import check_kernels
from tests.card.rig import BFLOAT16_TOLERANCE, MARKS, check_against_cpu, train_on_cards
from tests.paddlenlp.rig import needs_paddlenlp, run
from tests.rigs.commands import PADDLENLP_PYTHON, ROOT, run_module
from tests.training.objectives_rig import ObjectiveJob
from tests.training.rig import BATCH, LORA, SETTINGS, WITH_LORA, evaluations_of, steps_of

pytestmark = MARKS
MAIN_RECIPES = ("ernie45-0.3b-sft", "ernie45-300b-sft", "ernie45-21b-dpo", "ernie45-0.3b-pretrain")

DEGREES = ("tp", "pp", "sharding")


def read_shipped(name):
    return yaml.safe_load((ROOT / f"recipes/{name}.yaml").read_text())


def shipped_for(objective):
    names = sorted(path.stem for path in (ROOT / "recipes").glob("ernie45-*.yaml"))
    names = [name for name in names if read_shipped(name)["train"].get("objective", "sft") == objective]
    return [pytest.param(name, marks=[] if name in MAIN_RECIPES else pytest.mark.extended) for name in names]


def shrink(shipped, task):
    """Keep what chooses the code that runs. The model, the data and the numbers become the task's, and degrees 2."""
    model = shipped["model"] | {"path": str(task.folder / "base")}
    if "lora" in model:
        model["lora"] |= LORA
    files = {name: str(task.folder / f"{name}.jsonl") for name in ("train", "eval")}
    train = {key: value for key, value in shipped["train"].items() if key not in ("epochs", "warmup_steps")}
    return {
        "parallel": {key: min(value, 2) if key in DEGREES else value for key, value in shipped["parallel"].items()},
        "model": model,
        "data": {**files, "packing": False, "shuffle": False},
        "train": {**train, **SETTINGS, "global_batch_size": BATCH, "micro_batch_size": 2},
        "recovery": {"max_restarts": 0},
    }


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_shrunk(name, dense, moe, folder):
    """Write `folder/recipe.yaml`, and return its task, its content and its number of cards."""
    shipped = read_shipped(name)
    task = dense if "0.3B" in shipped["model"]["path"] else moe
    recipe = shrink(shipped, task)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return task, recipe, math.prod(recipe["parallel"].get(degree, 1) for degree in DEGREES)


@pytest.mark.parametrize("name", shipped_for("sft"))
def test_ernie_45(name, dense, moe, reference, tmp_path):
    run_dir = tmp_path / "run"
    task, recipe, cards = write_shrunk(name, dense, moe, tmp_path)
    train_on_cards(tmp_path, ["recipe.yaml"], cards=cards)

    if "lora" in recipe["model"]:
        # The reference puts no adapters on experts.
        task.run(tmp_path / "cpu", *WITH_LORA, "cluster.device=cpu")
        check_against_cpu(run_dir, tmp_path / "cpu")
    else:
        reference.check_steps(task, run_dir, tolerance=BFLOAT16_TOLERANCE)
    loaded = reference.ask("evaluate", model=run_dir / "model", data=task.folder / "eval.jsonl")
    assert loaded == pytest.approx(evaluations_of(run_dir)[-1][1], abs=BFLOAT16_TOLERANCE)
    export = run_module("harness", "export", run_dir, "exported", cwd=tmp_path)
    assert export.returncode == 0, export.stdout
    assert files_of(tmp_path / "exported") == files_of(run_dir / "model")
    check_kernels(tmp_path)


@pytest.mark.parametrize("name", shipped_for("pretrain"))
def test_pretraining(name, dense, moe, reference, tmp_path):
    task, _, cards = write_shrunk(name, dense, moe, tmp_path)
    job = ObjectiveJob.pretrain(task, tmp_path)
    train_on_cards(tmp_path, ["recipe.yaml", *job.overrides], cards=cards)
    job.check(reference, tmp_path / "run", tolerance=BFLOAT16_TOLERANCE)
    check_kernels(tmp_path)


@pytest.mark.parametrize("name", shipped_for("dpo"))
def test_dpo(name, dense, moe, reference, tmp_path):
    task, recipe, cards = write_shrunk(name, dense, moe, tmp_path)
    job = ObjectiveJob.dpo(task, tmp_path, **recipe["train"]["dpo"])
    arguments = ["recipe.yaml", *job.overrides, "train.save_steps=2"]
    train_on_cards(tmp_path, arguments, cards=cards)
    job.check(reference, tmp_path / "run", tolerance=BFLOAT16_TOLERANCE, names=("loss", "grad_norm"))
    check_kernels(tmp_path)
    if task is dense:
        # Without its cache, the resume loads the checkpoint late, into the fused buffers of `split_param`.
        unbroken = [(step["loss"], step["grad_norm"]) for step in steps_of(tmp_path / "run")]
        for lost in ("cache", "checkpoint-4", "model"):
            shutil.rmtree(tmp_path / "run" / lost)
        assert "resuming from checkpoint-2" in train_on_cards(tmp_path, arguments, cards=cards)
        assert [(step["loss"], step["grad_norm"]) for step in steps_of(tmp_path / "run")] == unbroken


@needs_paddlenlp
@pytest.mark.extended
def test_ernie_3(tmp_path):
    """The recipe with the demo's model and data. Dropout is on, with the same masks on the CPU and on the card."""
    run("harness", "init", "ernie3-demo", cwd=tmp_path)
    recipe = read_shipped("ernie3-base-zh")
    del recipe["network"], recipe["train"]["epochs"]
    recipe["cluster"] = {"nproc_per_node": 2}
    recipe["model"]["path"] = "./ernie3-demo/model"
    recipe["data"]["max_length"] = 32
    recipe["train"] |= {"max_steps": 20, "global_batch_size": 16, "learning_rate": 2e-3}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    train_on_cards(tmp_path, ["recipe.yaml"], cards=2, python=PADDLENLP_PYTHON)
    run("harness.run", "recipe.yaml", "cluster.device=cpu", "output_dir=cpu", cwd=tmp_path)
    check_against_cpu(tmp_path / "run", tmp_path / "cpu")
    check_kernels(tmp_path)
