"""`python -m harness.training.smoke JOB.json`: one worker of one stage of `--smoke`.

Every result is checked against values that each rank can work out alone.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from harness.protocol.events import Fatal, Measure, Phase, emit
from harness.protocol.job import Job, dtype_of
from harness.protocol.parallel_dims import ParallelDims
from harness.training import cpu_shims
from netprobe.support.errors import Exit

_REPEATS = 3
_ELEMENTS = {"cpu": 2**19, "xpu": 2**24}
_MATRIX_SIDE = {"cpu": 256, "xpu": 4096}


class WrongResult(Exception):
    pass


class SmokeTest:
    def __init__(self, job: Job) -> None:
        self._job, self._device = job, job.shape.device
        self._dtype = dtype_of(job.recipe, job.shape)
        self._pattern = np.arange(_ELEMENTS[self._device], dtype="float32") % 251

    def run(self) -> None:
        paddle.set_device(self._device)
        if dist.get_world_size() == 1:
            self._multiply()
        else:
            for name, group in self._groups().items():
                self._all_gather(name, group)  # first, since it can tell whose data is wrong
                self._all_reduce(name, group)
                self._ring(f"{name} send/receive", group.ranks, group)
            nproc = self._job.shape.nproc_per_node
            if dist.get_world_size() > nproc:
                rail = list(range(dist.get_rank() % nproc, dist.get_world_size(), nproc))
                self._ring("link to the next node", rail, dist.get_group(0))
        self._train()

    def _groups(self) -> dict[str, Any]:
        """Make the groups to test: the recipe's own if this stage has all workers, else one of the node's workers."""
        parallel, world = self._job.recipe.parallel, dist.get_world_size()
        whole_job = world == self._job.shape.world_size
        dims = self._job.shape.dims(parallel) if whole_job else ParallelDims(world)
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {
            "dp_degree": dims.dp,
            "mp_degree": dims.tp,
            "pp_degree": dims.pp,
            "sharding_degree": dims.sharding,
        }
        emit(Phase("fleet.init"))
        fleet.init(is_collective=True, strategy=strategy)
        topology = fleet.get_hybrid_communicate_group()
        groups = {
            "tp": topology.get_model_parallel_group(),
            "pp": topology.get_pipe_parallel_group(),
            "sharding": topology.get_sharding_parallel_group(),
            "dp" if whole_job else "node": topology.get_data_parallel_group(),
        }
        return {name: group for name, group in groups.items() if group.nranks > 1}

    def _timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        """Time a few runs and return the fastest, because the first one also includes the set-up."""
        times = []
        for _ in range(_REPEATS + 1):
            started = time.perf_counter()
            result = work()
            if self._device == "xpu":
                paddle.device.synchronize()
            times.append(time.perf_counter() - started)
        return result, min(times)

    def _values(self, rank: int) -> Any:
        return self._pattern + rank % 64  # whole numbers, whose sums float32 holds exactly

    def _multiply(self) -> None:
        emit(Phase("matrix product"))
        side = _MATRIX_SIDE[self._device]
        matrix = np.random.default_rng(0).integers(-1, 2, (side, side)).astype("float32")
        tensor = paddle.to_tensor(matrix).astype(self._dtype)
        product, seconds = self._timed(lambda: paddle.matmul(tensor, tensor))
        if not np.allclose(product[:16].astype("float32").numpy(), matrix[:16] @ matrix, rtol=0.02, atol=0.5):
            raise WrongResult(f"a {self._dtype} matrix product is wrong")
        emit(Measure(name="matrix product", value=2 * side**3 / seconds / 1e9, unit="GFLOP/s"))

    def _all_gather(self, name: str, group: Any) -> None:
        emit(Phase(f"{name} all-gather"))
        own = paddle.to_tensor(self._values(dist.get_rank()))

        def gather() -> list[Any]:
            parts: list[Any] = []
            dist.all_gather(parts, own, group)
            return parts

        parts, seconds = self._timed(gather)
        for rank, part in zip(group.ranks, parts, strict=True):
            if not np.array_equal(part.numpy(), self._values(rank)):
                raise WrongResult(f"in the {name} all-gather, the part from rank {rank} arrived wrong")
        self._bandwidth(f"{name} all-gather", group.nranks - 1, seconds)

    def _all_reduce(self, name: str, group: Any) -> None:
        emit(Phase(f"{name} all-reduce"))
        own = paddle.to_tensor(self._values(dist.get_rank()))

        def reduce() -> Any:
            total = own.clone()
            dist.all_reduce(total, group=group)
            return total

        total, seconds = self._timed(reduce)
        if not np.array_equal(total.numpy(), self._pattern * group.nranks + sum(rank % 64 for rank in group.ranks)):
            raise WrongResult(f"the {name} all-reduce gave a wrong sum")
        self._bandwidth(f"{name} all-reduce", 2 * (group.nranks - 1) / group.nranks, seconds)

    def _ring(self, name: str, ranks: list[int], group: Any) -> None:
        """Send data to each neighbour and back. Even hops go before odd ones, so that the ranks cannot deadlock."""
        emit(Phase(name))
        hops = [(ranks[index], ranks[(index + 1) % len(ranks)]) for index in range(len(ranks))]
        me = dist.get_rank()
        own, received = paddle.to_tensor(self._values(me)), paddle.zeros([len(self._pattern)])
        for first, second in (hop for hop in hops[::2] + hops[1::2] if me in hop):
            peer = first + second - me
            steps = [(dist.send, own), (dist.recv, received)][:: 1 if me == first else -1]
            _, seconds = self._timed(lambda steps=steps, peer=peer: [call(data, peer, group) for call, data in steps])  # type: ignore[misc]
            if not np.array_equal(received.numpy(), self._values(peer)):
                raise WrongResult(f"in the {name}, the data from rank {peer} arrived wrong")
            if me == first:
                self._bandwidth(name, 2, seconds)

    def _bandwidth(self, name: str, buffers_moved: float, seconds: float) -> None:
        emit(Measure(name=name, value=buffers_moved * self._pattern.nbytes / seconds / 1e9, unit="GB/s"))

    def _train(self) -> None:
        emit(Phase("training step"))
        paddle.seed(0)
        model = paddle.nn.Sequential(paddle.nn.Embedding(64, 64), paddle.nn.Silu(), paddle.nn.Linear(64, 64))
        optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
        # Rolled on the host, because a P800 has `roll` only for float32.
        tokens, losses = paddle.to_tensor(np.roll(np.arange(64, dtype="int64"), dist.get_rank())), []
        for _ in range(3):
            with paddle.amp.auto_cast(self._dtype != "float32", dtype=self._dtype.replace("float32", "float16")):
                loss = paddle.nn.functional.cross_entropy(model(tokens), (tokens + 1) % 64)
            loss.backward()
            for parameter in model.parameters() if dist.get_world_size() > 1 else []:
                dist.all_reduce(parameter.grad)
            optimizer.step()
            optimizer.clear_grad()
            losses.append(loss.item())
        if not losses[-1] < losses[0]:
            raise WrongResult(f"the loss of a tiny {self._dtype} model did not fall: {losses}")
        if dist.get_world_size() > 1:
            dist.barrier()  # rank 0 holds the store, so it must not leave first


def main() -> int:
    cpu_shims.install()
    try:
        SmokeTest(Job.read(sys.argv[1])).run()
    except WrongResult as wrong:
        fix = "Take this node, or the one that the data came from, out of the job, and have its card and NIC checked."
        emit(Fatal(code="worker-error", message=str(wrong), fix=fix))
        return Exit.TRAINING_FAILED
    return Exit.DONE


if __name__ == "__main__":
    os._exit(main())  # Paddle's teardown can abort when a peer has gone first
