"""A script that uses `harness.api`, without Paddle. Usage: api_job.py STEPS [MISHAP STEP]

It saves every fifth step. The mishap strikes the last rank in the first attempt: raise, or chatter (hang and print).
"""

import os
import sys
import time

from harness import api
from tests.rigs.commands import wait_until

steps, mishap, at = int(sys.argv[1]), "".join(sys.argv[2:3]), int("".join(sys.argv[3:4]) or 0)
rank, last_rank = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1
saved = api.output_dir() / f"saved-{rank}"
for step in range(int(saved.read_text()) + 1 if saved.exists() else 1, steps + 1):
    time.sleep(0.05)
    if step == at and not api.restart_count():
        while mishap == "chatter":
            print("still waiting")
            time.sleep(0.2)
        # The ranks meet here, as in a collective: the last one fails once rank 0 has come, and the others wait.
        (api.output_dir() / f"came-{rank}").touch()
        wait_until(lambda: rank == last_rank and (api.output_dir() / "came-0").exists(), "the mishap", 100)
        raise ValueError("a bad batch")
    if rank == 0:
        api.report(step, loss=1 / step, tokens=100, reward=step / 10)
    stopping = api.should_stop()
    if stopping:
        time.sleep(0.5)
        print(f"rank {rank} saved step {step} for the stop")
    if stopping or step % 5 == 0:
        saved.with_suffix(".new").write_text(str(step))
        saved.with_suffix(".new").replace(saved)
    if stopping:
        break
