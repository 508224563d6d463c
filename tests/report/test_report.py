"""What report.html says, for each way in which a run can end."""

import html
import json
import re
import sys
from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness.report import write_report
from harness.report.layout import Layout
from harness.report.plots import MAX_POINTS, thin
from netprobe.records.findings import Finding
from tests.report.runs import FAILURE, FINISHED, preflight, write_lines, write_run
from tests.rigs.commands import run_module

FAILED = [(0, "preflight"), (1, "attempt"), (20, "begin"), (50, "checkpoint"), (60, "failure"), (61, "end")]
RECOVERED = [*FAILED[:-1], (61, "restart"), (62, "preflight"), (63, "attempt"), (70, "begin"), (100, "end")]
BLOCKED = Finding("tcp-blocked", "error", [1], "no NIC is reached", "Open the ports.")


def text_of(folder, part=None):
    page = write_report(folder).read_text()
    if part:
        page = re.search(rf'<(header|section) id="{part}".*?</\1>', page, re.S)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


@pytest.mark.parametrize(
    ("run", "said", "not_said"),
    [
        ({}, ["Finished at step 50 of 50", "of it training 80%"], "Fix"),
        (
            {"exit_code": 4, "events": FAILED, "failure": FAILURE},
            ["Training failed", "node 1 (p800-1), rank 9", FAILURE.fix],
            "Finished",
        ),
        (
            {"events": RECOVERED, "failure": FAILURE, "restarts": 1},
            ["after 1 restart", "of it training 60%"],
            "device-oom",
        ),
        (
            {
                "exit_code": 3,
                "events": [*FAILED, (900, "preflight"), (901, "end")],
                "failure": FAILURE,
                "report": preflight(2, [BLOCKED]),
            },
            ["Preflight failed", "Open the ports."],
            "device-oom",
        ),
        ({"exit_code": 143}, ["Stopped at step 50", "resumes from checkpoint-30"], "failed"),
        ({"exit_code": 2}, ["Bad input", "consoles"], "Finished"),
        ({"report": replace(preflight(2), coverage="nothing tested", paths=[])}, ["not tested"], "passed"),
    ],
    ids=["finished", "failed", "recovered", "a later preflight failed", "stopped", "bad input", "skipped preflight"],
)
def test_the_verdict_comes_first(tmp_path, run, said, not_said):
    verdict = text_of(write_run(tmp_path, **run), "verdict")
    assert all(words in verdict for words in said) and not_said not in verdict, verdict


@pytest.mark.parametrize(("age_s", "title"), [(5, "Running at step 50"), (3600, "No sign of life")])
def test_a_run_without_an_end_is_not_called_finished(tmp_path, monkeypatch, age_s, title):
    write_run(tmp_path, exit_code=None, events=FINISHED[:-1])
    heard = json.loads((tmp_path / "node-0/status.json").read_text())["time"]
    monkeypatch.setattr("time.time", lambda: heard + age_s)
    assert title in text_of(tmp_path, "verdict")


def test_the_time_between_two_starts_is_not_counted_and_lost_work_is_not_training(tmp_path):
    later = [(5000 + at, kind) for at, kind in FINISHED]
    timeline = text_of(write_run(tmp_path, events=FAILED + later, failure=FAILURE), "timeline")
    assert "training 1 min 50 s (68%)" in timeline and "work lost in a failure 10.0 s" in timeline


def test_the_odd_node_stands_out_among_64(tmp_path):
    write_run(tmp_path, nnodes=64, report=preflight(64, blocked=17))
    assert "nodes 0-16, 18-63 → node 17: timeout" in text_of(tmp_path, "network")
    environment = text_of(tmp_path, "environment")
    assert "BKCL_SOCKET_IFNAME xgbe2 node 17" in environment and "http_proxy unset all nodes" in environment
    assert environment.count("BKCL_SOCKET_IFNAME") == 2
    assert "Nodes 0-63" in text_of(tmp_path, "cards")
    assert (tmp_path / "report.html").stat().st_size < 400_000


def test_tensor_parallel_ranks_are_neighbours_and_sharding_is_outside_the_pipeline():
    layout = Layout({"dp": 2, "sharding": 2, "pp": 2, "tp": 4}, 4, 8)
    assert [tuple(layout.place(rank).values()) for rank in (1, 4, 8, 31)] == [
        (0, 0, 0, 1),
        (0, 0, 1, 0),
        (0, 1, 0, 0),
        (1, 1, 1, 3),
    ]


def test_commands_in_a_fix_are_set_as_code_and_stay_text(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "cret`one`cret")
    failure = replace(FAILURE, fix="Run `ip <b>` with cret`one`cret, or ` alone.")
    page = write_report(write_run(tmp_path, exit_code=4, events=FAILED, failure=failure)).read_text()
    assert "Run <code>ip &lt;b&gt;</code> with ***, or ` alone." in page


def test_secrets_are_masked_wherever_they_stand(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "se<cret-one")
    failure = replace(FAILURE, message="bad key se<cret-one", log=["GET https://me:secret-two@example.com/"])
    report = preflight(2)
    report.nodes[0].env["HF_TOKEN"] = "secret-three"
    write_run(
        tmp_path, exit_code=4, events=FAILED, failure=failure, report=report, overrides=["env.DB_PASSWORD=secret-4"]
    )
    text = text_of(tmp_path)
    assert "cret-" not in text and "bad key ***" in text and "env.DB_PASSWORD ***" in text


@pytest.mark.parametrize(
    "content", [None, b"", b'{"version": 1, "nodes": 3, "time": "x", "name": 1}', b'{"version": 99}', b"\xff\0["]
)
@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "metrics.jsonl",
        "timeline.jsonl",
        "node-0/preflight.json",
        "node-0/failure.json",
        "node-0/status.json",
    ],
)
def test_a_missing_or_damaged_file_costs_only_its_part(tmp_path, name, content):
    write_run(tmp_path, exit_code=4, events=FAILED, failure=FAILURE)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)
    text = text_of(tmp_path)
    assert ("Left out of this report" in text) == (content is not None and name.endswith(".json"))
    assert ("BKCL_SOCKET_IFNAME" in text) == ("preflight" not in name) and "Finished" not in text


@settings(max_examples=25)
@given(st.lists(st.floats(width=32) | st.none(), min_size=1, max_size=6))
@example([0.0])
@example([1e-5, 1e-5])
@example([1.7e308, -1.7e308, 5e-324])
def test_any_figures_can_be_plotted(tmp_path_factory, values):
    folder = write_run(tmp_path_factory.mktemp("run"))
    rows = [{"step": step, "loss": 1, "grad_norm": v, "tokens": 9, "seconds": v} for step, v in enumerate(values, 1)]
    write_lines(folder / "metrics.jsonl", rows)
    plots = re.search(r'id="training".*?</section>', write_report(folder).read_text(), re.S)[0]
    assert "Loss" in plots and not re.search(r"\b(nan|inf)\b", plots)


def test_a_long_run_is_thinned_without_losing_its_spike():
    points = [(step, 9.0 if step == 54_321 else 1.0) for step in range(1, 100_001)]
    kept = thin(points)
    assert len(kept) <= MAX_POINTS + 2 and {points[0], (54_321, 9.0), points[-1]} <= set(kept)


def test_the_agent_writes_it_for_a_script_without_loading_the_plotting_library(tmp_path):
    failed = run_module("harness.run", "--", sys.executable, "-c", "raise KeyError('label')", cwd=tmp_path)
    assert failed.returncode == 4, failed.stdout
    assert "KeyError" in (tmp_path / "runs/job/report.html").read_text()
    again = run_module("harness", "report", "runs/job", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": 1})
    assert "jinja2" in again.stdout and not re.search("leather|pydantic|numpy", again.stdout)


def test_another_folder_is_refused(tmp_path):
    refused = run_module("harness", "report", ".", cwd=tmp_path)
    assert refused.returncode == 2 and "not a run's folder" in refused.stdout and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("step", "label"), [(0, "eval loss at step 0 6.5"), (2, "eval loss 6.5")])
def test_an_evaluation_of_an_earlier_step_says_so(tmp_path, step, label):
    steps = [{"step": number, "loss": 3.0, "tokens": 100, "seconds": 1.0} for number in (1, 2)]
    rows = sorted([*steps, {"step": step, "eval_loss": 6.5}], key=lambda row: row["step"])
    write_lines(write_run(tmp_path) / "metrics.jsonl", rows)
    assert label in text_of(tmp_path, "verdict")
