"""Replies end with the EOS, so that a server stops."""

import pytest

from harness.data.store import MARK
from harness.examples.tiny_model import write_tiny_model
from harness.examples.tiny_tokenizer import CHAT_TEMPLATE
from harness.models.tokenizers.chat import ChatTokenizer
from harness.prepare.node import prepare
from tests.data.rig import chat, epoch, make_job, write_records
from tests.training.rig import WITH_LORA

END = "<|end_of_sentence|>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def trained_text(folder, model, *, turns="abcd", **data):
    write_records(folder / "train.jsonl", [chat(*turns)])
    job = make_job(folder, model, data=data)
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
    assert trained_text(tmp_path, model, max_length=up_to_d, too_long="truncate") == f"b{END}d"


@pytest.mark.paddle
@pytest.mark.slow
def test_the_merged_model_and_the_adapter_both_stop(dense, reference, run_dir, tmp_path):
    data = write_records(tmp_path / "one.jsonl", [chat("hi", "yes")])
    settings = ["train.max_steps=60", "train.global_batch_size=2", "train.weight_decay=0", "data.eval=null"]
    dense.run(run_dir, f"data.train={data}", *settings, *WITH_LORA)
    assert reference.ask("serve", model=run_dir / "model", prompt="hi", tokens=20) == f"yes{END}"
    adapter = {"model": dense.folder / "base", "adapter": run_dir / "model/adapter"}
    assert reference.ask("serve", **adapter, prompt="hi", tokens=20) == f"yes{END}</s>"
