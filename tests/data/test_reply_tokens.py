"""Which tokens are trained, against `transformers`' own rendering and tokenising."""

import io
import json
import shutil

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from harness.examples.tiny_model import write_tiny_model
from harness.examples.tiny_tokenizer import CHAT_TEMPLATE
from harness.models.tokenizers.chat import ChatTokenizer
from harness.models.tokenizers.conversation import BadRecord
from netprobe.support.errors import InputError
from tests.data.reading import parse_conversation
from tests.data.rig import chat

pytestmark = pytest.mark.xdist_group("reply-tokens")

TURNS = ["What is the capital?", "The capital is Beijing.", "谢谢  你", "不客气。"]
CORPUS = [*TURNS, "User: Assistant: The capital is The capital"] * 20
BEGIN, END = "<|begin_of_sentence|>", "<|end_of_sentence|>"
# As SmolLM2's: a default system turn, and a line break after the end-of-turn marker.
CHATML = (
    "{% if messages[0].role != 'system' %}<s>system\nBe kind.</s>\n{% endif %}"
    "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def with_template(source, folder, template):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def write_sentencepiece(folder, dummy_prefix):
    """As ERNIE 4.5's first releases: no tokenizer.json, and a tokenizer class that only the folder's code defines."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        add_dummy_prefix=dummy_prefix,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=[BEGIN, END],
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "added_tokens.json").write_text('{"<|IMAGE_PLACEHOLDER|>": 340}')
    settings = {"tokenizer_class": "Ernie4_5_Tokenizer", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    merged = write_tiny_model(tmp_path_factory.mktemp("bpe"), corpus=CORPUS, vocab_size=330, num_hidden_layers=1)
    pieces = tmp_path_factory.mktemp("sentencepiece")
    write_sentencepiece(pieces, dummy_prefix=False)
    return {"ernie": merged, "chatml": with_template(merged, tmp_path_factory.mktemp("ml"), CHATML), "pieces": pieces}


@pytest.fixture(scope="module")
def tokenizers(folders):
    return {name: ChatTokenizer(folder) for name, folder in folders.items()}


def encode(tokenizer, record):
    return tokenizer.encode(tokenizer.render(parse_conversation(record)))


@pytest.mark.parametrize(("name", "ending"), [("ernie", END), ("chatml", "</s>\n")])
def test_a_reply_is_what_the_template_adds_after_the_generation_prompt(folders, tokenizers, name, ending):
    theirs, ours = AutoTokenizer.from_pretrained(folders[name]), tokenizers[name]
    messages = chat(*TURNS)["messages"]
    (parts,) = encode(ours, chat(*TURNS))
    assert theirs.decode([token for part in parts for token in part]) == theirs.apply_chat_template(
        messages, tokenize=False
    )
    assert parts[1::2] == [theirs.encode(reply + ending, add_special_tokens=False) for reply in TURNS[1::2]]
    prompt = theirs.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert parts[0] == ours.prompt_ids(TURNS[0]) == prompt


def test_the_space_that_ends_ernies_prompt_does_not_merge_into_the_reply(tmp_path):
    model = write_sentencepiece(tmp_path, dummy_prefix=False)
    ((prompt, reply),) = encode(ChatTokenizer(tmp_path), chat(*TURNS[:2]))
    assert prompt == model.encode(f"{BEGIN}User: {TURNS[0]}\nAssistant: ")
    assert reply == model.encode(TURNS[1] + END)
    assert prompt + reply != model.encode(model.decode(prompt + reply))


def test_a_dummy_prefix_adds_no_space_before_a_reply(tmp_path):
    model = write_sentencepiece(tmp_path, dummy_prefix=True)
    ((prompt, reply),) = encode(ChatTokenizer(tmp_path), chat(*TURNS[:2]))
    assert model.decode(prompt + reply) == f"{BEGIN} User: {TURNS[0]}\nAssistant: {TURNS[1]}{END}"


FRAGMENTS = st.sampled_from(
    [BEGIN, END, "</s>", "<s>", "<|IMAGE_PLACEHOLDER|>", "<|end_", "of_sentence|>", "<", " ", "好"]
)
TEXTS = st.lists(FRAGMENTS | st.text("abc<>|\n", max_size=4), max_size=5).map("".join)


@pytest.mark.parametrize("name", ["ernie", "pieces"])
@given(user=TEXTS, reply=TEXTS)
def test_text_that_spells_a_special_token_stays_text(tokenizers, name, user, reply):
    tokenizer = tokenizers[name]
    ((prompt, answer),) = encode(tokenizer, chat(user, f"{reply}."))
    # Decoding leaves real special tokens out.
    assert tokenizer.decode(prompt) == f"User: {user}\nAssistant: "
    assert tokenizer.decode(answer) == f"{reply}."
    assert tokenizer.decode([prompt[0], answer[-1]], specials=True) == BEGIN + END


def test_generation_stops_at_the_end_of_a_turn_and_of_a_text(tokenizers):
    stops = {name: tokenizer.decode(tokenizer.stop_ids, specials=True) for name, tokenizer in tokenizers.items()}
    assert stops == {"ernie": f"{END}</s>", "chatml": "</s>", "pieces": f"{END}</s>"}


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_reply(chat_model, tmp_path):
    template = (
        "{% for turn in messages %}{{ turn.role }}:{% generation %}"
        "{{ turn.content if loop.last else turn.content.split('!')[-1] }}{% endgeneration %};{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer = ChatTokenizer(with_template(chat_model, tmp_path, template))
    assert tokenizer.render(parse_conversation(chat("a", "hm!b", "c", "hm!d"))) == [
        ["user:a;assistant:", "hm!b;"],
        ["user:a;assistant:b;user:c;assistant:", "hm!d;"],
    ]


def test_a_turn_that_the_template_would_drop_is_refused(tokenizers):
    record = chat("a", "b")
    record["messages"].insert(1, {"role": "tool", "content": "42"})
    with pytest.raises(BadRecord, match="leaves out this record's 'tool'"):
        encode(tokenizers["ernie"], record)
    assert "42" in tokenizers["chatml"].decode(encode(tokenizers["chatml"], record)[0][0])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages | length }}", "does not start a reply with its own generation prompt"),
        ("\n{% for %}", "line 2 of the chat template"),
    ],
)
def test_a_template_that_cannot_serve_is_named(chat_model, tmp_path, template, cause):
    with pytest.raises((BadRecord, InputError), match=rf"chat_template\.jinja.*{cause}"):
        encode(ChatTokenizer(with_template(chat_model, tmp_path, template)), chat("a", "b"))
