"""Tell a field that holds free text from one that holds an id, a number or one of a few categories."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

_MOST_WORDS = 64
_SAMPLED_VALUES = 200
# Thai, Japanese and Chinese have no spaces. Two of their characters count as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]*")
_CODE = re.compile(r"[!-~]*[0-9_/:@][!-~]*")


def count_words(text: str) -> int:
    """Count up to 64 words. An id, a number, a path or a URL that stands alone has none."""
    start = text[:1000].strip()
    if " " not in start and _CODE.fullmatch(start[:200]):
        return 0
    words = (word for word in _WORD.findall(start) if any(map(str.isalnum, word)))
    return sum(1 for _ in islice(words, _MOST_WORDS))


def texts_in(value: object) -> Iterator[str]:
    """Yield each text in a JSON value."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict | list):
            waiting += item.values() if isinstance(item, dict) else item


@dataclass(frozen=True)
class Bar:
    """How much a field must hold to count as free text."""

    words: int
    """One value of so many words is enough."""
    phrases: int | None
    """So is this number of different values with two or more words, if most values differ. None: never."""


@dataclass
class Values:
    """What one field has held, as far as the records lack it elsewhere."""

    bar: Bar
    example: str = ""
    most_words: int = 0
    sample: list[tuple[int, int]] = field(default_factory=list)
    """The hash and the number of words of its first values."""

    def add(self, text: str) -> None:
        if len(self.sample) == _SAMPLED_VALUES and len(text) < self.bar.words:
            return
        words = count_words(text)
        if words > self.most_words:
            self.example, self.most_words = text[:40], words
        if len(self.sample) < _SAMPLED_VALUES:
            self.sample.append((hash(text), words))

    @property
    def has_long_text(self) -> bool:
        return self.most_words >= self.bar.words

    @property
    def is_free_text(self) -> bool:
        if self.has_long_text or self.bar.phrases is None:
            return self.has_long_text
        different = [words for _, words in set(self.sample) if words]
        # A few single words may well be the names of categories.
        is_enough = sum(words > 1 for words in different) >= self.bar.phrases or len(different) >= 20
        return is_enough and 2 * len(different) > len(self.sample)
