"""`ernie3-demo` from `init` to a model that PaddleNLP loads, and the same run stopped halfway."""

import json
import pickle
import signal
import subprocess

import pytest
from safetensors.numpy import load_file

from harness.models.tokenizers.wordpiece import WordPiece
from tests.paddlenlp.rig import ask, last_evaluation, needs_paddlenlp, run, steps_of
from tests.rigs.commands import PADDLENLP_PYTHON, clean_env, wait_until

pytestmark = [pytest.mark.paddle, needs_paddlenlp, pytest.mark.xdist_group("ernie3-demo")]

TEXTS = [
    "这本书，很棒！Honestly it's 3.5/5",
    "Café\u00a0ÉTÉ\tb\x00c\u200bd",
    "ｗｉｄｅ　１２ 😀 한글 ～《…》￥5 30℃ m²",
    "x" * 150,
]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ernie3")
    run("harness", "init", "ernie3-demo", cwd=folder)
    run("harness.run", "ernie3-demo.yaml", "--local-nodes", 2, cwd=folder)
    return folder


def test_it_learns_to_classify_held_out_reviews(demo):
    assert steps_of(demo / "runs/ernie3-demo")[0]["loss"] > 1
    assert last_evaluation(demo / "runs/ernie3-demo")["eval_accuracy"] > 0.9


def test_paddlenlp_loads_the_model_and_tokenises_as_the_harness_does(demo):
    model = demo / "runs/ernie3-demo/model"
    (demo / "texts.json").write_text(json.dumps(TEXTS))
    theirs = ask("library", model, "ernie3-demo/eval.csv", "texts.json", cwd=demo)
    assert theirs["loss"] == pytest.approx(last_evaluation(model.parent)["eval_loss"], abs=1e-5)
    assert theirs["ids"] == WordPiece(model).encode(TEXTS)


def test_export_gives_the_same_model_from_the_checkpoint(demo):
    run("harness", "export", "runs/ernie3-demo", "exported", cwd=demo)
    exported, final = (
        {path.name: path.read_bytes() for path in (demo / name).iterdir()}
        for name in ("exported", "runs/ernie3-demo/model")
    )
    assert exported == final


@pytest.mark.slow
@pytest.mark.extended
def test_a_pdparams_model_stopped_and_resumed_gives_the_same_run(demo, tmp_path):
    """The weights are named as `ErnieModel` saves them. Dropout is on."""
    model = tmp_path / "base"
    model.mkdir()
    for name in ("config.json", "vocab.txt", "tokenizer_config.json"):
        (model / name).write_bytes((demo / "ernie3-demo/model" / name).read_bytes())
    weights = load_file(demo / "ernie3-demo/model/model.safetensors")
    (model / "model_state.pdparams").write_bytes(
        pickle.dumps({name[len("ernie.") :]: w for name, w in weights.items()})
    )
    arguments = ["harness.run", demo / "ernie3-demo.yaml", f"model.path={model}", "cluster.nproc_per_node=2"]
    metrics = tmp_path / "runs/ernie3-demo/metrics.jsonl"
    with subprocess.Popen([PADDLENLP_PYTHON, "-m", *arguments], cwd=tmp_path, env=clean_env()) as job:
        try:
            wait_until(lambda: job.poll() is not None or (metrics.exists() and metrics.stat().st_size), "a step", 300)
        finally:
            job.send_signal(signal.SIGTERM)
        assert job.wait(120) == 143
    assert 0 < len(steps_of(metrics.parent)) < len(steps_of(demo / "runs/ernie3-demo"))
    run(*arguments, cwd=tmp_path)
    assert steps_of(metrics.parent) == [pytest.approx(step, rel=1e-5) for step in steps_of(demo / "runs/ernie3-demo")]
    assert (metrics.parent / "model/model_state.pdparams").exists()
    (tmp_path / "texts.json").write_text("[]")
    theirs = ask("library", metrics.parent / "model", demo / "ernie3-demo/eval.csv", "texts.json", cwd=tmp_path)
    assert theirs["loss"] == pytest.approx(last_evaluation(metrics.parent)["eval_loss"], abs=1e-5)
