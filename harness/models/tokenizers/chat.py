"""Turn conversations into tokens, and keep the replies apart from their context.

Context and replies are tokenised apart, so that the model is trained on exactly the prompt tokens that it gets when it
generates. ERNIE's generation prompt ends in a space, which would otherwise merge with the reply's first word.
"""

import re
import sys
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.models.config import read_json_object
from harness.models.tokenizers.conversation import Conversation
from harness.models.tokenizers.template import ChatTemplate
from harness.models.tokenizers.vocabulary import load_vocabulary, named_tokens, tokenizer_settings

# Put inside a special token that a record's text spells, so that it stays text. No valid text has this character.
_BREAK = "\ud800"
Parts = list[list[int]]
"""The tokens of one example: context, reply, context, reply..."""


class ChatTokenizer:
    def __init__(self, model_dir: Path | str, template: str | None = None) -> None:
        """`template` is the recipe's `data.chat_template`."""
        self._folder = Path(model_dir)
        self._vocabulary = load_vocabulary(self._folder)
        self._template = ChatTemplate(self._folder, template)
        self._specials = self._vocabulary.specials
        self._spellings = {special.id: spelling for spelling, special in self._specials.items()}
        any_special = "|".join(map(re.escape, sorted(self._specials, key=len, reverse=True))) or "(?!)"
        self._special = re.compile(f"({any_special})")
        self._special_start = re.compile(f"(?={any_special})(.)", re.DOTALL)
        eos = self._specials.get(named_tokens(tokenizer_settings(self._folder)).get("eos_token", ""))
        self._eos_id = eos.id if eos else None
        self._strips = any(special.lstrip or special.rstrip for special in self._specials.values())

    @property
    def stop_ids(self) -> list[int]:
        """The template's end-of-turn marker, and the model's own end-of-text tokens."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        reply = self.encode(self.render(Conversation(turns, [1])))[0][-1]
        stops = [token for token in reply if token in self._spellings][-1:]
        if self._eos_id is not None:
            stops.append(self._eos_id)
        if (file := self._folder / "generation_config.json").exists():
            listed: Any = read_json_object(file).get("eos_token_id")
            stops += listed if isinstance(listed, list) else [listed]
        return [token for token in dict.fromkeys(stops) if token is not None]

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

    def decode(self, ids: list[int], *, specials: bool = False) -> str:
        """Special tokens are left out unless `specials` is set."""
        text = ""
        for special, run in groupby(map(int, ids), self._spellings.__contains__):
            if not special:
                text += self._vocabulary.decode(list(run))
            elif specials:
                text += "".join(self._spellings[token] for token in run)
        return text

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
            encoded = self._vocabulary.encode([piece.replace(_BREAK, "") for piece in pieces], opening=opening)
            for (piece, run), ids in zip(pieces.items(), encoded, strict=True):
                forged = _BREAK in piece and not self._spellings.keys().isdisjoint(ids)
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

    def _encode_apart(self, piece: str, opening: bool) -> list[int]:
        """Sentencepiece finds its user-defined symbols in any text, unless they are cut in two."""
        first, *rest = piece.split(_BREAK)
        runs = self._vocabulary.encode([first], opening=opening) + self._vocabulary.encode(rest, opening=False)
        return [token for run in runs for token in run]

    def _defuse(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special_start.sub(rf"\1{_BREAK}", value) if self._special.search(value) else value
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse(item) for key, item in value.items()}
        return [self._defuse(item) for item in value] if isinstance(value, list) else value
