"""Plain text to tokens, for pretraining. It needs no chat template, which a base model may lack."""

import re
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.models.config import read_json_object
from harness.models.tokenizers.vocabulary import load_vocabulary, named_tokens, tokenizer_settings
from netprobe.support.errors import InputError


class PlainTokenizer:
    def __init__(self, model_dir: Path) -> None:
        self._folder, self._vocabulary = model_dir, load_vocabulary(model_dir)
        specials, named = self._vocabulary.specials, named_tokens(tokenizer_settings(model_dir))
        if named.get("eos_token") not in specials:
            raise InputError(
                f"{model_dir / 'tokenizer_config.json'}: there is no eos_token to end a document with. Add it, or copy "
                "the model's own tokenizer files here."
            )
        self.eos_id = specials[named["eos_token"]].id
        self.bos_ids = [specials[named["bos_token"]].id] if named.get("bos_token") in specials else []
        """The BOS, or nothing if the model has none."""
        self._spellings = {special.id: spelling for spelling, special in specials.items()}
        self._special = re.compile("|".join(map(re.escape, specials)))

    @property
    def stop_ids(self) -> list[int]:
        """The EOS, and any other token at which the model's generation config stops."""
        file = self._folder / "generation_config.json"
        listed: Any = read_json_object(file).get("eos_token_id") if file.exists() else None
        stops = [self.eos_id, *(listed if isinstance(listed, list) else [listed])]
        return [token for token in dict.fromkeys(stops) if token is not None]

    def encode(self, texts: list[str], *, opening: bool) -> list[list[int]]:
        """Tokenise texts that open a document, or that continue one. Text never becomes a special token."""
        encoded = self._vocabulary.encode(texts, opening=opening)
        return [
            ids if self._spellings.keys().isdisjoint(ids) else self._encode_apart(text, opening)
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def _encode_apart(self, text: str, opening: bool) -> list[int]:
        """Sentencepiece finds some special tokens in any text, so cut the text after the first character of each."""
        cuts = [match.start() + 1 for match in self._special.finditer(text)]
        first, *rest = (text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))
        runs = self._vocabulary.encode([first], opening=opening) + self._vocabulary.encode(rest, opening=False)
        return [token for run in runs for token in run]

    def prompt_ids(self, text: str) -> list[int]:
        """Return the start of a document, for the model to continue."""
        return self.bos_ids + self.encode([text], opening=True)[0]

    def decode(self, ids: list[int], *, specials: bool = False) -> str:
        """Special tokens are left out unless `specials` is set."""
        text = ""
        for special, run in groupby(ids, self._spellings.__contains__):
            if not special:
                text += self._vocabulary.decode(list(run))
            elif specials:
                text += "".join(self._spellings[token] for token in run)
        return text
