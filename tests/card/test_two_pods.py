"""The main job: two pods of the captured host's kind, bfloat16, tp 2 x pp 2, and a rank that is killed."""

import sys

import psutil
import pytest

from harness.models.tensor_files import read_header
from tests.card.kernels import check_kernels
from tests.card.rig import BFLOAT16_TOLERANCE, MARKS, check_against_cpu
from tests.rigs import card
from tests.rigs.p800_host import NICS, P800Host
from tests.rigs.pods import Pods
from tests.training.rig import evaluations_of, logs, steps_of

pytestmark = MARKS

STEPS = 9
SETTINGS = [f"train.max_steps={STEPS}", "train.save_steps=3", "train.learning_rate=0.003"]


def workers_of(pods, pod):
    found = []
    for pid in pods.pids(pod):
        try:
            process = psutil.Process(pid)
            if process.cmdline()[1:3] == ["-m", "harness.training"]:
                found.append(process)
        except psutil.NoSuchProcess:
            continue
    return found


def test_a_killed_rank_resumes_and_the_losses_are_the_cpus(dense, reference, tmp_path):
    run_dir, on_cpu = tmp_path / "run", tmp_path / "cpu"
    # Nothing names the device or the number of workers: the agent must find the cards.
    command = [sys.executable, "-m", "harness.run", dense.folder / "recipe.yaml", f"output_dir={run_dir}", *SETTINGS]
    command += ["parallel.tp=2", "parallel.pp=2", "recovery.max_restarts=1"]
    hosts = [P800Host(tmp_path / f"host-{pod}", pod, given=[1, 2]) for pod in range(2)]
    env = card.environment(tmp_path)
    with Pods(2, tmp_path, nics=NICS) as pods:
        nodes = pods.start_all(lambda pod: hosts[pod].wrap(command), env=env)
        nodes[0].wait_for("saved checkpoint-3", timeout=300)
        workers_of(pods, 1)[-1].kill()
        for node in nodes:
            assert node.wait(600).returncode == 0, node.output + logs(run_dir)

    console = nodes[0].output
    assert "on XPU" in console
    assert "SIGKILL" in console
    assert "resuming from" in console
    weights, _ = read_header(run_dir / f"checkpoint-{STEPS}/weights-3.safetensors")
    assert {tensor.tag for tensor in weights.values()} == {"BF16"}
    check_kernels(tmp_path)

    dense.run(on_cpu, *SETTINGS, "cluster.device=cpu")
    assert [step["step"] for step in steps_of(run_dir)] == list(range(1, STEPS + 1))
    check_against_cpu(run_dir, on_cpu)
    loaded = reference.ask("evaluate", model=run_dir / "model", data=dense.folder / "eval.jsonl")
    assert loaded == pytest.approx(evaluations_of(on_cpu)[-1][1], abs=BFLOAT16_TOLERANCE)
