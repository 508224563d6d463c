"""Plain text to tokens and back. This needs no chat template, which a base model may lack."""

import re
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.models.config import read_json_object
from harness.models.tokenizers.vocabulary import load_vocabulary, named_tokens, tokenizer_settings
from netprobe.support.errors import InputError

BREAK = "\ud800"
"""Put inside a special token that a record's text spells, so that it stays text. No valid text has this character."""


class Tokenizer:
    """What documents and conversations have in common: special tokens, which no text may turn into."""

    def __init__(self, model_dir: Path | str) -> None:
        self._folder = Path(model_dir)
        self._vocabulary = load_vocabulary(self._folder)
        self._specials = self._vocabulary.specials
        self._spellings = {special.id: spelling for spelling, special in self._specials.items()}
        any_special = "|".join(map(re.escape, sorted(self._specials, key=len, reverse=True))) or "(?!)"
        self._special = re.compile(f"({any_special})")
        self._special_start = re.compile(f"(?={any_special})(.)", re.DOTALL)
        named = named_tokens(tokenizer_settings(self._folder))
        self._named_ids = {name: self._specials[text].id for name, text in named.items() if text in self._specials}

    @property
    def stop_ids(self) -> list[int]:
        """The EOS, and any other token at which the model's generation config stops."""
        file = self._folder / "generation_config.json"
        listed: Any = read_json_object(file).get("eos_token_id") if file.exists() else None
        stops = [self._named_ids.get("eos_token"), *(listed if isinstance(listed, list) else [listed])]
        return [token for token in dict.fromkeys(stops) if token is not None]

    def decode(self, ids: list[int], *, specials: bool = False) -> str:
        """Special tokens are left out unless `specials` is set."""
        text = ""
        for special, run in groupby(map(int, ids), self._spellings.__contains__):
            if not special:
                text += self._vocabulary.decode(list(run))
            elif specials:
                text += "".join(self._spellings[token] for token in run)
        return text

    def _broken(self, text: str) -> str:
        return self._special_start.sub(rf"\1{BREAK}", text) if self._special.search(text) else text

    def _encode_apart(self, broken: str, opening: bool) -> list[int]:
        """Sentencepiece finds its user-defined symbols in any text, unless they are cut in two."""
        first, *rest = broken.split(BREAK)
        runs = self._vocabulary.encode([first], opening=opening) + self._vocabulary.encode(rest, opening=False)
        return [token for run in runs for token in run]


class PlainTokenizer(Tokenizer):
    """For pretraining."""

    def __init__(self, model_dir: Path) -> None:
        super().__init__(model_dir)
        if "eos_token" not in self._named_ids:
            raise InputError(
                f"{model_dir / 'tokenizer_config.json'}: there is no eos_token to end a document with. Add it, or copy "
                "the model's own tokenizer files here."
            )
        self.eos_id = self._named_ids["eos_token"]
        self.bos_ids = [self._named_ids["bos_token"]] if "bos_token" in self._named_ids else []
        """The BOS, or nothing if the model has none."""

    def encode(self, texts: list[str], *, opening: bool) -> list[list[int]]:
        """Tokenise texts that open a document, or that continue one. Text never becomes a special token."""
        encoded = self._vocabulary.encode(texts, opening=opening)
        return [
            ids if self._spellings.keys().isdisjoint(ids) else self._encode_apart(self._broken(text), opening)
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def prompt_ids(self, text: str) -> list[int]:
        """Return the start of a document, for the model to continue."""
        return self.bos_ids + self.encode([text], opening=True)[0]
