"""Jobs that share a machine: a chosen port stays its job's, although nothing listens on it while Paddle is imported."""

import contextlib
import re
import sys

import pytest

from netprobe.probe.reservations import Reservations
from tests.rigs.pods import MASTER_PORT, STORE_PORT, Pods

# Rank 0 listens only once the test says so, and on the spare port without SO_REUSEADDR.
SLOW_STARTER = """
import os, pathlib, socket, time
if os.environ["RANK"] == "0":
    store, spare = int(os.environ["PADDLE_MASTER"].split(":")[1]), int(os.environ["MASTER_PORT"])
    print(f"ports {store} and {spare} chosen")
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
    socket.create_server(("", store))
    socket.socket().bind(("", spare))
"""


def job(name, *arguments):
    return [sys.executable, "-m", "harness.run", f"name={name}", *arguments, "--", sys.executable, "-c", SLOW_STARTER]


def ports_of(agent):
    agent.wait_for(" chosen")
    return list(map(int, re.search(r"ports (\d+) and (\d+) chosen", agent.output).groups()))


def finish(folder, *agents):
    (folder / "go").touch()
    assert [agent.wait(60).returncode for agent in agents] == [0] * len(agents), [agent.output for agent in agents]


@pytest.mark.pods
def test_jobs_with_neighbouring_master_ports_get_different_stores(tmp_path):
    with Pods(2, tmp_path) as pods:
        first = pods.start_all(job("first"))
        assert ports_of(first[0]) == [STORE_PORT, STORE_PORT + 1]
        second = pods.start_all(job("second"), {"MASTER_PORT": MASTER_PORT - 1})
        assert ports_of(second[0]) == [STORE_PORT + 2, STORE_PORT + 3]
        finish(tmp_path, *first, *second)


@pytest.mark.pods
def test_a_pinned_port_that_a_starting_job_has_chosen_is_busy(tmp_path):
    with Pods(1, tmp_path) as pods:
        first = pods.start(0, job("first"))
        for port in ports_of(first):
            second = pods.start(0, job("second", f"network.store_port={port}")).wait(30)
            assert second.returncode == 3
            assert "[port-busy]" in second.output
            assert f"(pid {first.process.pid})" in second.output
        finish(tmp_path, first)


@pytest.mark.pods
@pytest.mark.parametrize("arguments", [[], ["--local-nodes", 2]], ids=["one-node", "local-nodes"])
def test_no_outgoing_connection_can_be_given_the_ports_of_a_job_on_one_machine(arguments, tmp_path):
    with Pods(1, tmp_path) as pods:
        pods.sysctl(0, "net.ipv4.ip_local_port_range=32768 60999")
        agent = pods.start(0, job("only", *arguments), dict.fromkeys(pods.place(0)))
        assert min(ports_of(agent)) > 60999
        finish(tmp_path, agent)


def test_a_port_of_the_kernels_choice_is_reserved_until_it_is_given_back():
    with contextlib.closing(Reservations()) as ours, contextlib.closing(Reservations()) as theirs:
        kept, dropped = ours.take(), ours.take()
        ours.keep_only([kept])
        with pytest.raises(OSError, match="in use"):
            theirs.take(kept)
        assert theirs.take(dropped) == dropped
        ours.close()
        assert theirs.take(kept) == kept
