"""The error that this project exists for: what breaks a directly spawned job, the harness trains through."""

import json
import sys

import pytest

from tests.rigs.commands import ROOT
from tests.rigs.pods import STORE_PORT, Pods, address

pytestmark = [pytest.mark.paddle, pytest.mark.pods]
JOB = [sys.executable, ROOT / "tests/scripts/fleet_job.py", 7]
FAULTS = {
    "sidecar": lambda pods: pods.sidecar(0, idle_s=3),
    "firewall-resets": lambda pods: pods.forgetful_firewall(0, "reject with tcp reset", idle_s=3),
    "firewall-drops": lambda pods: pods.forgetful_firewall(0, "drop", idle_s=3),
}
FAULT_NAMES = [pytest.param(name, marks=[] if name == "sidecar" else pytest.mark.slow) for name in FAULTS]


def spawned_directly(pod):
    endpoints = [f"{address(each)}:6070" for each in range(2)]
    return {
        "PADDLE_MASTER": f"{address(0)}:{STORE_PORT}",
        "PADDLE_TRAINER_ID": pod,
        "PADDLE_TRAINERS_NUM": 2,
        "PADDLE_CURRENT_ENDPOINT": endpoints[pod],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "eth0",
    }


@pytest.mark.parametrize("fault", FAULT_NAMES)
def test_the_fault_breaks_a_directly_spawned_job(fault, tmp_path):
    with Pods(2, tmp_path) as pods:
        FAULTS[fault](pods)
        pods.sysctl(1, "net.ipv4.tcp_retries2=4")  # a dropped connection gives up in seconds, not in 15 minutes
        victim = pods.start_all(JOB, spawned_directly)[1].wait(120)
    assert victim.returncode != 0
    assert "collective:" not in victim.output
    assert any(text in victim.output for text in ("TCP send error", "TCP receive error", "TCP connection reset"))


@pytest.mark.parametrize("fault", FAULT_NAMES)
def test_the_harness_trains_through_it_without_a_restart(fault, tmp_path):
    (tmp_path / "job.yaml").write_text(
        json.dumps({"command": list(map(str, JOB)), "network": {"store_port": STORE_PORT}})
    )
    with Pods(2, tmp_path) as pods:
        FAULTS[fault](pods)
        results = pods.run_all([sys.executable, "-m", "harness.run", "job.yaml"])
    for rank, result in enumerate(results):
        assert result.returncode == 0, result.output
        assert f"collective: rank {rank} sum 3 " in result.output
    assert "redialled" in results[1].output
    assert "redialled" in (tmp_path / "runs/job/node-1/relay.log").read_text()
    assert json.loads((tmp_path / "runs/job/run.json").read_text())["restarts"] == 0


@pytest.mark.slow
def test_without_the_relay_the_cut_is_named(tmp_path):
    overrides = [f"network.store_port={STORE_PORT}", "network.store_relay=false"]
    with Pods(2, tmp_path) as pods:
        FAULTS["sidecar"](pods)
        results = pods.run_all([sys.executable, "-m", "harness.run", *overrides, "--", *JOB])
    for result in results:
        assert result.returncode == 4
        assert "error [store-connection-cut] node 1" in result.output, result.output


@pytest.mark.slow
def test_a_sidecar_that_cuts_the_collectives_own_connections_is_named_in_the_failure(tmp_path):
    with Pods(2, tmp_path) as pods:
        for pod in range(2):
            pods.sidecar(pod, "meta l4proto tcp", idle_s=3)
        results = pods.run_all([sys.executable, "-m", "harness.run", "--", *JOB])
    for rank, result in enumerate(results):
        assert result.returncode == 4, result.output
        failure = json.loads((tmp_path / f"runs/job/node-{rank}/failure.json").read_text())
        assert "proxy or NAT in front of nodes 0-1" in failure["fix"], result.output


def test_a_scripts_own_error_is_not_blamed_on_a_sidecar(tmp_path):
    with Pods(2, tmp_path) as pods:
        pods.sidecar(0, "meta l4proto tcp", idle_s=60)
        results = pods.run_all([sys.executable, "-m", "harness.run", "--", sys.executable, "-c", "{}['label']"])
    assert "warning [tcp-intercepted]" in results[0].output
    assert (
        "Correct what the traceback shows" in json.loads((tmp_path / "runs/job/node-0/failure.json").read_text())["fix"]
    )
