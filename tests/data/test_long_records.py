"""The work for one conversation grows no faster than its length."""

import pytest

from harness.models.tokenizers import template
from harness.models.tokenizers.conversation import Conversation
from harness.models.tokenizers.template import ChatTemplate
from tests.data.rig import chat

PLAIN = "{% for turn in messages %}{{ turn.role }}:TEXT;{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
TEMPLATES = {
    "plain": PLAIN.replace("TEXT", "{{ turn.content }}"),
    "numbered": PLAIN.replace("TEXT", "{{ loop.index }} {{ turn.content }}"),
    "rewriting": PLAIN.replace("TEXT", "{{ turn.content if loop.last or turn.role != 'assistant' else 'x' }}"),
}


def conversation(replies):
    turns = chat(*(f"turn {n}" for n in range(2 * replies)))["messages"]
    trained = [index for index in range(2, 2 * replies + 1, 2) if index % 10 != 2]
    return Conversation([{"role": "system", "content": "s" * 300}, *turns], trained)


def load(chat_model, tmp_path, kind):
    (tmp_path / "template.jinja").write_text(TEMPLATES[kind])
    return ChatTemplate(chat_model, str(tmp_path / "template.jinja"))


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_long_conversation_is_split_as_a_short_one_is(chat_model, tmp_path, monkeypatch, kind):
    found = load(chat_model, tmp_path, kind).split(conversation(30), 1 << 20)
    monkeypatch.setattr(template, "_FEW_REPLIES", 1000)
    assert found == load(chat_model, tmp_path, kind).split(conversation(30), 1 << 20)


def test_each_turn_is_rendered_a_few_times_however_many_follow(chat_model, tmp_path, monkeypatch):
    loaded, rendered = load(chat_model, tmp_path, "plain"), []
    render = loaded.render
    monkeypatch.setattr(loaded, "render", lambda turns, *a, **k: rendered.append(len(turns)) or render(turns, *a, **k))
    loaded.split(conversation(500), 1 << 20)
    assert sum(rendered) < 10 * 1000
