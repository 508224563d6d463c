"""Who gets into a job, and that callers who do not belong change nothing. All of them are on loopback."""

import asyncio
import contextlib
import json
import resource
import socket
import sys

import psutil
import pytest

from harness.agent.workers.relay import Patience, Relay
from tests.rigs.commands import free_port, run_module, wait_until
from tests.rigs.nodes import LoopbackNodes
from tests.rigs.pods import Pods, address

UNTIL_END = "import os, time\nprint('working')\nwhile not os.path.exists('end'): time.sleep(0.05)"
SPARE = ("cluster.spares=1", "recovery.max_restarts=1")


def job(*overrides, folder="run", words=()):
    own = [f"output_dir={folder}", *overrides]
    return [sys.executable, "-m", "harness.run", *own, "--", sys.executable, "-c", UNTIL_END, *words]


def finish(folder, *agents):
    (folder / "end").touch()
    assert [agent.wait(60).returncode for agent in agents] == [0] * len(agents), [agent.output for agent in agents]


def listening(agent):
    return {each.laddr for each in psutil.Process(agent.process.pid).net_connections("tcp") if each.status == "LISTEN"}


@pytest.mark.waits
@pytest.mark.parametrize("arguments", [[], ["--local-nodes", 2]], ids=["one-node", "local-nodes"])
def test_a_job_on_one_machine_listens_on_loopback_only(tmp_path, arguments):
    # The probes' ports are open for milliseconds, so every listen() of the agent is noted.
    (tmp_path / "noting.py").write_text(
        "import runpy, socket\nlisten = socket.socket.listen\n"
        "socket.socket.listen = lambda self, *a: print('listens on', self.getsockname()[0]) or listen(self, *a)\n"
        "runpy.run_module('harness.run', run_name='__main__')"
    )
    result = run_module("noting", *arguments, "--", "true", cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert {line for line in result.stdout.splitlines() if "listens on" in line} == {"listens on 127.0.0.1"}


@pytest.mark.waits
def test_a_spares_seat_goes_only_to_the_same_job_with_the_folders_key(tmp_path):
    with LoopbackNodes(2, tmp_path) as nodes:
        master, spare = nodes.start_all(job(*SPARE))
        spare.wait_for("stands by")
        spare.process.terminate()
        spare.wait()
        other_job = nodes.start(1, job(*SPARE, words=["other"])).wait(20)
        other_folder = nodes.start(1, job(*SPARE, folder="elsewhere")).wait(20)
        spare = nodes.start(1, job(*SPARE))
        spare.wait_for("stands by")
        finish(tmp_path, master, spare)
    assert (other_job.returncode, other_folder.returncode) == (3, 3)
    assert "[job-mismatch]" in other_job.output and "differs in command" in other_job.output
    assert "cannot read output_dir/.key" in other_folder.output
    key = tmp_path / "run/.key"
    assert key.stat().st_mode & 0o777 == 0o600
    shown = [path.read_text() for path in tmp_path.rglob("*") if path.is_file() and path != key]
    assert not any(json.loads(key.read_text())["key"] in text for text in shown)


@pytest.mark.waits
def test_a_node_of_another_job_cannot_stop_the_start(tmp_path):
    with LoopbackNodes(2, tmp_path) as nodes:
        master = nodes.start(0, job())
        strangers = [job(folder="theirs", words=["other"]), job("no.such.key=1", folder="theirs")]
        assert [nodes.start(1, each).wait(20).returncode for each in strangers] == [3, 2]
        master.wait_for("a caller for rank 1 was turned away")
        finish(tmp_path, master, nodes.start(1, job()))


@pytest.mark.slow
@pytest.mark.parametrize("replaced", [0, 1])
def test_the_key_outlives_a_node_and_binds_its_replacement(tmp_path, replaced):
    options = ["recovery.max_restarts=3"]
    with LoopbackNodes(2, tmp_path) as nodes:
        agents = nodes.start_all(job(*options))
        agents[1].wait_for("working")
        agents[replaced].process.kill()
        agents[1 - replaced].wait_for("restarting")
        keyless = nodes.start(replaced, job(*options, folder="elsewhere"))
        agents[1 - replaced].wait_for("cannot read output_dir/.key" if replaced else "does not have the key", 30)
        keyless.process.kill()
        assert "working" not in keyless.wait().output
        agents[replaced] = nodes.start(replaced, job(*options))
        agents[replaced].wait_for("working")
        finish(tmp_path, *agents)


@pytest.mark.slow
def test_nodes_without_a_shared_folder_need_no_key_and_still_hear_of_each_others_mistakes(tmp_path):
    with LoopbackNodes(2, tmp_path) as nodes:
        with_token = nodes.run_all(lambda node: job(folder=node, words=[node]), {"HARNESS_TOKEN": "model-written"})
        assert [(each.returncode, "the nodes do not run" in each.output) for each in with_token] == [(3, True)] * 2
        agents = nodes.start_all(lambda node: job("recovery.max_restarts=1", folder=node))
        agents[1].wait_for("working")
        agents[1].process.kill()
        agents[1] = nodes.start(1, job("recovery.max_restarts=1", folder="fresh"))
        agents[1].wait_for("working")
        finish(tmp_path, *agents)


@pytest.mark.waits
def test_more_callers_than_open_files_on_each_port_change_nothing(tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with LoopbackNodes(2, tmp_path) as nodes, contextlib.ExitStack() as crowd:
        metrics = free_port()
        agents = nodes.start_all(["prlimit", "--nofile=1024", *job(f"monitor.port={metrics}")])
        wait_until(lambda: all("working" in agent.output for agent in agents), "the workers")
        master = psutil.Process(agents[0].process.pid)
        ports = [each.port for each in listening(agents[0])]
        assert len(ports) == 3  # control, relay and metrics
        for port in ports:
            master.suspend()  # so that they all come at once
            for _ in range(1100):
                caller = crowd.enter_context(socket.socket())
                caller.setblocking(False)
                caller.connect_ex(("127.0.0.1", port))
            master.resume()
            assert max(master.num_fds() for _ in range(2000)) < 512
        finish(tmp_path, *agents)
    assert "Too many open files" not in agents[0].output


@pytest.mark.parametrize("framed", [True, False])
@pytest.mark.parametrize("stray", [b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n", b"\x01\0\0\0" + b"\xff" * 8])
def test_what_is_no_store_request_is_not_blamed_on_the_store(framed, stray):
    async def scenario():
        relay = Relay(("127.0.0.1", free_port()), framed, pytest.fail, Patience(first_contact=0.1))
        reader, writer = await asyncio.open_connection("127.0.0.1", await relay.start())
        writer.write(stray)
        assert await reader.read() == b""
        writer.close()
        await relay.close()
        return relay.gave_up

    assert asyncio.run(asyncio.wait_for(scenario(), 20)) is None


@pytest.mark.slow
@pytest.mark.pods
@pytest.mark.paddle
def test_the_store_of_a_job_on_one_machine_is_closed_to_other_machines(tmp_path):
    with Pods(2, tmp_path, nics=("eth0",)) as pods:
        script = "from harness.training import store; import time; store.connect(2); store.NoticeBoard(2)"
        env = {"PADDLE_MASTER": "127.0.0.1:8091", "PADDLE_TRAINERS_NUM": 2}
        command = [sys.executable, "-uc", f"{script}; print('all are in'); time.sleep(100)"]
        for rank in [pods.start(0, command, env | {"PADDLE_TRAINER_ID": rank}) for rank in range(2)]:
            rank.wait_for("all are in")
        call = f"import socket; socket.create_connection(('{address(0)}', 8091), 5)"
        assert "ConnectionRefusedError" in pods.start(1, [sys.executable, "-c", call]).wait().output
