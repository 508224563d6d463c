"""The CPU image's entrypoint, as PID 1 of namespace pods."""

import os
import signal

import psutil
import pytest

from tests.deploy.programs import TWO_WORKERS, check, losses, program, steps_made
from tests.rigs.commands import ROOT, wait_until
from tests.rigs.pods import Pods

pytestmark = [pytest.mark.deploy, pytest.mark.xdist_group("image")]


@pytest.fixture
def pods(tmp_path):
    with Pods(2, tmp_path) as made:
        yield made


@pytest.fixture
def start(image, pods, tmp_path):
    def start_container(*arguments, pod=None):
        argv, place = [*image.config["Entrypoint"], *arguments], {} if pod is None else pods.place(pod)
        return pods.start(pod or 0, image.command(argv, {"/workspace": tmp_path}, place))

    return start_container


def stop(running):
    """As `docker stop` does."""
    (first_process,) = psutil.Process(running.process.pid).children()
    os.kill(first_process.pid, signal.SIGTERM)


def test_two_containers_train_save_on_sigterm_and_resume(start, tmp_path):
    assert start("init").wait().returncode == 0
    job, run_dir = ("demo.yaml", *TWO_WORKERS, "train.max_steps=60"), tmp_path / "runs/demo"
    nodes = [start(*job, pod=pod) for pod in range(2)]
    wait_until(lambda: steps_made(run_dir) or nodes[0].returncode is not None, "a step", timeout=300)
    assert nodes[0].returncode is None, nodes[0].output

    stop(nodes[1])

    assert [node.wait().returncode for node in nodes] == [143, 143], nodes[0].output
    saved = len(losses(run_dir))
    assert saved < 60 and (run_dir / f"checkpoint-{saved}").is_dir()
    nodes = [start(*job, pod=pod) for pod in range(2)]
    assert [node.wait().returncode for node in nodes] == [0, 0], nodes[0].output
    assert f"resuming from checkpoint-{saved}" in nodes[0].output
    curve = losses(run_dir)
    assert len(curve) == 60 and curve[-1] < curve[0] / 2
    assert "finished" in start("status", "runs/demo").wait().output


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        ((), 0, "python -m harness.run"),
        (("absent.yaml",), 2, "absent.yaml: No such file"),
        (("netprobe", "--socket-ifname", "absent0"), 3, "absent0"),
        (("--", "false"), 4, "worker-error"),
        (
            (
                "run",
                "cluster.nnodes=2",
                "cluster.node_rank=0",
                "cluster.master=pod-0",
                "cluster.join_timeout=1",
                "--",
                "true",
            ),
            75,
            "node-missing",
        ),
        (("harness", "--version"), 0, "fleet-harness"),
        (("sh", "-c", "echo $0; exit 7", "two words"), 7, "two words"),
        (("which", "ibv_rc_pingpong", "ibv_devinfo", "ib_write_bw"), 0, "ib_write_bw"),
    ],
)
def test_the_entrypoint_runs_what_it_is_given_and_passes_the_exit_code_on(start, arguments, code, text):
    ended = start(*arguments).wait()
    assert ended.returncode == code and text in ended.output, ended.output


def test_pid_1_reaps_orphans_and_ends_a_program_that_has_no_signal_handler(start):
    running = start("sh", "-c", "(sleep 0.2 &); echo orphaned; exec sleep 300")
    running.wait_for("orphaned")
    wait_until(lambda: len(psutil.Process(running.process.pid).children(recursive=True)) == 2, "the reaping", 20)
    stop(running)
    assert running.wait(20).returncode == 143


def test_the_shell_scripts_pass_shellcheck():
    assert check(program("shellcheck"), *(ROOT / "docker").glob("*.sh"), ROOT / ".ci/install-deploy") == ""
