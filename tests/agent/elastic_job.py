"""A data-parallel finetuning on three pods, one worker each, for tests that take its nodes away."""

import contextlib
import json
import re
import sys

import psutil

from tests.rigs.commands import run_module, wait_until
from tests.rigs.hardware import p800_node

COMMON = [
    *("parallel.tp=1", "parallel.pp=1", "cluster.nproc_per_node=1", "data.packing=false"),
    *("train.global_batch_size=6", "train.micro_batch_size=1"),
    "train.adam_epsilon=1e-4",  # AdamW would otherwise amplify the rounding errors of another order of sums
]


def rows_of(path):
    """Whole lines only, since the job may be writing."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def losses_of(run_dir):
    return [(row["step"], row.get("loss", row.get("eval_loss"))) for row in rows_of(run_dir / "metrics.jsonl")]


def largest_gap(run_dir, other):
    ours, theirs = losses_of(run_dir), losses_of(other)
    assert [step for step, _ in ours] == [step for step, _ in theirs]
    return max(abs(a - b) for (_, a), (_, b) in zip(ours, theirs, strict=True))


def run_alone(folder):
    """The undisturbed run, in one process."""
    result = run_module("harness.run", "job.yaml", "output_dir=calm", *COMMON, cwd=folder)
    assert result.returncode == 0, result.stdout
    return folder / "calm"


class ElasticJob:
    """Runs `job.yaml` of the pods' folder. Each pod has four rails."""

    def __init__(self, pods, run_dir, *overrides):
        self.pods, self.folder = pods, pods.folder / run_dir
        self._line = [sys.executable, "-m", "harness.run", "job.yaml", f"output_dir={run_dir}", *COMMON, *overrides]
        self._roots = [p800_node(pods.folder / f".{self.folder.name}-{pod}", pod, cards=0).root for pod in range(3)]
        self.agents = {}
        """Those that should be running, by rank."""
        self.start_absent()

    def start_absent(self):
        for node in set(range(self.pods.count)) - set(self.agents):
            self.agents[node] = self.pods.start(node, [*self._line, "--sysroot", self._roots[node]])

    def events(self, kind):
        return [row for row in rows_of(self.folder / "timeline.jsonl") if row["event"] == kind]

    @property
    def step(self):
        return next((row["step"] for row in reversed(rows_of(self.folder / "metrics.jsonl"))), 0)

    @property
    def training(self):
        return json.loads((self.folder / "run.json").read_text())["training_nodes"]

    def until(self, condition, what, timeout=300):
        def has_ended():
            return any(agent.returncode is not None for agent in self.agents.values())

        try:
            wait_until(lambda: has_ended() or condition(), what, timeout)
            assert not has_ended(), f"an agent ended while we waited for {what}"
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.last_output()}") from None

    def train_on(self, steps):
        """Wait for steps that no attempt has made before."""
        goal = self.step + steps
        self.until(lambda: self.step >= goal, f"step {goal}")

    def last_output(self):
        return "".join(f"\n--- node {node}\n{agent.output[-2500:]}" for node, agent in self.agents.items())

    def worker(self, node):
        for pid in self.pods.pids(node):
            with contextlib.suppress(psutil.Error):
                if "harness.training" in (process := psutil.Process(pid)).cmdline()[:3]:
                    return process
        return None

    def kill_node(self, node):
        self.agents.pop(node).process.kill()
        wait_until(lambda: not self.pods.pids(node), "the workers to die with their agent")

    def watch(self, node):
        """Return a function that gives what this node has printed since now."""
        agent = self.agents[node]
        seen = len(agent.output)
        return lambda: agent.output[seen:]

    def first_cause(self, printed):
        pattern = re.compile(r"^error \[([a-z-]+)\](?: node (\d+))?", re.M)
        self.until(lambda: pattern.search(printed()), "a failure")
        code, node = pattern.search(printed()).groups()
        return code, node and int(node)

    def finish(self):
        assert {agent.wait(1800).returncode for agent in self.agents.values()} == {0}, self.last_output()
        assert not any(map(self.pods.pids, range(self.pods.count)))
