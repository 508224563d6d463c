"""Collect all that a log says about failures, and tell what the job survived from what it did not."""

import re
from collections import Counter
from dataclasses import dataclass

from harness.diagnosis.endings import ProcessEnd, ending_at, is_launchers
from harness.diagnosis.lines import MILD, Line, by_source, plain_lines
from harness.diagnosis.signature import Signature
from harness.diagnosis.signatures import is_alarming, match_signature
from harness.diagnosis.tracebacks import Raised, find_exceptions

STEPS_AFTER_TRACEBACK = 30
"""A dying script may still print some steps after its traceback, because its standard output is buffered."""
_NEAR_ABORT = range(-6, 3)
_PROGRESS = r"(?i)(?:\b|_)(?:steps?|iters?|iteration|epochs?|loss|batch)\b|it/s|s/it"
_FINISHED = (
    r"(?i)\btraining (?:is )?(?:finished|completed?|done)\b|finished training|Pod completed|exits successfully"
    r"|LAUNCH INFO .{0,30}Exit code 0|^(?:all )?(?:done|finished)[.!]?$"
)


@dataclass(frozen=True)
class Known:
    """A line that has a signature."""

    line: Line
    signature: Signature

    @property
    def mild(self) -> bool:
        """Whether the line calls itself a warning, or says that the program goes on."""
        return bool(re.search(MILD, self.line.text))


class Clues:
    """The exceptions, endings and known lines of one log. Each list is in the log's order."""

    def __init__(self, raw: list[str]) -> None:
        self.lines = plain_lines(raw)
        self.exceptions: list[Raised] = []
        self.endings: list[ProcessEnd] = []
        self.known: list[Known] = []
        self.launcher_raised: Raised | None = None
        self._streams = by_source(self.lines)
        self._steps_after: dict[int, int] = {}
        self._finished_after: set[int] = set()
        for stream in self._streams.values():
            self._read(stream)
            self._count_progress(stream)
        for clues in (self.exceptions, self.endings, self.known):
            clues.sort(key=lambda clue: clue.line.at)

    def survived(self, line: Line, steps: int = 2) -> bool:
        """Return whether the process that printed this line went on for some steps, or to its end."""
        return self._steps_after[line.at] >= steps or self.finished_after(line)

    def finished_after(self, line: Line) -> bool:
        return line.at in self._finished_after

    def explanation(self, general: Signature, line: Line) -> Known | None:
        """Return the most exact line that says why the error of `line` happened. It may stand before or after it."""
        for each in self.known:
            explains = general.symptom in each.signature.explains
            if explains and each.line.may_share_process(line) and not self.survived(each.line):
                return self.explanation(each.signature, each.line) or each
        return None

    def around(self, line: Line, before: int, after: int) -> list[Line]:
        """Return the line with its neighbours that may be from the same process."""
        stream = [each for each in self.lines if each.may_share_process(line)]
        index = stream.index(self.lines[line.at])
        return stream[max(index - before, 0) : index + after + 1]

    def _read(self, stream: list[Line]) -> None:
        exceptions = find_exceptions(stream)
        ignored = {line.at for raised in exceptions if raised.origin == "ignored" for line in raised.lines}
        last_words: dict[int, Known] = {}
        aborts: list[int] = []
        for index, line in enumerate(stream):
            # Source code in a traceback, and a launcher's dump of the environment, may hold any words.
            quotes_code = index > 0 and line.text.startswith("    ") and 'File "' in stream[index - 1].text
            if line.at in ignored or quotes_code or line.text.startswith("env {") or not is_alarming(line.text):
                continue
            following = [each.text for each in stream[index + 1 : index + 7]]
            if ending := ending_at(line, " ".join(following)):
                self.endings.append(ending)
                if ending.own and ending.signal == "SIGABRT":
                    aborts.append(index)
            signature = match_signature(line.text, "\n".join(following[:2]))
            if signature and not signature.only_raised:
                self.known.append(Known(line, signature))
            elif signature and not re.search(MILD, line.text):
                last_words[index] = Known(line, signature)
        # Native code raises nothing: it prints its error and aborts.
        near = {index + distance for index in aborts for distance in _NEAR_ABORT}
        self.known += [known for index, known in last_words.items() if index in near]
        for raised in exceptions:
            if is_launchers(raised, self.endings):
                self.launcher_raised = raised
            elif raised.origin != "ignored":
                self.exceptions.append(raised)

    def _count_progress(self, stream: list[Line]) -> None:
        """Steps are lines that differ only in their numbers. The prose around a pasted log has none."""
        shapes: Counter[str] = Counter()
        steps, finished = 0, False
        progress, end = re.compile(_PROGRESS), re.compile(_FINISHED)
        for line in reversed(stream):
            self._steps_after[line.at] = steps
            if finished:
                self._finished_after.add(line.at)
            if progress.search(line.text) and not re.search(r'File "|^ {4}|Error|Kill', line.text):
                shapes[shape := re.sub(r"[\W\d]+", "", line.text)] += 1
                steps = max(steps, shapes[shape])
            finished = finished or bool(end.search(line.text))
