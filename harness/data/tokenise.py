"""One data file into a token folder (see `harness.data.store`), in chunks, so that memory does not grow with it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from harness.data.readers.conversations import read_conversations
from harness.data.readers.labelled import read_labelled
from harness.data.readers.records import parse_all
from harness.data.readers.text import TextFile, open_text
from harness.data.store import MARK
from harness.models.tokenizers.chat import ChatTokenizer, Parts
from harness.models.tokenizers.wordpiece import WordPiece
from harness.protocol.events import Progress, emit
from harness.recipe.data import Data
from netprobe.support.errors import InputError

CHUNK_RECORDS = 2000
CHUNK_CHARACTERS = 1 << 19
SHOWN_LINES = 5
MAX_CLASSES = 100_000
Item = TypeVar("Item")


class _Writer:
    """Appends examples, and counts the records that did not go in as they were."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._files = [stack.enter_context((folder / name).open("wb")) for name in ("tokens", "ends", "targets")]
        self._examples: list[Parts] = []
        self._targets: list[int] = []
        self._tokens = 0
        self.summary: dict[str, Any] = {"records": 0, "longest_record": 0, "notes": {}}

    def add(self, parts: Parts, target: int) -> None:
        """Every second part is marked."""
        self._examples.append(parts)
        self._targets.append(target)

    def note(self, what: str, line: int) -> None:
        note = self.summary["notes"].setdefault(what, {"count": 0, "lines": []})
        note["count"] += 1
        if len(note["lines"]) < SHOWN_LINES:
            note["lines"].append(line)

    def flush(self) -> None:
        parts = list(chain.from_iterable(self._examples))
        sizes = np.fromiter(map(len, parts), np.int64, len(parts))
        tokens = np.fromiter(chain.from_iterable(parts), "<u4", int(sizes.sum()))
        tokens |= np.repeat(np.resize(np.array([0, MARK], np.uint32), len(parts)), sizes)
        last_parts = np.cumsum([len(example) for example in self._examples], dtype=np.int64) - 1
        ends = (self._tokens + np.cumsum(sizes)[last_parts]).astype("<i8")
        for file, array in zip(self._files, (tokens, ends, np.array(self._targets, "<i4")), strict=True):
            file.write(array.tobytes())
        self._tokens += len(tokens)
        self.summary["largest_id"] = max(self.summary.get("largest_id", 0), int((tokens & (MARK - 1)).max(initial=0)))
        self._examples, self._targets = [], []

    def admit(self, place: str, line: int, length: int, limit: int, policy: str) -> bool:
        """Whether an example goes in, cut to `limit` if need be."""
        if length > self.summary["longest_record"]:
            self.summary["longest_record"] = length
        if length <= limit or policy == "truncate":
            return True
        if policy == "error":
            raise InputError(
                f"{place}:{line}: the record has at least {length} tokens, and a sequence holds {limit}. "
                "Shorten it, raise data.max_length, or set data.too_long to truncate or skip."
            )
        self.note("too-long", line)
        return False


def _chunks(file: TextFile, items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    characters = 0
    label = f"tokenising {Path(file.path).name}"
    for item in items:
        chunk.append(item)
        characters += size(item)
        if len(chunk) >= CHUNK_RECORDS or characters >= CHUNK_CHARACTERS:
            yield chunk
            emit(Progress(label=label, done=min(file.position, file.size - 1), total=file.size, unit="B"))
            chunk, characters = [], 0
    yield chunk
    emit(Progress(label=label, done=file.size, total=file.size, unit="B"))


def _enough_characters(limit: int) -> int:
    """More text than fills a sequence. A tokenizer needs some 100 bytes a character, and a record may be 64 MiB."""
    return max(32 * limit, 1 << 16)


def _start(texts: list[str], enough: int) -> list[str]:
    if sum(map(len, texts)) <= enough:
        return texts
    return [
        text[: max(enough - before, 0)]
        for text, before in zip(texts, accumulate(map(len, texts), initial=0), strict=False)
    ]


def _length(tokens: int, characters: int, limit: int) -> int:
    """A record of which only the start was tokenised is too long, however few tokens that gave."""
    return max(tokens, limit + 1) if characters > _enough_characters(limit) else tokens


def tokenise_chat(
    path: str, data: Data, limit: int, tokenizer: ChatTokenizer, folder: Path, *, adds_eos: bool
) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        file, writer = stack.enter_context(open_text(path, data.encoding)), _Writer(folder, stack)
        enough = _enough_characters(limit)
        rendered = parse_all(path, read_conversations(file), partial(tokenizer.render, enough=enough))
        for chunk in _chunks(file, rendered, lambda record: sum(map(len, chain.from_iterable(record[1])))):
            encoded = iter(tokenizer.encode([_start(example, enough) for _, examples in chunk for example in examples]))
            writer.summary["records"] += len(chunk)
            for line, examples in chunk:
                if not examples:
                    writer.note("no-reply", line)
                for example in examples:
                    parts, characters = next(encoded), sum(map(len, example))
                    if adds_eos and characters <= enough:  # a reply that was cut has not ended
                        parts = tokenizer.with_eos(parts)
                    length = _length(sum(map(len, parts)), characters, limit)
                    if writer.admit(path, line, length, limit, data.too_long):
                        _add_chat(writer, line, _cut(parts, limit) if length > limit else parts, length > limit)
            writer.flush()
        return writer.summary


def _cut(parts: Parts, limit: int) -> Parts:
    """The first `limit` tokens, without context that no reply follows."""
    kept: Parts = []
    for context, reply in zip(parts[::2], parts[1::2], strict=True):
        limit -= len(context)
        if limit <= 0:
            break
        kept += [context, reply[:limit]]
        limit -= len(reply)
    return kept


def _add_chat(writer: _Writer, line: int, parts: Parts, was_cut: bool) -> None:
    # Nothing comes before an example's first token to predict it from.
    reply_tokens = sum(map(len, parts[1::2])) - (not parts[0]) if parts else 0
    if reply_tokens <= 0:
        writer.note("prompt-too-long" if was_cut else "no-reply", line)
        return
    if was_cut:
        writer.note("truncated", line)
    writer.add(parts, reply_tokens)


def tokenise_labelled(path: str, data: Data, limit: int, tokenizer: WordPiece, folder: Path) -> dict[str, Any]:
    labels: dict[str, dict[str, int]] = {}
    with contextlib.ExitStack() as stack:
        file, writer = stack.enter_context(open_text(path, data.encoding)), _Writer(folder, stack)
        records, enough = read_labelled(file, data.columns), _enough_characters(limit)
        for chunk in _chunks(file, records, lambda record: len(record[1].text) + len(record[1].pair or "")):
            firsts = tokenizer.encode([record.text[:enough] for _, record in chunk])
            seconds = tokenizer.encode([(record.pair or "")[:enough] for _, record in chunk])
            writer.summary["records"] += len(chunk)
            for (line, record), first, second in zip(chunk, firsts, seconds, strict=True):
                markers = 3 if second else 2
                length = _length(len(first) + len(second) + markers, len(record.text) + len(record.pair or ""), limit)
                if not first and not second:
                    writer.note("no-text", line)
                elif writer.admit(path, line, length, limit, data.too_long):
                    if length > limit:
                        writer.note("truncated", line)
                        first, second = _cut_longest_first(first, second, limit - markers)
                    label = labels.setdefault(record.label, {"index": len(labels), "line": line, "count": 0})
                    label["count"] += 1
                    parts = [
                        [tokenizer.cls_id, *first, tokenizer.sep_id],
                        [*second, tokenizer.sep_id] if second else [],
                    ]
                    writer.add(parts, label["index"])
            if len(labels) > MAX_CLASSES:
                raise InputError(
                    f"{path}: over {MAX_CLASSES} different labels. Is data.columns.label the right column?"
                )
            writer.flush()
        return writer.summary | {"labels": labels}


def _cut_longest_first(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    kept = min(len(second), max(room // 2, room - len(first)))
    return first[: room - kept], second[:kept]
