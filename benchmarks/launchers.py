"""The command lines of the launchers that are compared, for the pods of tests/rigs."""

import re
import sys

from tests.rigs.commands import REFERENCE_PYTHON, ROOT
from tests.rigs.pods import MASTER_PORT, Pods, address

FLEET_JOB = ROOT / "tests/scripts/fleet_job.py"


def stock(pods: Pods, pod: int, place: dict[str, object], *script: object) -> list[object]:
    """Given node 0's address, since it does not serve on a name."""
    where = ["--master", f"{address(0)}:{MASTER_PORT}", "--nnodes", place["NNODES"], "--rank", place["NODE_RANK"]]
    return [sys.executable, "-m", "paddle.distributed.launch", *where, "--log_dir", pods.folder / f"log-{pod}", *script]


def torchrun(place: dict[str, object], *script: object) -> list[object]:
    where = ["--master-addr", place["MASTER_ADDR"], "--master-port", MASTER_PORT]
    where += ["--nnodes", place["NNODES"], "--node-rank", place["NODE_RANK"]]
    return [REFERENCE_PYTHON, "-m", "torch.distributed.run", *where, *script]


def harness(*arguments: object) -> list[object]:
    return [sys.executable, "-m", "harness.run", *arguments]


def collective_times(output: str) -> list[float]:
    """When the job's script finished each of its first collectives."""
    return [float(stamp) for stamp in re.findall(r"^collective: rank \d+ sum \d+ at ([0-9.]+)", output, re.M)]
