"""Each shipped P800 recipe's settings on a tiny model: its losses, saves, resume, export and kernels.

A launch of four ranks is what costs the time. So each layout has two, and one test asks all questions of them.
"""

import math
import shutil

import pytest
import yaml

from tests.card.kernels import check_kernels
from tests.card.rig import BFLOAT16_TOLERANCE, MARKS, check_against_cpu, counted, figures, train_on_cards
from tests.paddlenlp.rig import needs_paddlenlp, run
from tests.rigs.commands import PADDLENLP_PYTHON, ROOT, run_module
from tests.training.objectives_rig import PIECE_LENGTH, ObjectiveJob
from tests.training.rig import BATCH, LORA, SETTINGS, evaluations_of

pytestmark = MARKS
MAIN_LAYOUTS = (
    "ernie45-0.3b-sft",
    "ernie45-21b-sft+offload",
    "ernie45-21b-dpo",
    "ernie45-21b-lora-128k",
    "ernie45-21b-sft-32k",
    "qwen3-8b-sft",
)
TINY_MODELS = {"4.5-0.3B": "dense", "ERNIE-4.5": "moe", "Qwen2": "qwen2", "Qwen3": "qwen3"}
DEGREES = ("tp", "pp", "sharding")
LONG = 32768


def read_shipped(name):
    return yaml.safe_load((ROOT / f"recipes/{name}.yaml").read_text())


def tiny_model_for(shipped):
    return next((fixture for part, fixture in TINY_MODELS.items() if part in shipped["model"]["path"]), None)


def shrink(name):
    """Keep what chooses the code that runs. The numbers become the tests', and every degree 2."""
    name, _, offload = name.partition("+")
    shipped = read_shipped(name)
    model = shipped["model"] | {"path": tiny_model_for(shipped)}
    if "lora" in model:
        model["lora"] |= LORA
    if shipped["data"]["max_length"] >= LONG:  # such a recipe computes its logits in parts, and a tiny model would not
        model["config"] = {"loss_subbatch_sequence_length": 48}
    train = {key: value for key, value in shipped["train"].items() if key not in ("epochs", "warmup_steps")}
    train |= {"global_batch_size": BATCH, "micro_batch_size": 2, "save_steps": 2, "offload_optimizer": bool(offload)}
    return {
        "parallel": {key: min(value, 2) if key in DEGREES else value for key, value in shipped["parallel"].items()},
        "model": model,
        "data": {"packing": False, "shuffle": False},
        "train": train | SETTINGS,
        "recovery": {"max_restarts": 0},
    }


def layouts():
    """One name for each job that the recipes shrink to. The vendor's layout for 21B also offloads."""
    shipped = sorted(path.stem for path in (ROOT / "recipes").glob("*.yaml"))
    names = [name for name in shipped if tiny_model_for(read_shipped(name))]
    distinct = {}
    for name in [*MAIN_LAYOUTS, *names]:
        distinct.setdefault(yaml.safe_dump(shrink(name)), name)
    return [
        pytest.param(name, marks=[] if name in MAIN_LAYOUTS else pytest.mark.extended) for name in distinct.values()
    ]


def files_of(folder, pattern="*"):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


def tensor_bytes(path):
    """Without the header, which is a large share of a tiny model's file."""
    content = path.read_bytes()
    return len(content) - 8 - int.from_bytes(content[:8], "little")


def write_job(recipe, task, folder):
    """Return the arguments of `harness.run`, and for an objective other than SFT its comparison with PyTorch."""
    recipe["model"]["path"] = str(task.folder / "base")
    recipe["data"] |= {name: str(task.folder / f"{name}.jsonl") for name in ("train", "eval")}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    match recipe["train"].get("objective"):
        case "dpo":
            job = ObjectiveJob.dpo(task, folder, **recipe["train"]["dpo"])
        case "pretrain":
            job = ObjectiveJob.pretrain(task, folder)
        case _:
            return ["recipe.yaml"], None
    return ["recipe.yaml", *job.overrides], job


def stop_and_resume(folder, arguments, cards):
    """Step 2 is saved in the background. Step 3 is mostly filling, and ends with SIGTERM and a blocking save."""
    run_dir = folder / "run"
    train_on_cards(folder, arguments, cards=cards, code=143, patches=["sigterm_in_step_3", "counting_on_the_card"])
    for step in (2, 3):
        moved = sum(counted(folder, "to_host", step))
        written = sum(map(tensor_bytes, run_dir.glob(f"checkpoint-{step}/*.safetensors")))
        print(f"the save of step {step} moved {moved / written:.2f} times what it wrote")
        assert 0 < moved <= 1.1 * written

    # The resume repeats step 3, and must arrive at the very bytes that were saved on SIGTERM.
    unbroken, on_sigterm = figures(run_dir), files_of(run_dir / "checkpoint-3", "*.safetensors")
    # Without its cache, DPO loads the checkpoint late, into the fused buffers of `split_param`.
    for lost in ("checkpoint-3", "cache"):
        shutil.rmtree(run_dir / lost)
    assert "resuming from checkpoint-2" in train_on_cards(folder, [*arguments, "train.save_steps=3"], cards=cards)
    assert figures(run_dir)[:3] == unbroken
    assert files_of(run_dir / "checkpoint-3", "*.safetensors") == on_sigterm


@pytest.mark.parametrize("name", layouts())
def test_a_decoder(name, request, reference, tmp_path):
    recipe, run_dir = shrink(name), tmp_path / "run"
    task = request.getfixturevalue(recipe["model"]["path"])
    arguments, job = write_job(recipe, task, tmp_path)
    stop_and_resume(tmp_path, arguments, math.prod(recipe["parallel"].get(degree, 1) for degree in DEGREES))

    model, last_loss = run_dir / "model", pytest.approx(evaluations_of(run_dir)[-1][1], abs=BFLOAT16_TOLERANCE)
    if not job:
        reference.check_steps(task, run_dir, lora="lora" in recipe["model"], tolerance=BFLOAT16_TOLERANCE)
        assert reference.ask("evaluate", model=model, data=task.folder / "eval.jsonl") == last_loss
    else:
        job.check(reference, run_dir, tolerance=BFLOAT16_TOLERANCE, names=("loss", "grad_norm"))
    if recipe["train"].get("objective") == "pretrain":
        assert (
            reference.ask("evaluate_documents", model=model, data=job.files["eval"], max_length=PIECE_LENGTH)
            == last_loss
        )
    export = run_module("harness", "export", run_dir, "exported", cwd=tmp_path)
    assert export.returncode == 0, export.stdout
    assert files_of(tmp_path / "exported") == files_of(model)
    check_kernels(tmp_path)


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
