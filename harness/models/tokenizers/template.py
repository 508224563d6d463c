"""A model's chat template, rendered in a sandbox by Hugging Face's conventions."""

import json
import re
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from harness.models.tokenizers.conversation import BadRecord, Conversation, Message
from harness.models.tokenizers.vocabulary import named_tokens, tokenizer_settings
from harness.recipe.encoding import read_text
from netprobe.support.errors import InputError

_FEW_REPLIES = 8
_PROBE = "probe7391"
_USER, _REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_REASONING = "reasoning_content"
_REASONING_FIELDS = (_REASONING, "thoughts", "thinking", "reasoning")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and all that is not ASCII."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _find_source(folder: Path, settings: dict[str, Any], override: str | None) -> tuple[Path, str]:
    file = Path(override) if override else folder / "chat_template.jinja"
    if override or file.exists():
        try:
            return file, read_text(file)
        except (OSError, UnicodeError) as error:
            raise InputError(f"{file}: the chat template cannot be read ({error}).") from None
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry.get("name") == "default"), None)
    if not isinstance(source, str):
        raise InputError(f"{folder}: the model has no chat template. Set data.chat_template to a Jinja file.")
    return folder / "tokenizer_config.json", source


class ChatTemplate:
    def __init__(self, folder: Path, override: str | None = None) -> None:
        settings = tokenizer_settings(folder)
        self._file, source = _find_source(folder, settings, override)
        # The `generation` tag only marks replies, which are found here by comparing renderings.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        self._variables = {**environment.globals, **named_tokens(settings), "raise_exception": _refuse}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{self._file}: line {error.lineno} of the chat template: {error.message}") from None
        self._hides_reply_end = False
        if self._always_appends_prompt():
            self._make_prompt_optional(source)
        fields = (name for name in _REASONING_FIELDS if self._shows([_USER, {**_REPLY, name: _PROBE}]))
        self._reasoning_field = next(fields, _REASONING)
        self._ignored = self._find_ignored()

    def _always_appends_prompt(self) -> bool:
        """ERNIE 4.5 Thinking's template ends with the generation prompt, whatever `add_generation_prompt` says."""
        try:
            asked, answered = self.render([_USER], prompt=False), self.render([_USER, _REPLY], prompt=False)
            ignores_flag = asked == self.render([_USER], prompt=True)
            goes_on = self.render([_USER, _REPLY, _USER], prompt=False).startswith(answered)
        except BadRecord:
            return False
        shared_end = takewhile(lambda pair: pair[0] == pair[1], zip(asked[::-1], answered[::-1], strict=False))
        end_has_a_word = any(letter.isalpha() for letter, _ in shared_end)
        return ignores_flag and not goes_on and answered.startswith(asked) and end_has_a_word

    def _make_prompt_optional(self, source: str) -> None:
        """Put what follows the template's last loop under `if add_generation_prompt`.

        The rendered text alone cannot show where a turn's end stops and the prompt starts.
        """
        environment = self._template.environment
        tree = environment.parse(source)
        loops = [n for n, node in enumerate(tree.body, 1) if isinstance(node, nodes.For) or node.find(nodes.For)]
        end = max(loops, default=len(tree.body))
        tree.body[end:] = [nodes.If(nodes.Name("add_generation_prompt", "load"), tree.body[end:], [], [])]
        tree.set_lineno(1).set_environment(environment)
        self._template = environment.from_string(tree)
        self._hides_reply_end = self._always_appends_prompt()

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool) -> str:
        variables = {**self._variables, "messages": messages, "tools": tools, "add_generation_prompt": prompt}
        try:
            # `Template.render` merges its globals each time, which takes as long as a short template does.
            context = Context(self._template.environment, variables, None, self._template.blocks)
            return "".join(self._template.root_render_func(context))
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise BadRecord(f"the chat template in {self._file} cannot render this record: {error}") from None

    def split(self, conversation: Conversation, enough: int) -> list[list[str]]:
        """Return each example's text in parts: context, reply, context, reply, and so on.

        A template that rewrites earlier turns (dropping their reasoning, say) gives one example for each reply.
        Each of these is as long as all turns before it, so after `enough` characters only the last is rendered.
        """
        messages, trained, tools = conversation
        if self._hides_reply_end:
            raise InputError(
                f"{self._file}: the chat template always adds the generation prompt, so the end of a reply cannot be "
                "found. Put that part inside {% if add_generation_prompt %}, and name the file in data.chat_template."
            )
        self._refuse_ignored(conversation)
        if self._reasoning_field != _REASONING:
            messages = [
                {self._reasoning_field if key == _REASONING else key: value for key, value in message.items()}
                for message in messages
            ]
        if len(trained) > _FEW_REPLIES and (parts := self._split_turn_by_turn(messages, trained, tools)):
            return [parts]
        examples: list[list[str]] = []
        so_far = ""
        for index in trained:
            if len(so_far) > enough and index != trained[-1]:
                continue
            prompt, whole = self._before_and_after(messages[: index + 1], tools)
            if not examples or not prompt.startswith(so_far):
                examples.append([])
                so_far = ""
            examples[-1] += [prompt[len(so_far) :], whole[len(prompt) :]]
            so_far = whole
        return examples

    def _before_and_after(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, str]:
        """Render the messages up to their last one, which is a reply, and then with it."""
        prompt, whole = self.render(messages[:-1], tools, prompt=True), self.render(messages, tools, prompt=False)
        if not whole.startswith(prompt):
            raise BadRecord(
                f"the chat template in {self._file} does not start a reply with its own generation prompt, so the "
                "reply's tokens cannot be told apart. Set data.chat_template to a Jinja file that does."
            )
        return prompt, whole

    def _split_turn_by_turn(
        self, messages: list[Message], trained: list[int], tools: list[Any] | None
    ) -> list[str] | None:
        """Split a long conversation in linear time: render each turn after a short opening, not after all before it.

        Return None unless the parts add up to the whole conversation's text. They do not if the template numbers its
        turns, or rewrites earlier ones.
        """
        first_reply = next(index for index, message in enumerate(messages) if message["role"] == "assistant")
        opening = [message | {"content": message["content"][:100]} for message in messages[: first_reply + 1]]
        try:
            prompt, whole = self._before_and_after(messages[: trained[0] + 1], tools)
            parts, start = [prompt, whole[len(prompt) :]], self.render(opening, tools, prompt=False)
            for previous, index in pairwise(trained):
                prompt, whole = self._before_and_after(opening + messages[previous + 1 : index + 1], tools)
                if not prompt.startswith(start):
                    return None
                parts += [prompt[len(start) :], whole[len(prompt) :]]
            return parts if "".join(parts) == self.render(messages[: trained[-1] + 1], tools, prompt=False) else None
        except BadRecord:
            return None

    def _find_ignored(self) -> set[str]:
        """Find the parts of a record that this template leaves out without an error, as ERNIE 4.5's does tools."""
        user, reply = _USER, _REPLY
        function = {"name": _PROBE, "description": "c", "arguments": {}, "parameters": {"properties": {}}}
        call = {"type": "function", "function": function}
        probes: dict[str, tuple[list[Message], list[Any] | None]] = {
            "system": ([{"role": "system", "content": _PROBE}, user, reply], None),
            "tool": ([user, reply, {"role": "tool", "content": _PROBE}, reply], None),
            "tool_calls": ([user, {**reply, "tool_calls": [call]}], None),
            _REASONING: ([user, {**reply, self._reasoning_field: _PROBE}], None),
            "tools": ([user, reply], [call]),
        }
        return {feature for feature, probe in probes.items() if self._shows(*probe) is False}

    def _shows(self, messages: list[Message], tools: list[Any] | None = None) -> bool | None:
        """Whether the probe's text is rendered. None if the template raises an error, as it will for a real record."""
        try:
            return _PROBE in self.render(messages, tools, prompt=False)
        except BadRecord:
            return None

    def _refuse_ignored(self, conversation: Conversation) -> None:
        used = {"tools"} if conversation.tools else set()
        for message in conversation.messages:
            used.update(message, (message["role"],))
        if lost := used & self._ignored:
            advice = "Write that into the turns' content, or set data.chat_template to a Jinja file that renders it."
            if any(name.startswith("tool") for name in lost):
                advice += " `python -m harness init ernie45-0.3b-tools` writes one with tools."
            if _REASONING in lost:
                advice += " To train without the reasoning, list its field (`thoughts`, say) in data.ignore_fields."
            raise BadRecord(
                f"the chat template in {self._file} leaves out this record's {' and '.join(map(repr, sorted(lost)))}. "
                + advice
            )
