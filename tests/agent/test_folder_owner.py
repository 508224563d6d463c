"""One job owns a folder, also on mounts without working locks. Mounts that cannot hold a run are refused."""

import json
import signal
import sys

import pytest

from tests.rigs.commands import run_module
from tests.rigs.mounts import mounted
from tests.rigs.nodes import LoopbackNodes

pytestmark = pytest.mark.pods

UNTIL_END = "import os, time\nprint('working')\nwhile not os.path.exists('end'): time.sleep(0.05)"
ALONE = {"NNODES": 1, "NODE_RANK": 0}


def job(mount):
    return [sys.executable, "-m", "harness.run", f"output_dir={mount}/run", "--", sys.executable, "-c", UNTIL_END]


def storage_findings(report):
    return [(each["severity"], each["nodes"]) for each in report["findings"] if each["code"] == "storage-unsupported"]


@pytest.mark.parametrize("lacks", [(), pytest.param(("locks",), marks=pytest.mark.slow)], ids=["local", "none"])
def test_a_second_job_is_refused_although_it_gets_the_kernels_lock(tmp_path, lacks):
    store = tmp_path / "store"
    with (
        mounted(store, tmp_path / "a", *lacks) as one,
        mounted(store, tmp_path / "b", *lacks) as other,
        LoopbackNodes(2, tmp_path) as nodes,
    ):
        first = nodes.start(0, job(one), ALONE)
        first.wait_for("working")
        second = nodes.start(1, job(other), ALONE).wait(20)
        assert second.returncode == 2 and f"another job (pid {first.process.pid} " in second.output
        (tmp_path / "end").touch()
        assert first.wait().returncode == 0, first.output
        assert not (store / "run/node-0/.owner").exists()  # so the next job does not wait


@pytest.mark.slow
def test_a_silent_jobs_folder_is_taken_and_the_job_stops_if_it_wakes(tmp_path):
    store = tmp_path / "store"
    with (
        mounted(store, tmp_path / "a") as one,
        mounted(store, tmp_path / "b") as other,
        LoopbackNodes(2, tmp_path) as nodes,
    ):
        first = nodes.start(0, job(one), ALONE)
        first.wait_for("working")
        first.process.send_signal(signal.SIGSTOP)
        second = nodes.start(1, job(other), ALONE)
        second.wait_for("working")
        first.process.send_signal(signal.SIGCONT)
        assert first.wait(20).returncode == 2 and "has taken" in first.output
        assert json.loads((store / "run/run.json").read_text())["state"] == "running"
        (tmp_path / "end").touch()
        assert second.wait().returncode == 0, second.output


@pytest.mark.parametrize(
    ("lacks", "findings", "text"),
    [
        (None, [], ""),
        ((), [("info", [1])], "no locks that hold across nodes"),
        (("seek",), [("error", [1]), ("info", [1])], "cannot seek in a file"),
        (("rename",), [("error", [1]), ("info", [1])], "cannot rename a folder"),
        pytest.param(("freshness",), [("error", [1])], "two jobs could both use it", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_preflight_tries_the_folder_on_every_node(tmp_path, lacks, findings, text):
    store = tmp_path / "store"
    with mounted(store, tmp_path / "mount", *lacks or ()) as mount, LoopbackNodes(2, tmp_path) as nodes:
        folders = [store, store if lacks is None else mount]
        results = nodes.run_all(
            lambda node: [sys.executable, "-m", "netprobe", "--json", "--output-dir", folders[node]]
        )
    report, _ = json.JSONDecoder().raw_decode(results[0].output[results[0].output.index("{") :])
    assert storage_findings(report) == findings and text in results[1].output
    assert [result.returncode for result in results] == [3 if lacks else 0] * 2
    assert list(store.iterdir()) == []


@pytest.mark.slow
def test_a_mount_that_cannot_hold_a_save_stops_the_trainer_and_warns_a_script(tmp_path):
    run_module("harness", "init", "demo", cwd=tmp_path)
    with mounted(tmp_path / "store", tmp_path / "mount", "rename") as mount:
        trainer = run_module("harness.run", "demo.yaml", "--preflight-only", f"output_dir={mount}/a", cwd=tmp_path)
        script = run_module("harness.run", f"output_dir={mount}/b", "--", "true", cwd=tmp_path)
    assert trainer.returncode == 3 and "error [storage-unsupported]" in trainer.stdout
    assert script.returncode == 0 and "warning [storage-unsupported]" in script.stdout
