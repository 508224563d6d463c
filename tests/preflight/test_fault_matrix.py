"""Every fault ends in a real fleet collective, or in its code on every node. Healthy twins stay quiet."""

import json
import re
import sys

import pytest

from tests.rigs.commands import ROOT
from tests.rigs.faults import FATAL, HEALED, HEALTHY
from tests.rigs.pods import Pods

pytestmark = pytest.mark.pods
FLEET_JOB = ROOT / "tests/scripts/fleet_job.py"


def run(fault, folder, *arguments):
    with Pods(fault.pods, folder) as pods:
        envs = fault.inject(pods) or [{}] * fault.pods
        pods.settle()
        command = [sys.executable, "-m", "harness.run", "output_dir=run", *fault.overrides, *arguments]
        results = pods.run_all(command, env=envs.__getitem__, timeout=120)
    assert [result.returncode for result in results] == [fault.exit_code] * fault.pods, [r.output for r in results]
    assert not any("Traceback" in result.output for result in results)
    return results, [json.loads(path.read_text()) for path in sorted(folder.glob("run/node-*/preflight.json"))]


def socket_nics(report):
    assert all(node["env"]["BKCL_SOCKET_IFNAME"] == node["env"]["GLOO_SOCKET_IFNAME"] for node in report["nodes"])
    return [node["env"]["BKCL_SOCKET_IFNAME"] for node in report["nodes"]]


@pytest.mark.parametrize("fault", HEALTHY, ids=lambda fault: fault.name)
def test_a_healthy_twin_raises_no_warning(fault, tmp_path):
    _, reports = run(fault, tmp_path, "--preflight-only")
    assert len(reports) == fault.pods
    assert [finding for finding in reports[0]["findings"] if finding["severity"] != "info"] == []
    assert socket_nics(reports[0]) == fault.nic


@pytest.mark.paddle
@pytest.mark.slow
@pytest.mark.parametrize("fault", HEALED, ids=lambda fault: fault.name)
def test_a_healed_fault_ends_in_a_collective(fault, tmp_path):
    results, reports = run(fault, tmp_path, "--", sys.executable, FLEET_JOB)
    for rank, result in enumerate(results):
        assert f"collective: rank {rank} sum {sum(range(fault.pods + 1))} " in result.output
        assert f"warning [{fault.code}]" in result.output
        assert "hunter22" not in result.output
    assert reports == [reports[0]] * fault.pods
    [finding] = [finding for finding in reports[0]["findings"] if finding["severity"] != "info"]
    assert (finding["code"], finding["severity"], finding["nodes"]) == (fault.code, "warning", fault.nodes)
    assert fault.says in finding["message"]
    assert socket_nics(reports[0]) == fault.nic


@pytest.mark.parametrize("fault", FATAL, ids=lambda fault: fault.name)
def test_any_other_fault_stops_every_node_with_its_code(fault, tmp_path):
    results, reports = run(fault, tmp_path, "--", "touch", "started")
    assert all(f"error [{fault.code}]" in result.output and fault.says in result.output for result in results)
    assert not (tmp_path / "started").exists()
    assert reports
    for report in reports:
        assert not report["ok"]
        if fault.nodes:
            errors = [(f["code"], f["nodes"]) for f in report["findings"] if f["severity"] == "error"]
            assert errors == [(fault.code, fault.nodes)]


PAUSED_NETPROBE = """
import runpy, time
from netprobe import preflight

dial, pauses = preflight._dial, [7]

async def dial_after_a_pause(*arguments):
    time.sleep(pauses.pop() if pauses else 0)  # holds up the whole event loop
    return await dial(*arguments)

preflight._dial = dial_after_a_pause
runpy.run_module("netprobe", run_name="__main__")
"""


@pytest.mark.parametrize(("rule", "codes"), [("accept", []), ("tcp dport 8091 drop", ["tcp-blocked"])])
@pytest.mark.slow
def test_a_node_that_is_paused_in_the_probes_is_no_fault_and_hides_none(rule, codes, tmp_path):
    with Pods(2, tmp_path) as pods:
        pods.firewall(0, rule)
        commands = [[sys.executable, "-m", "netprobe"], [sys.executable, "-c", PAUSED_NETPROBE]]
        results = pods.run_all(commands.__getitem__, timeout=120)
    for result in results:
        assert result.returncode == 0, result.output
        assert re.findall(r"^(?:warning|error) \[(.*?)\]", result.output, re.M) == codes
