"""A warning is a row of the timeline, and changes none of its spans."""

from types import SimpleNamespace

from harness.report.sources import TimelineEntry
from harness.report.timeline import history_of


def test_work_before_a_warning_is_lost_in_the_failure_after_it():
    warning = TimelineEntry(40, "warning", code="node-slow", where="node 2 (c)", message="is slow")
    events = [TimelineEntry(0, "begin"), TimelineEntry(10, "checkpoint"), warning, TimelineEntry(50, "failure")]
    history = history_of(SimpleNamespace(events=[*events, TimelineEntry(51, "end")], status=None, own_script=False))
    assert {phase: seconds for phase, _, seconds in history.totals} == {"training": 10, "lost": 40, "recovering": 1}
    assert (history.rows[2].offset, history.rows[2].text) == (40, "Warning [node-slow] node 2 (c): is slow")
