"""Keep what matters of a log of any length, in bounded memory: its end, and the lines around each kind of error."""

import re
from collections import deque
from dataclasses import dataclass

from harness.diagnosis.endings import ending_at
from harness.diagnosis.lines import EXCEPTION_NAME, Line
from harness.diagnosis.signatures import is_alarming, match_signature, warnings_in
from netprobe.support.terminal import printable

LONGEST_LINE = 8000
_BEFORE, _AFTER = 60, 40
_MOST_KINDS = 64
_MOST_SHAPES = 20_000
_MOST_EXAMINED = 200
"""Of the lines that are added at once. This limits the time that a flood of different errors can take."""
_TAIL_CHARACTERS = 2**19
_VARYING = b"0123456789abcdef"
"""A line's shape is what is left without these."""
_CODE = r"(?:\bcode|exitcode|status|signal|with error|Errno) ?[=:]? ?-?\d+"
"""A number that changes what a line means."""


@dataclass
class _Window:
    start: int
    end: int
    lines: list[str]


class Excerpts:
    """A line is examined only if its shape is new or was an error's, so a log of steps costs very little."""

    def __init__(self, tail_lines: int) -> None:
        self._tail: deque[str] = deque(maxlen=max(tail_lines, _BEFORE))
        self._count = 0
        self._shapes: set[int] = set()
        self._with_codes: set[int] = set()
        self._of_errors: set[int] = set()
        self._windows: dict[str, list[_Window]] = {}
        """The first and the last of each kind."""
        self._open: list[_Window] = []

    def add(self, lines: list[str]) -> None:
        if max(map(len, lines), default=0) > LONGEST_LINE:
            lines = [piece for line in lines for piece in _pieces(line)]
        self._open = [window for window in self._open if window.start + len(window.lines) < window.end]
        for window in self._open:
            window.lines += lines[: window.end - window.start - len(window.lines)]
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes, self._with_codes, self._of_errors = set(), set(), set()
        shapes = _shapes_of(lines)
        for index in self._new_and_alarming(lines, shapes):
            if kind := _kind_of(lines, index):
                self._of_errors.add(shapes[index])
                self._keep(kind, lines, index)
        for index in self._last_errors(shapes):
            if kind := _kind_of(lines, index):
                self._keep(kind, lines, index)
        self._tail.extend(lines[-(self._tail.maxlen or 0) :])
        excess = sum(map(len, self._tail)) - _TAIL_CHARACTERS
        while excess > 0:
            excess -= len(self._tail.popleft())
        self._count += len(lines)

    def lines(self) -> list[str]:
        """Return the lines that were kept, in order, and without colours."""
        kept = dict(enumerate(self._tail, self._count - len(self._tail)))
        for windows in self._windows.values():
            for window in windows:
                kept.update(enumerate(window.lines, window.start))
        return [printable(kept[number]) for number in sorted(kept)]

    def _last_errors(self, shapes: list[int]) -> list[int]:
        """A job may survive an error, and die of the same one later."""
        if not (again := self._of_errors.intersection(shapes)):
            return []
        last = {shape: index for index, shape in enumerate(shapes) if shape in again}
        return sorted(last.values())[-_MOST_KINDS:]

    def _new_and_alarming(self, lines: list[str], shapes: list[int]) -> list[int]:
        found = []
        if new := set(shapes) - self._shapes:
            self._shapes |= new
            first = dict(zip(reversed(shapes), reversed(range(len(shapes))), strict=True))
            found = [first[shape] for shape in new if is_alarming(lines[first[shape]])]
            self._with_codes.update(shapes[index] for index in found if re.search(_CODE, lines[index]))
        if not self._with_codes.isdisjoint(shapes):
            for index, shape in enumerate(shapes):
                if shape in self._with_codes:
                    with_code = hash((shape, *re.findall(_CODE, lines[index])))
                    if with_code not in self._shapes:
                        found.append(index)
                    self._shapes.add(with_code)
        found, half = sorted(set(found)), _MOST_EXAMINED // 2
        return found if len(found) <= _MOST_EXAMINED else found[:half] + found[-half:]

    def _keep(self, kind: str, lines: list[str], index: int) -> None:
        if kind not in self._windows and len(self._windows) >= _MOST_KINDS:
            kind = "others"
        earlier = list(self._tail)[index - _BEFORE :] if index < _BEFORE else []
        before = earlier + lines[max(index - _BEFORE, 0) : index]
        at = self._count + index
        window = _Window(at - len(before), at + _AFTER, before + lines[index : index + _AFTER])
        self._windows.setdefault(kind, [])[1:] = [window]
        self._open.append(window)


def _shapes_of(lines: list[str]) -> list[int]:
    text = "\n".join(lines).encode(errors="replace").translate(None, _VARYING)
    return list(map(hash, text.split(b"\n"))) if lines else []


def _kind_of(lines: list[str], index: int) -> str | None:
    line, following = printable(lines[index]), lines[index + 1 : index + 7]
    if known := match_signature(line, "\n".join(following[:2])) or next(iter(warnings_in(line)), None):
        return known.pattern
    if ending := ending_at(Line(0, line), " ".join(following)):
        return f"{ending.own} {ending.signal}"
    exception = re.search(rf"(?<![\w.])(?!Error){EXCEPTION_NAME}(?=:|$)", line) if "E" in line else None
    return exception[0] if exception else None


def _pieces(line: str) -> list[str]:
    """Cut a very long line, where possible between words."""
    pieces, start = [], 0
    while len(line) - start > LONGEST_LINE:
        end = line.rfind(" ", start + LONGEST_LINE // 2, start + LONGEST_LINE) + 1 or start + LONGEST_LINE
        pieces.append(line[start:end])
        start = end
    return [*pieces, line[start:]]
