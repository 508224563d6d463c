"""A byte-level BPE tokenizer with ERNIE 4.5's special tokens and turn format, in Hugging Face's files."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from netprobe.support.files import write_json

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|begin_of_sentence|>", "<|end_of_sentence|>"]
CHAT_TEMPLATE = (
    "<|begin_of_sentence|>{% for turn in messages %}"
    "{% if turn['role'] == 'system' %}{{ turn['content'] + '\\n' }}"
    "{% elif turn['role'] == 'user' %}{{ 'User: ' + turn['content'] + '\\n' }}"
    "{% elif turn['role'] == 'assistant' %}Assistant: {{ turn['content'] }}<|end_of_sentence|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}Assistant: {% endif %}"
)
BASE_SIZE = len(SPECIAL_TOKENS) + 256


def _byte_alphabet() -> list[str]:
    """List each byte's character: itself if it is printable, else the next free one from U+0100."""
    spare = iter(range(256, 512))
    return [chr(b if chr(b).isprintable() and b != ord(" ") else next(spare)) for b in range(256)]


def _learn_merges(corpus: Iterable[str], count: int) -> list[tuple[str, str]]:
    alphabet = _byte_alphabet()
    words = Counter(word for text in corpus for word in re.findall(r" ?[^\W\d]+| ?\d+| ?[^\w\s]+", text))
    spelled = {" ".join(alphabet[b] for b in word.encode()): times for word, times in words.items()}
    merges: list[tuple[str, str]] = []
    while len(merges) < count:
        pairs: Counter[tuple[str, str]] = Counter()
        for word, times in spelled.items():
            for pair in pairwise(word.split(" ")):
                pairs[pair] += times
        if not pairs:
            break
        merges.append(pairs.most_common(1)[0][0])
        pattern = re.compile(rf"(?<![^ ]){re.escape(' '.join(merges[-1]))}(?![^ ])")
        spelled = {pattern.sub(lambda match: match[0].replace(" ", ""), word): n for word, n in spelled.items()}
    return merges


def write_tokenizer(folder: Path, vocab_size: int, corpus: Iterable[str]) -> None:
    merges = _learn_merges(corpus, vocab_size - BASE_SIZE)
    tokens = dict.fromkeys([*SPECIAL_TOKENS, *_byte_alphabet(), *map("".join, merges)])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(SPECIAL_TOKENS)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [" ".join(pair) for pair in merges],
        },
    }
    write_json(folder / "tokenizer.json", tokenizer)
    names = dict(zip(("pad_token", "bos_token", "eos_token", "cls_token", "sep_token"), SPECIAL_TOKENS, strict=True))
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", **names, "chat_template": CHAT_TEMPLATE},
    )
