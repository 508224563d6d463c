"""The chat templates that Qwen and Llama are published with, as `trl` installs them, against transformers."""

import pytest

from harness.models.tokenizers.conversation import Conversation
from harness.models.tokenizers.template import ChatTemplate
from tests.rigs.commands import REFERENCE_PYTHON

pytestmark = pytest.mark.slow
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"properties": {}}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
CHAT = [
    {"role": "user", "content": "你好"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "1 + 2?"},
    {"role": "assistant", "content": "3"},
]
WITH_TOOL = [
    {"role": "system", "content": "Be brief."},
    CHAT[2],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3"},
    CHAT[3],
]
WITH_REASONING = [*CHAT[:3], CHAT[3] | {"reasoning_content": "One and two."}]


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        *((name, CHAT) for name in ("qwen2", "qwen2_5", "qwen3", "llama3", "llama3_1", "llama3_2")),
        *((name, WITH_TOOL) for name in ("qwen2_5", "qwen3", "llama3_1")),
        ("qwen3", WITH_REASONING),
    ],
)
def test_each_reply_is_trained_after_the_prompt_that_a_server_gives(name, messages, dense, reference):
    (path,) = REFERENCE_PYTHON.parents[1].glob(f"lib/*/site-packages/trl/chat_templates/{name}.jinja")
    model, tools = dense.folder / "base", [TOOL] if messages is WITH_TOOL else None
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    examples = ChatTemplate(model, str(path)).split(Conversation(messages, replies, tools), 10**6)
    ours = [("".join(parts[:at]), "".join(parts[: at + 1])) for parts in examples for at in range(1, len(parts), 2)]

    def render(count, prompt):
        # Llama 3.2 would show today's date. We give it none, so that a run's tokens are the same on every day.
        options = {"tools": tools, "add_generation_prompt": prompt, "date_string": "26 Jul 2024"}
        return reference.ask("render", model=model, template=path, messages=messages[:count], **options)

    assert ours == [(render(index, True), render(index + 1, False)) for index in replies]
