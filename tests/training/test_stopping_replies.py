"""Replies end with the EOS, so that a server stops; a run of format 1 goes on with the tokens that it had."""

import json
import shutil

import pytest

from harness.agent.workloads import trainer
from harness.checkpoints import survey
from harness.data.store import MARK
from harness.examples.tiny_model import write_tiny_model
from harness.examples.tiny_tokenizer import CHAT_TEMPLATE
from harness.models.tokenizers.chat import ChatTokenizer
from harness.prepare.node import prepare
from tests.data.rig import chat, epoch, make_job, write_records
from tests.rigs.commands import ROOT, read_json_lines, run_module
from tests.training.rig import WITH_LORA

END = "<|end_of_sentence|>"
FORMAT_1 = ROOT / "tests/formats/version-1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def trained_text(folder, model, *, agreed=None, turns="abcd", **data):
    write_records(folder / "train.jsonl", [chat(*turns)])
    job = make_job(folder, model, data=data).model_copy(update={"prepared": agreed or {}})
    ((tokens,),) = (sequence.examples for sequence in epoch(job.model_copy(update={"prepared": prepare(job)})))
    return ChatTokenizer(model).decode(tokens[tokens >= MARK] - MARK, specials=True)


@pytest.mark.parametrize(
    ("ending", "trained"),
    [(END, f"b{END}d{END}</s>"), (";", "b;d;</s>"), ("</s>", "b</s>d</s>"), ("</s> ", "b</s> d</s> ")],
)
def test_the_eos_is_added_only_where_the_template_has_none(tmp_path, model, ending, trained):
    (tmp_path / "template.jinja").write_text(CHAT_TEMPLATE.replace(END, ending))
    assert trained_text(tmp_path, model, chat_template="template.jinja") == trained


def test_a_reply_that_is_cut_gets_no_eos(tmp_path, model):
    up_to_d = 2 + len("User: a\nAssistant: bUser: c\nAssistant: d")
    assert trained_text(tmp_path, model, max_length=up_to_d) == f"b{END}d"


def test_a_run_of_format_1_keeps_its_tokens_only_once_it_has_a_checkpoint(tmp_path, model):
    """All in one cache, which must keep the two kinds of tokens apart."""
    (tmp_path / "run").mkdir()
    shutil.copy(FORMAT_1 / "run/run.json", tmp_path / "run")
    assert trained_text(tmp_path, model).endswith("</s>")
    (tmp_path / "run/checkpoint-2").mkdir()
    assert trained_text(tmp_path, model).endswith(END)
    assert trained_text(tmp_path, model, agreed={"adds_eos": True}).endswith("</s>")


def test_a_run_of_format_1_keeps_the_generation_prompt_that_it_trained(tmp_path, model):
    turns = "{% for turn in messages %}{{ turn.role }}:{{ turn.content }}</s>{% endfor %}"
    (tmp_path / "template.jinja").write_text(turns + "assistant:")
    assert trained_text(tmp_path, model, turns="ab", chat_template="template.jinja") == "b</s>"
    (tmp_path / "run/checkpoint-2").mkdir(parents=True)
    shutil.copy(FORMAT_1 / "run/run.json", tmp_path / "run")
    assert trained_text(tmp_path, model, turns="ab", chat_template="template.jinja") == "b</s>assistant:"


def test_a_node_that_knows_nothing_of_a_run_of_format_1_is_told_to_prepare_again(tmp_path, model):
    job, seen = make_job(tmp_path, model), survey(FORMAT_1 / "run")
    stayed = trainer._FolderSurvey(checkpoints=seen, run_adds_eos=False, prepared_with_eos=False)
    starts = [
        trainer._decide_start([first, stayed], job, [0, 1])
        for first in (trainer._FolderSurvey(checkpoints=seen), stayed)
    ]
    assert [(start.adds_eos, start.prepare_again) for start in starts] == [(False, True), (False, False)]


@pytest.mark.paddle
@pytest.mark.slow
@pytest.mark.parametrize("unsaved", [False, True])
def test_a_run_of_format_1_gets_the_eos_only_if_it_must_start_again(tmp_path, unsaved):
    folder = shutil.copytree(FORMAT_1, tmp_path / "stored")
    if unsaved:
        shutil.rmtree(folder / "run/checkpoint-2")
    result = run_module("harness.run", "recipe.yaml", cwd=folder)
    assert result.returncode == 0, result.stdout
    now, then = (read_json_lines(folder / name) for name in ("run/metrics.jsonl", "expected.jsonl"))
    assert [new["tokens"] - old["tokens"] for new, old in zip(now, then, strict=True)] == [2 * unsaved] * 4
    assert json.loads((folder / "run/run.json").read_text())["adds_eos"] == unsaved


@pytest.mark.paddle
@pytest.mark.slow
def test_the_merged_model_and_the_adapter_both_stop(dense, reference, run_dir, tmp_path):
    data = write_records(tmp_path / "one.jsonl", [chat("hi", "yes")])
    settings = ["train.max_steps=60", "train.global_batch_size=2", "train.weight_decay=0", "data.eval=null"]
    dense.run(run_dir, f"data.train={data}", *settings, *WITH_LORA)
    assert reference.ask("serve", model=run_dir / "model", prompt="hi", tokens=20) == f"yes{END}"
    adapter = {"model": dense.folder / "base", "adapter": run_dir / "model/adapter"}
    assert reference.ask("serve", **adapter, prompt="hi", tokens=20) == f"yes{END}</s>"
