"""The tokenizer of ERNIE 1.0 to 3.0, from `vocab.txt`. PaddleNLP's own imports Paddle and runs in pure Python."""

from pathlib import Path

from harness.models.tokenizers.vocabulary import named_tokens, tokenizer_settings
from netprobe.support.errors import InputError

# PaddleNLP, unlike transformers, makes a word of each of these: ￥5 is two words.
_SYMBOL = r"[\p{S}²º〇µØŋƱ]"


class WordPiece:
    def __init__(self, folder: Path) -> None:
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

        file, settings = folder / "vocab.txt", tokenizer_settings(folder)
        if any(folder.glob("*.model")):
            raise InputError(
                f"{folder}: models with a sentencepiece tokenizer (ernie-tiny, ERNIE-M) are not supported."
            )
        try:
            with file.open(encoding="utf-8") as lines:
                ids = {line.rstrip("\n"): index for index, line in enumerate(lines)}
        except (OSError, UnicodeError) as error:
            raise InputError(f"{file}: the vocabulary cannot be read ({error}). Copy the model's own here.") from None
        names = {"cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]", **named_tokens(settings)}
        if missing := [names[key] for key in ("cls_token", "sep_token", "unk_token") if names[key] not in ids]:
            raise InputError(f"{file}: the vocabulary lacks {missing[0]}. Copy the model's own here.")
        self.cls_id, self.sep_id = ids[names["cls_token"]], ids[names["sep_token"]]
        # Without added tokens, text that spells [SEP] stays text.
        self._tokenizer = Tokenizer(models.WordPiece(ids, unk_token=names["unk_token"]))
        self._tokenizer.normalizer = normalizers.BertNormalizer(lowercase=settings.get("do_lower_case", True))
        splits = [pre_tokenizers.BertPreTokenizer()]
        if not str(settings.get("tokenizer_class")).startswith("Bert"):
            splits.append(pre_tokenizers.Split(Regex(_SYMBOL), "isolated"))
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
        self._tokenizer.decoder = decoders.WordPiece()

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)
