"""The vendor's lengths: a record of 32K tokens."""

import random
import string

import pytest

from tests.card.kernels import check_kernels
from tests.card.rig import BFLOAT16_TOLERANCE, MARKS, counted, train_on_cards
from tests.data.rig import chat, write_records
from tests.training.rig import SETTINGS, Task, steps_of

pytestmark = MARKS
LENGTH = 32768


def test_the_loss_and_gradient_are_those_of_transformers_in_bounded_memory(reference, tmp_path):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "hidden_size": 16}
    task = Task.write(tmp_path / "task", num_hidden_layers=1, max_position_embeddings=LENGTH, **heads)
    # Many different tokens, because the CPU's kernel adds up each token's embedding gradient in bfloat16.
    text = "".join(random.Random(0).choices(string.ascii_letters + string.digits + string.punctuation, k=32700))
    data = write_records(tmp_path / "long.jsonl", [chat(text[:20000], text[20000:])])
    short = write_records(tmp_path / "short.jsonl", [chat("1 2", "3")])
    settings = [f"data.train={data}", "data.eval=null", f"data.max_length={LENGTH}", "train.max_steps=1"]
    settings += ["train.global_batch_size=1", "train.micro_batch_size=1"]
    settings += ["model.config.loss_subbatch_sequence_length=4096"]  # as the real vocabulary gets by default
    train_on_cards(tmp_path, [task.folder / "recipe.yaml", *settings], cards=1, patches=["counting_on_the_card"])

    how = {"batch": 1, "settings": SETTINGS | {"max_steps": 1}, "attention": "sdpa"}
    (theirs,) = reference.ask("finetune", model=task.folder / "base", train=data, eval=short, **how)["steps"]
    (ours,), (peak,) = steps_of(tmp_path / "run"), counted(tmp_path, "peak", 1)
    print(ours, theirs, peak)
    assert LENGTH - 128 < ours["tokens"] == theirs["tokens"]
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=BFLOAT16_TOLERANCE)
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=5 * BFLOAT16_TOLERANCE)
    assert peak < LENGTH * LENGTH / 8, "something has a bit for each pair of positions"
    check_kernels(tmp_path)
