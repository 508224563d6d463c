"""A file system that stops answering, made with fsfreeze on a loop device of the test's own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.agent.test_supervision import LOCKSTEP
from tests.rigs.commands import wait_until
from tests.rigs.nodes import LoopbackNodes

pytestmark = [pytest.mark.pods, pytest.mark.slow]


@contextlib.contextmanager
def loop_disk(tmp_path, size):
    if os.geteuid() or not all(map(shutil.which, ("mkfs.ext4", "fsfreeze"))):
        pytest.skip("needs root, e2fsprogs and util-linux")
    image, folder = tmp_path / "disk.img", tmp_path / "disk"
    folder.mkdir()
    subprocess.run(["mkfs.ext4", "-q", image, size], check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "-l", folder], check=True)


@pytest.fixture
def disk(tmp_path):
    with loop_disk(tmp_path, "16M") as folder:
        yield folder


@contextlib.contextmanager
def frozen(folder):
    assert folder.is_mount(), "fsfreeze would stop the file system that holds the folder"
    subprocess.run(["fsfreeze", "--freeze", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", folder], check=True)


def test_a_stall_is_named_and_is_no_hang(disk, tmp_path):
    script = (
        "import time\nfor step in range(30):\n    open('disk/out', 'w').close(); print('step', step); time.sleep(0.1)"
    )
    job = ["output_dir=disk/run", "recovery.hang_timeout=8", "--", sys.executable, "-c", script]
    with LoopbackNodes(2, tmp_path) as nodes:
        agents = nodes.start_all([sys.executable, "-m", "harness.run", *job])
        agents[1].wait_for("step 3")
        with frozen(disk):
            agents[1].wait_for(f"warning [storage-stalled] node 0: {disk / 'run'} does not answer")
            with pytest.raises(subprocess.TimeoutExpired):
                agents[0].process.wait(8)
        assert [agent.wait().returncode for agent in agents] == [0, 0], agents[0].output
    assert not list(disk.glob("run/*/failure.json"))


def test_a_worker_that_outlives_sigkill_keeps_its_node_out_until_it_ends(disk, tmp_path):
    worker = f"""if [ "$RANK$HARNESS_RESTART_COUNT" = 00 ]; then while :; do : > disk/out; sleep 0.1; done & fi
exec {sys.executable} {LOCKSTEP} 40"""
    command = [
        sys.executable,
        "-m",
        "harness.run",
        "output_dir=run",
        "recovery.max_restarts=1",
        "--",
        "sh",
        "-c",
        worker,
    ]
    with LoopbackNodes(2, tmp_path) as nodes:
        agents = nodes.start_all(command)
        agents[1].wait_for("step 3")
        with frozen(disk):
            wait_until(lambda: "step 8" in agents[1].output, "some more steps")
            agents[1].process.kill()
            agents[1] = nodes.start(1, command)
            agents[0].wait_for("for the end of process")
            assert "on node 0 outlived SIGKILL" in agents[0].output
            assert "attempt 1" not in agents[0].output
        assert [agent.wait().returncode for agent in agents] == [0, 0], [agent.output for agent in agents]
    assert json.loads((tmp_path / "run/run.json").read_text())["restarts"] == 1
