"""A model's chat template, rendered in a sandbox by Hugging Face's conventions."""

import json
import re
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from harness.models.tokenizers.conversation import BadRecord, Conversation, Message
from harness.models.tokenizers.vocabulary import named_tokens, tokenizer_settings
from harness.recipe.encoding import read_text
from netprobe.support.errors import InputError

_PROBE = "probe7391"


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
        self._ignored = self._find_ignored()

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool) -> str:
        variables = {**self._variables, "messages": messages, "tools": tools, "add_generation_prompt": prompt}
        try:
            # `Template.render` merges its globals each time, which takes as long as a short template does.
            context = Context(self._template.environment, variables, None, self._template.blocks)
            return "".join(self._template.root_render_func(context))
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise BadRecord(f"the chat template in {self._file} cannot render this record: {error}") from None

    def split(self, conversation: Conversation, enough: int) -> list[list[str]]:
        """Each example's text as context, reply, context, reply...

        A template that rewrites earlier turns (dropping their reasoning, say) gives one example for each reply.
        Turns after the first `enough` characters are not rendered: each rendering costs as much as all before it.
        """
        messages, trained, tools = conversation
        self._refuse_ignored(conversation)
        examples: list[list[str]] = []
        so_far = ""
        for index in trained:
            prompt = self.render(messages[:index], tools, prompt=True)
            whole = self.render(messages[: index + 1], tools, prompt=False)
            if not whole.startswith(prompt):
                raise BadRecord(
                    f"the chat template in {self._file} does not start a reply with its own generation prompt, so the "
                    "reply's tokens cannot be told apart. Set data.chat_template to a Jinja file that does."
                )
            if not examples or not prompt.startswith(so_far):
                examples.append([])
                so_far = ""
            examples[-1] += [prompt[len(so_far) :], whole[len(prompt) :]]
            so_far = whole
            if len(whole) > enough:
                break
        return examples

    def _find_ignored(self) -> set[str]:
        """Templates pass over what they do not know in silence; ERNIE 4.5's own does so with tools."""
        user, reply = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
        function = {"name": _PROBE, "description": "c", "arguments": {}, "parameters": {"properties": {}}}
        call = {"type": "function", "function": function}
        probes: dict[str, tuple[list[Message], list[Any] | None]] = {
            "system": ([{"role": "system", "content": _PROBE}, user, reply], None),
            "tool": ([user, reply, {"role": "tool", "content": _PROBE}, reply], None),
            "tool_calls": ([user, {**reply, "tool_calls": [call]}], None),
            "reasoning_content": ([user, {**reply, "reasoning_content": _PROBE}], None),
            "tools": ([user, reply], [call]),
        }
        ignored = set()
        for feature, (messages, tools) in probes.items():
            try:
                if _PROBE not in self.render(messages, tools, prompt=False):
                    ignored.add(feature)
            except BadRecord:
                continue  # A template that objects will do so for the real record too.
        return ignored

    def _refuse_ignored(self, conversation: Conversation) -> None:
        used = {"tools"} if conversation.tools else set()
        for message in conversation.messages:
            used.update(message, (message["role"],))
        if lost := used & self._ignored:
            raise BadRecord(
                f"the chat template in {self._file} leaves out this record's {' and '.join(map(repr, sorted(lost)))}. "
                "Write that into the turns' content, or set data.chat_template to a Jinja file that renders it."
            )
