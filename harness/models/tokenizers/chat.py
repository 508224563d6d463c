"""Turn conversations into tokens, and keep the replies apart from their context.

Context and replies are tokenised apart, so that the model is trained on exactly the prompt tokens that it gets when it
generates. ERNIE's generation prompt ends in a space, which would otherwise merge with the reply's first word.
"""

import sys
from pathlib import Path
from typing import Any

from harness.models.tokenizers.conversation import Conversation
from harness.models.tokenizers.plain import BREAK, Tokenizer
from harness.models.tokenizers.template import ChatTemplate

Parts = list[list[int]]
"""The tokens of one example: context, reply, context, reply..."""


class ChatTokenizer(Tokenizer):
    def __init__(self, model_dir: Path | str, template: str | None = None) -> None:
        """`template` is the recipe's `data.chat_template`."""
        super().__init__(model_dir)
        self._template = ChatTemplate(self._folder, template)
        self._eos_id = self._named_ids.get("eos_token")
        self._strips = any(special.lstrip or special.rstrip for special in self._specials.values())

    @property
    def stop_ids(self) -> list[int]:
        """The template's end-of-turn marker, and the model's own end-of-text tokens."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        reply = self.encode(self.render(Conversation(turns, [1])))[0][-1]
        stops = [token for token in reply if token in self._spellings][-1:]
        return list(dict.fromkeys(stops + super().stop_ids))

    def with_eos(self, parts: Parts) -> Parts:
        """Add the tokenizer's EOS to an example's last reply, unless the template has put it there.

        ERNIE 4.5's template ends a reply with a marker at which a server with the base model's settings does not stop.
        """
        if self._eos_id is None or self._eos_id in parts[-1]:
            return parts
        return [*parts[:-1], [*parts[-1], self._eos_id]]

    def prompt_ids(self, text: str) -> list[int]:
        prompt = self._template.render([{"role": "user", "content": self._defuse(text)}], prompt=True)
        return self.encode([[prompt]])[0][0]

    def render(self, conversation: Conversation, enough: int = sys.maxsize) -> list[list[str]]:
        """Return the text of a conversation's examples (usually one). Only the template can add special tokens."""
        messages, trained, tools = conversation
        plain = (len(message) == 2 and not self._special.search(message["content"]) for message in messages)
        if tools or not all(plain):
            conversation = Conversation(self._defuse(messages), trained, self._defuse(tools))
        return self._template.split(conversation, enough)

    def encode(self, examples: list[list[str]]) -> list[Parts]:
        """Tokenise many examples at once. A batch uses all cores, and repeated text is tokenised only once."""
        texts: dict[bool, dict[str, list[int]]] = {True: {}, False: {}}
        layouts = []
        after_special = self._vocabulary.prefixes_every_part
        for example in examples:
            opening, layout = True, []
            for part in example:
                runs = []
                for index, piece in enumerate(self._pieces(part)):
                    if index % 2:
                        runs.append([self._specials[piece].id])
                        opening = after_special
                    elif piece:
                        runs.append(texts[opening].setdefault(piece, []))  # filled below
                        opening = False
                layout.append(runs)
            layouts.append(layout)
        for opening, pieces in texts.items():
            encoded = self._vocabulary.encode([piece.replace(BREAK, "") for piece in pieces], opening=opening)
            for (piece, run), ids in zip(pieces.items(), encoded, strict=True):
                forged = BREAK in piece and not self._spellings.keys().isdisjoint(ids)
                run += self._encode_apart(piece, opening) if forged else ids
        return [[[token for run in runs for token in run] for runs in layout] for layout in layouts]

    def _pieces(self, text: str) -> list[str]:
        """Split a text into plain text (at even positions) and special tokens (at odd ones)."""
        pieces = self._special.split(text)
        if self._strips:
            for index in range(1, len(pieces), 2):
                if self._specials[pieces[index]].lstrip:
                    pieces[index - 1] = pieces[index - 1].rstrip()
                if self._specials[pieces[index]].rstrip:
                    pieces[index + 1] = pieces[index + 1].lstrip()
        return pieces

    def _defuse(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._broken(value)
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse(item) for key, item in value.items()}
        return [self._defuse(item) for item in value] if isinstance(value, list) else value
