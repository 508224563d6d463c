"""Real training on two nodes, of which one hangs or is slow."""

import json
import re
import sys
import time

import psutil
import pytest

from tests.rigs.commands import ROOT, read_json_lines
from tests.rigs.nodes import LoopbackNodes
from tests.training.rig import logs

pytestmark = [pytest.mark.paddle, pytest.mark.slow]

# Stage 0 has twice the layers of stage 1.
ENDLESS_PIPELINE = ["parallel.pp=2", "train.max_steps=9000", "train.save_steps=9000", "data.eval=null"]

# As on cards, both stages stand in the same line and no collective times out. Stage 0 has made two forward passes, and
# needs stage 1's first backward pass.
HANG_IN_STEP_20 = """
import itertools, sys, time

if "harness.training" in sys.orig_argv:
    from paddle.distributed import get_rank
    from paddle.distributed.fleet.meta_parallel.pp_utils.p2p_communication import P2pHelper

    send, calls = P2pHelper.send_forward, itertools.count()

    def send_or_hang(*args, **kwargs):
        if next(calls) == 19 * 4 + (get_rank() == 0):
            time.sleep(3600)
        return send(*args, **kwargs)

    P2pHelper.send_forward = send_or_hang
"""
AGENT_WITHOUT_THE_MINUTE = (
    "import runpy; from harness.agent.health import hang_limit; hang_limit.SHORTEST_S = 5;"
    " runpy.run_module('harness.run', run_name='__main__')"
)


def test_a_hang_is_found_by_the_learnt_limit_and_blamed_by_the_counts(dense, run_dir, tmp_path):
    (tmp_path / "patch").mkdir()
    (tmp_path / "patch/sitecustomize.py").write_text(HANG_IN_STEP_20)
    arguments = dense.arguments(run_dir, [*ENDLESS_PIPELINE, f"env.PYTHONPATH={ROOT}:{tmp_path / 'patch'}"], 1)
    with LoopbackNodes(2, tmp_path) as nodes:
        agents = nodes.run_all([sys.executable, "-c", AGENT_WITHOUT_THE_MINUTE, *arguments], timeout=600)
    assert [agent.returncode for agent in agents] == [4, 4], agents[0].output + logs(run_dir)
    failure = json.loads((run_dir / "node-0/failure.json").read_text())
    assert [failure[key] for key in ("code", "node", "rank", "step")] == ["worker-hang", 1, 1, 19], failure
    assert "it is furthest behind" in failure["message"]
    assert int(re.search(r"no rank made progress for (\d+) s", failure["message"])[1]) < 600


def test_the_node_that_runs_half_of_the_time_is_named_and_not_the_one_with_the_larger_stage(dense, run_dir, tmp_path):
    command = [sys.executable, "-m", "harness.run", *dense.arguments(run_dir, ENDLESS_PIPELINE, 1)]
    with LoopbackNodes(2, tmp_path) as nodes:
        agents = nodes.start_all(command)
        agents[0].wait_for("tokens/s", timeout=300)
        (worker,) = (each for each in map(psutil.Process, nodes.pids(1)) if "harness.training" in each.cmdline())
        deadline = time.monotonic() + 300
        while "node-slow" not in agents[0].output:
            assert time.monotonic() < deadline and agents[0].returncode is None, agents[0].output + logs(run_dir)
            for change in (worker.suspend, worker.resume) * 10:
                change()
                time.sleep(0.01)
        agents[0].process.terminate()
        assert [agent.wait().returncode for agent in agents] == [143, 143], agents[0].output
    for agent in agents:
        assert re.findall(r"warning \[node-slow\] (.*?):", agent.output) == [f"node 1 ({nodes.hostnames[1]})"]
    (entry,) = (entry for entry in read_json_lines(run_dir / "timeline.jsonl") if entry["event"] == "warning")
    assert (entry["code"], entry["node"], entry["hostname"]) == ("node-slow", 1, nodes.hostnames[1])
    assert "Warning [node-slow] node 1" in (run_dir / "report.html").read_text()
