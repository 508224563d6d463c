"""The job of the `restarts` benchmark, alike in both frameworks: all-reduce until a second after the fault is over.

restart_job.py paddle|torch
"""

import os
import sys
import time
from pathlib import Path

STEPS_AFTER = 10


def main(framework: str) -> None:
    if Path("broken").exists():
        raise KeyError("label")
    if framework == "paddle":
        import paddle as tensors
        import paddle.distributed as dist

        dist.init_parallel_env()
    else:
        import torch as tensors
        import torch.distributed as dist

        dist.init_process_group("gloo")
    steps_left = STEPS_AFTER
    while steps_left:
        over = tensors.ones([1]) * Path("over").exists()
        dist.all_reduce(over)
        Path(f"worker-{os.getpid()}").touch()
        steps_left -= bool(over.item())
        time.sleep(0.1)
    print(f"collective: rank {dist.get_rank()} sum {over.item():g} at {time.time():.3f}", flush=True)
    dist.barrier()
    if framework == "torch":
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
