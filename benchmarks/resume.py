"""The time from a kill to the end of the next step, with a 302M model."""

import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.large_jobs import COMMAND, events, write_recipe
from harness.examples.tiny_model import write_tiny_model
from tests.rigs.commands import wait_until
from tests.rigs.nodes import LoopbackNodes

KILLS = 3
MODEL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 18, "initializer_range": 0.02}
MODEL |= {"num_attention_heads": 16, "num_key_value_heads": 16}


def measure(folder: Path) -> list[tuple[float, float]]:
    """Return, for each kill, the seconds until the weights are loaded, and until the first step is done."""
    run_dir = folder / "run"
    log, results = run_dir / "node-0/worker-0.log", []

    def steps_done() -> int:
        return log.read_text().count(" - loss: ")

    with LoopbackNodes(1, folder) as nodes:
        agent = nodes.start(0, [*COMMAND, f"recovery.max_restarts={KILLS}"])
        agent.wait_for("saved checkpoint-4", 300)
        for _ in range(KILLS):
            killed = time.time()
            psutil.Process(agent.process.pid).children(recursive=True)[-1].kill()
            wait_until(lambda: events(run_dir, "begin")[-1]["time"] > killed, "the restart")  # noqa: B023
            before = steps_done()
            wait_until(lambda: steps_done() > before, "the next step")  # noqa: B023
            results.append((events(run_dir, "begin")[-1]["time"] - killed, time.time() - killed))
    return results


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_tiny_model((folder := Path(name)) / "base", **MODEL)
        write_recipe(folder, max_steps=100, save_steps=4)
        loaded, done = zip(*measure(folder), strict=True)
    print("| Seconds from a kill until the weights are loaded | until the next step is done (range) |\n|---|---|")
    print(f"| {median(loaded):.1f} | {median(done):.1f} ({min(done):.1f}-{max(done):.1f}) |")


if __name__ == "__main__":
    main()
