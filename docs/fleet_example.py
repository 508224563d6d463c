"""A fleet script that uses `harness.api`: it reports its loss, saves when it is told to stop, and resumes."""

import os
import sys
from pathlib import Path

import paddle
from paddle.distributed import fleet

from harness import api

STEPS, SAVE_EVERY = int(sys.argv[1]) if len(sys.argv) > 1 else 300, 50

fleet.init(is_collective=True)
paddle.seed(0)
layer = paddle.nn.Linear(16, 1)
model = fleet.distributed_model(layer)
optimizer = fleet.distributed_optimizer(paddle.optimizer.Adam(0.01, parameters=layer.parameters()))

checkpoint, done = (api.output_dir() or Path()) / "state.pdparams", 0
if checkpoint.exists():
    state = paddle.load(str(checkpoint))
    layer.set_state_dict(state["model"])
    optimizer.set_state_dict(state["optimizer"])
    done = state["step"]

for step in range(done + 1, STEPS + 1):
    paddle.seed(step * fleet.worker_num() + fleet.worker_index())  # a resumed run gets the same batches
    inputs = paddle.randn([32, 16])
    loss = paddle.nn.functional.mse_loss(model(inputs), inputs.sum(axis=1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    api.report(step, loss=loss)

    # All ranks must stop after the same step.
    stopping = paddle.to_tensor([float(api.should_stop())])
    if fleet.worker_num() > 1:
        paddle.distributed.all_reduce(stopping)
    if fleet.is_first_worker() and (stopping.item() or step % SAVE_EVERY == 0 or step == STEPS):
        draft = f"{checkpoint}.new"
        paddle.save({"model": layer.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
        os.replace(draft, checkpoint)  # a kill cannot leave half a file
    if stopping.item():
        break
