"""A tp 2 x pp 2 finetuning on two pods loses nothing, whatever is done to it."""

import json
import os
import random
import sys

import psutil
import pytest

from harness.examples.tiny_model import write_tiny_model
from tests.rigs.commands import read_json_lines, run_module, wait_until
from tests.rigs.pods import Pods

pytestmark = [pytest.mark.paddle, pytest.mark.pods]
SAVE_STEPS = 4


def write_job(folder, steps):
    write_tiny_model(folder / "model", num_hidden_layers=2)
    turns = [[("user", f"Count to {n}."), ("assistant", " ".join(map(str, range(n % 9 + 1))))] for n in range(50)]
    records = [{"messages": [{"role": role, "content": text} for role, text in record]} for record in turns]
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    recipe = {
        "parallel": {"tp": 2, "pp": 2},
        "model": {"path": "model"},
        "data": {"train": "data.jsonl", "eval": "data.jsonl", "max_length": 96, "shuffle": True},
        "train": {"max_steps": steps, "global_batch_size": 4, "learning_rate": 1e-3, "save_steps": SAVE_STEPS},
        "recovery": {"max_restarts": 50, "hang_timeout": 15},
    }
    (folder / "job.yaml").write_text(json.dumps(recipe))


def stop_in_a_save(worker, run_dir):
    """Try to freeze it while the half-written folder exists, which no other rank can complete alone."""
    for _ in range(2000):
        if any(name.endswith(".partial") and "checkpoint" in name for name in os.listdir(run_dir)):
            worker.suspend()
            if list(run_dir.glob(".checkpoint-*.partial")):
                return True
            worker.resume()
    return False


class Job:
    def __init__(self, pods, name):
        self.pods, self.folder = pods, pods.folder / name
        self.command = [sys.executable, "-m", "harness.run", "job.yaml", f"output_dir={name}"]
        self.agents = pods.start_all(self.command)
        self.checkpoints_at_faults = []

    def rows(self, name):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def events(self, kind):
        return [row for row in self.rows("timeline.jsonl") if row["event"] == kind]

    def until(self, condition, what):
        wait_until(lambda: any(agent.returncode is not None for agent in self.agents) or condition(), what, 300)
        assert [agent.returncode for agent in self.agents] == [None, None], [agent.output for agent in self.agents]

    def worker(self, rank):
        processes = [psutil.Process(pid) for pid in self.pods.pids(rank // 2)]
        return next(process for process in processes if process.environ().get("PADDLE_TRAINER_ID") == str(rank))

    def disturb(self, fault, rank, after_steps):
        """Returns once training has begun again."""
        self.until(lambda: 0 < len(self.events("begin")) == len(self.events("rewind")), "the first step")
        begun, worker, node = self.events("begin"), self.worker(rank), rank // 2
        self.until(lambda: len(self.rows("metrics.jsonl")) >= begun[-1]["step"] + after_steps, "some steps")
        if fault == "kill-in-save":
            self.until(lambda: stop_in_a_save(worker, self.folder), "a save")
        saved = [int(path.name.partition("-")[2]) for path in self.folder.glob("checkpoint-*")]
        self.checkpoints_at_faults.append(max(saved, default=0))
        code = getattr(self, "_" + fault.replace("-", "_"))(worker, node)
        self.until(lambda: len(self.events("begin")) > len(begun), "the restart")
        if code:
            witness = 1 - node if code == "node-lost" else 0
            failure = json.loads((self.folder / f"node-{witness}/failure.json").read_text())
            assert (failure["code"], failure["node"]) == (code, node), failure
            assert failure["rank"] == (None if code == "node-lost" else rank)

    def _kill(self, worker, node):
        worker.kill()
        return "worker-signal"

    _kill_in_save = _kill

    def _replace_pod(self, worker, node):
        self.agents[node].process.kill()
        self.agents[node].wait()
        wait_until(lambda: not self.pods.pids(node), "the workers to die with their agent")
        self.agents[node] = self.pods.start(node, self.command)
        return "node-lost"

    def _evict(self, worker, node):
        self.agents[node].process.terminate()
        assert [agent.wait().returncode for agent in self.agents] == [143, 143], self.agents[0].output
        self.checkpoints_at_faults[-1] = self.rows("metrics.jsonl")[-1]["step"]  # nothing at all is repeated
        self.agents = self.pods.start_all(self.command)

    def finish(self):
        assert [agent.wait(900).returncode for agent in self.agents] == [0, 0], [a.output for a in self.agents]
        assert not self.pods.pids(0) + self.pods.pids(1)
        return read_json_lines(self.folder / "metrics.jsonl")


def assert_nothing_is_lost(folder, faults, steps, seed):
    write_job(folder, steps)
    chance = random.Random(seed)
    with Pods(2, folder) as pods:
        calm = Job(pods, "calm").finish()
        job = Job(pods, "disturbed")
        for fault in faults:
            job.disturb(fault, chance.randrange(4), chance.randint(2, 7))
        disturbed = job.finish()
    assert [row["step"] for row in disturbed] == [*range(steps + 1), steps]
    gap = max(
        abs(a.get("loss", a.get("eval_loss")) - b.get("loss", b.get("eval_loss")))
        for a, b in zip(calm, disturbed, strict=True)
    )
    resumed = [event["step"] for event in job.events("begin")[1:]]
    print(f"{len(faults)} faults, resumed at {resumed}, largest gap in loss {gap:.1e}")
    assert gap <= 1e-5
    assert all(step >= saved for step, saved in zip(resumed, job.checkpoints_at_faults, strict=True))
    return job


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_steps_ends_as_the_undisturbed_one(tmp_path):
    job = assert_nothing_is_lost(tmp_path, ["kill", "kill-in-save", "replace-pod", "evict"], steps=64, seed=3)
    status = run_module("harness", "status", job.folder, cwd=tmp_path).stdout
    assert [line.split() for line in status.splitlines() if line.startswith(("step", "restarts"))] == [
        ["step", "64", "of", "64"],
        ["restarts", "3"],
    ]
    assert "recovered" in run_module("harness", "explain", job.folder, cwd=tmp_path).stdout

    before = (job.folder / "metrics.jsonl").read_bytes()
    alone = {"NNODES": 2, "NODE_RANK": 1, "MASTER_ADDR": "127.0.0.1"}
    again = run_module("harness.run", *job.command[3:], cwd=tmp_path, env=alone, timeout=60)
    assert (again.returncode, "finished" in again.stdout) == (0, True)
    other = run_module("harness.run", *job.command[3:], "train.learning_rate=0.5", "--local-nodes", 2, cwd=tmp_path)
    assert (other.returncode, "train.learning_rate was 0.001" in other.stdout) == (2, True), other.stdout
    assert (job.folder / "metrics.jsonl").read_bytes() == before
