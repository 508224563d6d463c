"""Where the time went, from timelines whose answer is worked out by hand. Each step takes 10 s."""

import pytest

from harness.runfolder.goodput import goodput_of
from harness.runfolder.timeline import TimelineEntry as At
from tests.report.runs import write_lines, write_run
from tests.report.test_report import text_of
from tests.rigs.commands import run_module

UNTIL_THE_FAULT = [
    At(105, "preflight", started=100),
    At(120, "begin", step=0),
    At(130, "rewind"),
    At(142, "pause", phase="save", seconds=2),
    At(147, "pause", phase="evaluate", seconds=5),
    At(150, "checkpoint", step=2),
]
"""Step 3 ends at 157."""
FAILED = [*UNTIL_THE_FAULT, At(217, "failure")]
RESTARTED = [At(218, "preflight", started=100), At(237, "begin", step=2)]
FINISHED = [At(247, "rewind", seconds=10), At(260, "pause", phase="save", seconds=3), At(260, "end")]
SHARED = {"start-up": 20, "evaluation": 5, "repeated steps": 10}


def spent(events, steps, alive_at=0.0):
    metrics = [{"step": step, "seconds": 10} for step in range(1, steps + 1)]
    return {term: seconds for term, seconds in goodput_of(events, metrics, alive_at).seconds.items() if seconds}


@pytest.mark.parametrize(
    ("events", "steps", "expected"),
    [
        ([*FAILED, *RESTARTED, *FINISHED], 4, {"kept steps": 40, "saves": 5, "detection": 60, "restarts": 20}),
        ([*FAILED, At(218, "end")], 3, {"kept steps": 20, "saves": 2, "detection": 60, "restarts": 1}),
        ([*FAILED, *RESTARTED], 3, {"kept steps": 20, "saves": 2, "detection": 60, "restarts": 20}),
        ([*UNTIL_THE_FAULT, *RESTARTED, *FINISHED], 4, {"kept steps": 40, "saves": 5, "detection": 61, "restarts": 19}),
    ],
    ids=["recovered", "failed", "before the first step of the restart", "node 0 was lost"],
)
def test_the_terms_add_up_to_the_wall_time(events, steps, expected):
    assert spent(events, steps) == SHARED | expected
    assert sum(spent(events, steps).values()) == events[-1].time - 100


def test_a_running_job_counts_until_its_last_sign_of_life():
    assert spent(UNTIL_THE_FAULT, 3, 158) == {"kept steps": 30, "start-up": 20, "saves": 2, "evaluation": 5, "other": 1}


def test_the_time_between_two_starts_is_left_out():
    again = [At(905, "preflight", started=900), At(910, "begin", step=2), At(920, "rewind"), At(920, "end")]
    result = spent([*UNTIL_THE_FAULT, At(150, "end"), *again], 3)
    assert (result["start-up"], sum(result.values())) == (30, 70)


def test_a_timeline_of_format_1_gives_no_figure():
    assert goodput_of([At(0, "preflight"), At(1, "begin"), At(20, "end")], [{"step": 1, "seconds": 10}]) is None


def test_status_and_the_report_show_it(tmp_path):
    write_lines(write_run(tmp_path) / "timeline.jsonl", map(vars, [*FAILED, *RESTARTED, *FINISHED]))
    write_lines(tmp_path / "metrics.jsonl", [{"step": step, "loss": 1, "seconds": 10} for step in range(1, 5)])
    status = run_module("harness", "status", tmp_path, cwd=tmp_path).stdout
    assert "25.0% of 0:02:40; start-up 12.5%, saves 3.1%, evaluation 3.1%, detection 37.5%, restarts 12.5%" in status
    assert "goodput 25.0%" in text_of(tmp_path, "verdict")
    assert "detection 1 min 00 s 37.5%" in text_of(tmp_path, "goodput")
