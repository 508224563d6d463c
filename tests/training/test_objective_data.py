"""What DPO and pretraining make of their records. No model runs here."""

import json
import random
import resource
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from harness import planning
from harness.data import grouping
from harness.data.batches import NO_LOSS, collate, locate_replies
from harness.data.store import MARK
from harness.examples.tiny_model import write_tiny_model
from harness.models.tokenizers.plain import PlainTokenizer
from harness.objectives import pretrain
from harness.protocol.events import Caution
from netprobe.support.errors import InputError
from tests.data.rig import epoch, make_job, prepared_job, run_preparation, write_records
from tests.rigs.commands import ROOT

BOS, EOS = 1, 2
DPO, PRETRAIN = {"objective": "dpo", "global_batch_size": 1}, {"objective": "pretrain", "global_batch_size": 1}
PROMPT_TOKENS = len("User: q\nAssistant: ") + 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A byte is a token."""
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr("harness.prepare.node.emit", lambda e: isinstance(e, Caution) and said.append(e.message))
    return said


def pair(chosen, rejected):
    return {"prompt": "q", "chosen": chosen, "rejected": rejected}


def pieces_of(job):
    return [(example % MARK).tolist() for sequence in epoch(job) for example in sequence.examples]


def documents(path, texts):
    return write_records(path, [{"text": text} for text in texts])


def test_both_replies_see_one_prompt_and_not_each_other(tmp_path, model):
    write_records(tmp_path / "train.jsonl", [pair("yes", "no")])
    (sequence,) = epoch(prepared_job(tmp_path, model, train=DPO))
    batch, tokenizer = collate([sequence], sequence.length + 2), PlainTokenizer(model)
    reply_of, tokens = locate_replies([sequence], sequence.length + 2)
    hidden_from = batch["attn_mask_startend_row_indices"][0, 0, :, 0]
    assert (sequence.length, tokens.tolist()) == (PROMPT_TOKENS + 5 + 1 + 4, [[5, 4]])
    for side, text in enumerate(("yes", "no")):
        last = np.flatnonzero(reply_of[0] == side)[-1]
        seen = [key for key in range(last + 1) if hidden_from[key] > last]
        assert tokenizer.decode(batch["input_ids"][0, seen].tolist()) == f"User: q\nAssistant: {text}"
        assert batch["position_ids"][0, seen].tolist() == list(range(len(seen)))
        labels = batch["labels"][(reply_of == side) & (batch["labels"] != NO_LOSS)]
        assert tokenizer.decode(labels.tolist(), specials=True) == f"{text}<|end_of_sentence|></s>"


def test_pairs_without_a_difference_are_skipped_and_counted(tmp_path, model, warnings):
    records = [pair("yes", "no"), pair("long but good", "long but bad"), pair("a", "a"), pair("a very good one", "no")]
    write_records(tmp_path / "train.jsonl", records)
    job = prepared_job(tmp_path, model, train=DPO, data={"max_length": PROMPT_TOKENS + 6, "too_long": "truncate"})
    assert [len(sequence.examples) for sequence in epoch(job)] == [1, 1]
    identical, same, truncated = warnings
    assert "1 of 4 records skipped: both replies are identical once truncated" in identical and "(line 2)" in identical
    assert "are the same (line 3)" in same
    assert "truncated" in truncated and "(line 4)" in truncated


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("letters", [1, 5, 6, 7, 13, 14, 40])
def test_every_token_of_a_document_but_its_first_is_predicted_once(tmp_path, model, letters, packing):
    text = "".join(random.Random(0).choices("abcdefgh", k=letters))
    documents(tmp_path / "train.jsonl", [text])
    job = prepared_job(tmp_path, model, train=PRETRAIN, data={"max_length": 8, "shuffle": False, "packing": packing})
    batch, ids = collate(epoch(job), 8), [BOS, *PlainTokenizer(model).encode([text], opening=True)[0], EOS]
    labelled = batch["labels"] != NO_LOSS
    assert (batch["input_ids"][labelled].tolist(), batch["labels"][labelled].tolist()) == (ids[:-1], ids[1:])
    assert sum(sequence.reply_tokens for sequence in epoch(job)) == letters + 1


def test_a_document_that_is_tokenised_in_passages_gives_the_same_pieces(tmp_path, monkeypatch):
    text = "one line of words\n" * 9 + "and words " * 20 + "end"
    model = write_tiny_model(tmp_path / "model", corpus=[text], vocab_size=300, num_hidden_layers=1)
    documents(tmp_path / "train.jsonl", [text, "words"])
    settings = {"train": PRETRAIN, "data": {"max_length": 16, "shuffle": False}}
    whole = pieces_of(prepared_job(tmp_path, model, **settings))
    shutil.rmtree(tmp_path / "run")
    monkeypatch.setattr(pretrain, "PASSAGE_CHARACTERS", 25)
    assert pieces_of(prepared_job(tmp_path, model, **settings)) == whole


def test_a_base_model_needs_no_template_and_no_bos_and_text_cannot_end_a_document(tmp_path, model, warnings):
    base = shutil.copytree(model, tmp_path / "base")
    settings = json.loads((base / "tokenizer_config.json").read_text())
    del settings["chat_template"], settings["bos_token"]
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    documents(tmp_path / "train.jsonl", ["a</s>b", " "])
    (piece,) = pieces_of(prepared_job(tmp_path, base, train=PRETRAIN))
    assert (PlainTokenizer(base).decode(piece[:-1]), piece[-1]) == ("a</s>b", EOS)
    assert ["1 of 2 records skipped: no text (line 2)" in warning for warning in warnings] == [True]
    del settings["eos_token"]
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="no eos_token"):
        prepared_job(tmp_path, base, train=PRETRAIN)


def test_windows_keep_each_files_weight_and_fill_the_sequences(tmp_path, model, monkeypatch):
    monkeypatch.setattr(grouping, "WINDOW", 700)
    chance = random.Random(0)
    for name in "ab":
        documents(tmp_path / f"{name}.jsonl", [f"{name}{n} " + "x" * chance.randrange(60) for n in range(1000)])
    files = ["a.jsonl", {"path": "b.jsonl", "weight": 1.25}]
    job = prepared_job(tmp_path, model, train=PRETRAIN, data={"train": files, "max_length": 128})
    times = Counter(member for sequence in epoch(job) for member in sequence.members)
    assert Counter((member // 1000, count) for member, count in times.items()) == {
        (0, 1): 1000,
        (1, 1): 750,
        (1, 2): 250,
    }
    lengths = [sequence.length for sequence in epoch(job)]
    assert max(lengths) == 128 and sum(lengths) > 0.99 * 128 * len(lengths)


@pytest.mark.waits
def test_a_corpus_may_have_more_files_than_a_process_can_open(tmp_path, model):
    (tmp_path / "corpus").mkdir()
    for number in range(400):
        (tmp_path / f"corpus/{number}.txt").write_text(f"document {number}\n")
    job = prepared_job(tmp_path, model, train=PRETRAIN, data={"train": "corpus"})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (350, limits[1]))
    try:
        pieces = pieces_of(job)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(map(PlainTokenizer(model).decode, pieces)) == sorted(f"document {n}" for n in range(400))


def test_a_readers_warning_is_repeated_from_the_cache_under_the_files_present_name(tmp_path, model, warnings):
    write_records(tmp_path / "train.jsonl", [{"text": "a", "mood": "calm"}])
    prepared_job(tmp_path, model, train=PRETRAIN)
    (tmp_path / "train.jsonl").rename(tmp_path / "moved.jsonl")
    prepared_job(tmp_path, model, train=PRETRAIN, data={"train": "moved.jsonl"})
    first, second = warnings
    assert "mood" in first and second == first.replace("train.jsonl", "moved.jsonl") != first


@pytest.mark.parametrize(
    ("train", "record", "shown"),
    [
        (DPO, pair("yes", "no"), r"rejected: <|begin_of_sentence|>User: q\nAssistant: [[no<|end_of_sentence|></s>]]"),
        (PRETRAIN, {"text": "a text"}, "<s>[[a text</s>]]"),
    ],
)
def test_a_dry_run_shows_the_trained_tokens(tmp_path, model, train, record, shown):
    write_records(tmp_path / "train.jsonl", [record])
    plan = run_preparation(make_job(tmp_path, model, train=train), tmp_path, "--dry-run").stdout
    assert shown in plan and f"objective {train['objective']}" in plan, plan


def test_an_objectives_settings_are_part_of_the_run_only_once_they_are_set(tmp_path, model):
    write_records(tmp_path / "train.jsonl", [pair("yes", "no")])

    def identity(**train):
        return planning.identity(make_job(tmp_path, model, train=train).recipe)

    assert identity() == identity(objective="sft", dpo={"beta": 0.1})
    assert set(identity(objective="dpo", dpo={"beta": 0.2})) - set(identity()) == {"train.objective", "train.dpo"}


def test_dpo_settings_without_the_objective_get_a_warning(tmp_path, model):
    write_records(tmp_path / "train.jsonl", [pair("yes", "no")])
    for objective, warned in (("sft", True), ("dpo", False)):
        job = make_job(tmp_path, model, train={"objective": objective, "dpo": {"beta": 0.2}})
        assert any("train.dpo does nothing" in text for text in planning.check(job.recipe, job.shape)) == warned


def test_planning_loads_no_numpy_and_no_tokenizer():
    code = "import sys, harness.planning; print(*{'numpy', 'tokenizers', 'jinja2', 'pyarrow'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout.strip()) == (0, "")
