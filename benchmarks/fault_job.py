"""The job of the fault matrix, alike in both frameworks: connect, make a new group, all-reduce 1 MiB.

    fault_job.py paddle|torch [MISHAP]

`pause` leaves all connections idle, as loading a model does. The other mishaps befall rank 1 before the all-reduce.
"""

import os
import signal
import sys
import time
from pathlib import Path

ELEMENTS = 2**18
PAUSE_S = 7
SIGNALS = {"crash": signal.SIGSEGV, "die": signal.SIGKILL, "freeze": signal.SIGSTOP}
"""Not by their own names: a launcher that prints its arguments would seem to name the cause."""


def suffer(mishap: str) -> None:
    if mishap == "raise":
        raise KeyError("label")
    if mishap == "wait":
        Path("connected").touch()
        time.sleep(600)
    if mishap in SIGNALS:
        os.kill(os.getpid(), SIGNALS[mishap])


def main(framework: str, mishap: str = "") -> None:
    if framework == "paddle":
        import paddle as tensors
        import paddle.distributed as dist

        dist.init_parallel_env()
    else:
        import torch as tensors
        import torch.distributed as dist

        dist.init_process_group("gloo")
    time.sleep(PAUSE_S if mishap == "pause" else 0)
    dist.new_group()  # goes to the store, as the first collective does on XPU
    dist.barrier()
    if dist.get_rank() == 1:
        suffer(mishap)
    total = tensors.ones([ELEMENTS])
    dist.all_reduce(total)
    assert total[-1].item() == dist.get_world_size()
    print(f"collective: rank {dist.get_rank()} sum {total[-1].item():g} at {time.time():.3f}", flush=True)
    dist.barrier()
    if framework == "torch":
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
