"""What the benchmarks make of their measurements. Nothing is timed here."""

import contextlib
import re
import sys
import time

import psutil
import pytest

from benchmarks.__main__ import NAMES, PAGE, with_tables
from benchmarks.fault_cases import GROUPS
from benchmarks.fault_outcomes import FaultOutcome, NodeEnd, judge, loses, summary
from benchmarks.throughput import mean_and_interval
from benchmarks.turns import OWN_CLOCK, started, tokens_per_second
from tests.rigs.commands import clean_env, wait_until

TRAINED = NodeEnd(0, "collective: rank 0 sum 2 at 104.2\n")
WARNING = "warning [tcp-blocked] node 1: behind a firewall\n  fix: Open the firewall.\n"
NAMED, VAGUE, RUNNING = NodeEnd(3, "error: a firewall drops it"), NodeEnd(1, "Broken pipe"), NodeEnd(None, "firewall")
STEPPER = """
import json, os, pathlib, time
pathlib.Path("pid").write_text(str(os.getpid()))
for step in range(1, 3000):
    with open("metrics.jsonl", "a") as file:
        print(json.dumps({"step": step, "tokens": 10 * step}), file=file)
    time.sleep(0.02)
"""


@pytest.mark.parametrize(
    ("cause", "nodes", "cell"),
    [
        ("firewall", [TRAINED, TRAINED], "trains, 4 s"),
        ("firewall", [NAMED, NAMED], "names the cause, 9 s"),
        ("firewall", [NAMED, VAGUE], "names the cause, 9 s (on 1 of 2 nodes)"),
        ("firewall", [VAGUE, TRAINED], "misleads, 9 s"),
        ("firewall", [NodeEnd(0, ""), NodeEnd(0, "")], "misleads, 9 s"),
        ("firewall", [NodeEnd(4, WARNING + "Broken pipe")] * 2, "misleads, 9 s"),
        ("firewall", [NodeEnd(1, "[W1225 14:51:46 socket.cpp:207] a firewall?\nBroken pipe")] * 2, "misleads, 9 s"),
        ("firewall", [RUNNING, VAGUE], "hangs"),
        ("firewall", [RUNNING, NAMED], "hangs (1 of 2 nodes names it)"),
        (None, [TRAINED, NodeEnd(0, WARNING + TRAINED.output)], "trains, 4 s, **false alarm**"),
        (None, [NAMED, NAMED], "misleads, 9 s, **false alarm**"),
    ],
)
def test_only_an_error_names_a_cause_and_one_running_node_is_a_hang(cause, nodes, cell):
    assert str(judge(cause, nodes, started=100, ended=109)) == cell


def test_a_worse_or_clearly_slower_outcome_is_a_loss():
    hangs, fast, slow = FaultOutcome("hangs"), FaultOutcome("trains", 5), FaultOutcome("trains", 6.5)
    assert loses([hangs, slow, FaultOutcome("names the cause", 1)]) and loses([fast, hangs, slow])
    assert not loses([slow, hangs, fast]) and not loses([fast, fast, FaultOutcome("trains", 5.9)])
    assert "| trains | 1 | 0 | 1 |" in summary([("a", [slow, hangs, fast])], [])


@pytest.mark.parametrize("name", NAMES)
def test_a_benchmark_replaces_its_own_tables_and_nothing_else(name):
    page = PAGE.read_text()
    changed = with_tables(page, name, "| new \\1 |")
    before, after = changed.split("\n| new \\1 |\n\n")
    assert page.startswith(before) and page.endswith(after)
    assert [other for other in NAMES if f"`make bench ONLY={other}`:" not in changed] == [name]


def test_the_page_has_a_row_for_every_fault():
    assert [
        case.name for group in GROUPS.values() for case in group if f"| {case.name} |" not in PAGE.read_text()
    ] == []


def test_no_cause_is_named_by_echoing_the_command_line():
    faults = [case for group in GROUPS.values() for case in group if case.cause]
    assert [case.name for case in faults if re.search(case.cause, " ".join([case.mishap, *case.overrides]))] == []


def test_a_job_s_children_run_only_in_its_turns_and_end_with_it(tmp_path):
    command = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, STEPPER]
    with started(command, tmp_path, clean_env(), tmp_path / "metrics.jsonl") as runner:
        worker = psutil.Process(int((tmp_path / "pid").read_text()))
        for step in (2, 10):
            wait_until(lambda: worker.status() == psutil.STATUS_STOPPED, "the worker to be stopped", 10)
            runner.advance_to(step)
        assert runner.tokens(2, 4) == 20 + 30 + 40
    with contextlib.suppress(psutil.NoSuchProcess):  # whether an orphan is reaped is up to the machine's init
        wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE, "the worker to end", 10)


def test_a_worker_s_own_clock_leaves_out_the_time_between_its_turns(tmp_path):
    script = """import time
while True:
    time.sleep(0.05)
    with open("metrics.jsonl", "a") as file:
        print(time.monotonic_ns() / 1e9 - time.monotonic(), file=file)
"""
    command, metrics = [sys.executable, "-c", script, "harness.training"], tmp_path / "metrics.jsonl"
    with started(command, tmp_path, {**clean_env(), "PYTHONPATH": str(OWN_CLOCK)}, metrics) as runner:
        for _ in range(2):
            time.sleep(0.3)
            runner.advance_to(runner.step + 10)
    left_out = list(map(float, metrics.read_text().split()))
    assert left_out[0] <= 0 and left_out[-1] > 0.55


def test_a_job_that_fails_shows_its_output_and_gives_no_figure(tmp_path):
    command = ["sh", "-c", "echo no such model; exit 2"]
    with (
        pytest.raises(SystemExit, match=r"no such model\n.*did not reach step 1"),
        started(command, tmp_path, clean_env(), tmp_path / "metrics.jsonl"),
    ):
        pass


def test_the_warm_up_is_not_counted_and_the_jobs_take_turns_until_each_is_done():
    turns = []

    class Steady:
        def __init__(self, turns_in_a_step):
            self._length, self._turns, self.step = turns_in_a_step, 0, 1

        def advance_to(self, step, most_s=None):
            if not most_s:
                self.step = step
                return 1000
            turns.append(self._length)
            self._turns += 1
            self.step += self._turns % self._length == 0
            return 1

        def tokens(self, first_step, last_step):
            return 100 * (last_step - first_step + 1)

    assert tokens_per_second([Steady(1), Steady(2)], last_step=4) == [100, 50]
    assert turns == [1, 2, 1, 2, 2, 2]


def test_the_interval_is_student_s():
    mean, low, high = mean_and_interval([0.98, 1.0, 1.02, 0.98, 1.0, 1.02])
    assert (mean, high - mean, mean - low) == pytest.approx((1, 0.01877, 0.01877), abs=1e-5)
