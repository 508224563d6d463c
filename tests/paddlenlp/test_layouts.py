"""Each layout against the same finetuning in PyTorch, on pairs and single texts of unequal length."""

import csv
import json
import random
import shutil

import pytest
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score, precision_recall_fscore_support

from harness.examples.tiny_encoder import write_tiny_encoder
from harness.models.families.ernie3.settings import learning_rate
from harness.recipe.training import Train
from tests.paddlenlp.rig import ask, last_evaluation, needs_paddlenlp, run, steps_of
from tests.rigs.commands import REFERENCE_PYTHON, read_json_lines

pytestmark = [pytest.mark.paddle, needs_paddlenlp, pytest.mark.xdist_group("ernie3-layouts")]

# Clipping is active, and the large epsilon keeps AdamW from amplifying rounding errors.
TRAIN = {
    "max_steps": 4,
    "global_batch_size": 8,
    "learning_rate": 0.01,
    "min_learning_rate": 0.002,
    "weight_decay": 0.1,
    "adam_epsilon": 0.001,
    "max_grad_norm": 0.7,
    "save_steps": 2,
}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    if not REFERENCE_PYTHON.exists():
        pytest.skip("needs .venv-reference, which `make test` sets up")
    folder, chance = tmp_path_factory.mktemp("task"), random.Random(0)
    # Stage 3 slices only weights of more than 2**20 elements. The feed-forward ones are that large.
    large = {"num_hidden_layers": 1, "intermediate_size": 16400}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    write_tiny_encoder(folder / "base", corpus=["好坏"], **large, **no_dropout)
    for name, count in (("train", 19), ("eval", 11)):  # The last batches are short: some ranks get only filling.
        texts = ["".join(chance.choices("好坏 ab", k=chance.randint(1, 9))) + "." for _ in range(2 * count)]
        rows = [(texts.pop(), texts.pop() if n % 3 else "", chance.choice("abc")) for n in range(count)]
        with (folder / f"{name}.csv").open("w", encoding="utf-8") as file:
            csv.writer(file).writerows([("text_a", "text_b", "label"), *rows])
    data = {"train": "train.csv", "eval": "eval.csv", "shuffle": False}
    recipe = {"model": {"path": "base"}, "data": data, "train": TRAIN, "recovery": {"max_restarts": 0}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder, ask("reference", "start", folder, cwd=folder, python=REFERENCE_PYTHON)


def finetune(task, tmp_path, overrides):
    folder, expected = task
    run("harness.run", folder / "recipe.yaml", f"output_dir={tmp_path}/run", *overrides.split(), cwd=tmp_path)
    assert steps_of(tmp_path / "run") == [pytest.approx(step, rel=1e-4) for step in expected["steps"]]
    labels, predictions = expected["evaluation"]["labels"], expected["evaluation"]["predictions"]
    figures = last_evaluation(tmp_path / "run")
    assert figures["eval_loss"] == pytest.approx(expected["evaluation"]["loss"], abs=2e-5)
    assert figures["eval_accuracy"] == pytest.approx(accuracy_score(labels, predictions))
    assert figures["eval_f1"] == pytest.approx(f1_score(labels, predictions, average="macro"))


@pytest.mark.slow
def test_sharding_stage_3_trains_as_pytorch_does_and_transformers_loads_the_model(task, tmp_path):
    layout = "parallel.sharding=2 parallel.sharding_stage=3 train.micro_batch_size=2 --local-nodes 2"
    finetune(task, tmp_path, f"train.log_to=visualdl {layout}")
    assert b"accuracy" in b"".join(path.read_bytes() for path in (tmp_path / "run/visualdl").iterdir())
    loaded = ask("reference", "load", task[0], tmp_path / "run/model", cwd=tmp_path, python=REFERENCE_PYTHON)
    assert loaded["loss"] == pytest.approx(task[1]["evaluation"]["loss"], abs=2e-5)


@pytest.mark.slow
@pytest.mark.extended
def test_dp_and_sharding_together_and_a_resume_in_other_layouts(task, tmp_path):
    finetune(task, tmp_path, "train.log_to=tensorboard parallel.sharding=2 cluster.nproc_per_node=2 --local-nodes 2")
    assert b"accuracy" in b"".join(path.read_bytes() for path in (tmp_path / "run").glob("tensorboard/events.*"))
    for layout in (
        "parallel.sharding=2 parallel.sharding_stage=2 --local-nodes 2",
        "train.recompute=true --local-nodes 2",
    ):
        shutil.rmtree(tmp_path / "run/checkpoint-4")
        shutil.rmtree(tmp_path / "run/model")
        finetune(task, tmp_path, layout)


@pytest.mark.slow
def test_the_best_model_is_scored_and_predicts_as_in_transformers_and_its_run_continues(task, tmp_path):
    folder, run_dir = task[0], tmp_path / "run"
    line = [
        "harness.run",
        folder / "recipe.yaml",
        "parallel.sharding=2",
        "parallel.sharding_stage=3",
        "--local-nodes",
        2,
    ]
    run(*line, "output_dir=run", "train.keep_best=true", "train.eval_steps=1", "train.keep_checkpoints=1", cwd=tmp_path)
    evaluations = [row for row in read_json_lines(run_dir / "metrics.jsonl") if "eval_loss" in row]
    best = max(evaluations[1:], key=lambda row: row["eval_accuracy"])
    expected = ask("reference", "load", folder, run_dir / "model", cwd=tmp_path, python=REFERENCE_PYTHON)
    assert best["step"] < 4 and best["eval_loss"] == pytest.approx(expected["loss"], abs=2e-5)

    scores = json.loads(run(*line, "output_dir=run", "--evaluate", folder / "eval.csv", cwd=tmp_path).splitlines()[-1])
    truth = expected["labels"], expected["predictions"]
    assert {name: scores[name] for name in best} == pytest.approx(best, abs=2e-5)
    assert scores["confusion_matrix"] == confusion_matrix(*truth).tolist()
    by_class = zip(*precision_recall_fscore_support(*truth, zero_division=0), strict=True)
    assert [tuple(each.values()) for each in scores["classes"].values()] == [pytest.approx(row) for row in by_class]

    run(*line, "output_dir=run", "--predict", folder / "eval.csv", cwd=tmp_path)
    records = read_json_lines(run_dir / "predictions.jsonl")
    assert ["abc".index(record["prediction"]) for record in records] == expected["predictions"]
    assert [record["probability"] for record in records] == pytest.approx(expected["probabilities"], abs=2e-5)

    run(*line[:2], "output_dir=more", "train.continue_from=run", "train.max_steps=5", cwd=tmp_path)
    assert read_json_lines(tmp_path / "more/metrics.jsonl")[0] == pytest.approx(evaluations[-1], abs=2e-5)


@pytest.mark.parametrize(
    ("schedule", "rates"), [("constant", [0, 4, 8, 8, 8]), ("linear", [0, 4, 8, 6, 4]), ("cosine", [0, 4, 8, 6.5, 3.5])]
)
def test_the_learning_rate_warms_up_and_falls_to_its_floor(schedule, rates):
    train = Train(learning_rate=8, min_learning_rate=2, warmup_steps=2, lr_schedule=schedule)
    assert [learning_rate(train, 5, done) for done in range(5)] == pytest.approx(rates)
