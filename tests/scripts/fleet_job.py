"""An ordinary fleet script, which knows nothing of the harness.

Usage: fleet_job.py [PAUSE_SECONDS]. It pauses with its store connection idle, as a job does while it loads a model.
"""

import sys
import time

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

dist.init_parallel_env()
if len(sys.argv) > 1:
    time.sleep(float(sys.argv[1]))
    fleet.init(is_collective=True)
total = paddle.full([2**16], dist.get_rank() + 1.0)  # large enough for full-size packets
dist.all_reduce(total)
print(f"collective: rank {dist.get_rank()} sum {total[-1].item():g} at {time.time():.3f}", flush=True)
dist.barrier()
