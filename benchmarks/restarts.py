"""What the three launchers do about a fault in a running job, when each may restart it.

    python -m benchmarks.restarts [NAME ...]

Needs root, etcd and `.venv-etcd3`. The nodes' output is kept in runs/restarts/NAME/.
"""

import contextlib
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.fault_outcomes import LAUNCHERS, FaultOutcome, NodeEnd, judge, table
from benchmarks.launchers import collective_times, harness
from tests.deploy.programs import program
from tests.rigs.commands import REFERENCE_PYTHON, ROOT
from tests.rigs.pods import MASTER_PORT, Pods, address

LIMIT_S = 100
START_LIMIT_S, STEADY_S = 60, 8
RESTARTS = 3
SHRINK_AFTER_S = 10
HANG_TIMEOUT_S = 10
JOB = Path(__file__).with_name("restart_job.py")
OUTPUTS = ROOT / "runs/restarts"
# etcd3's generated code is too old for the compiled protobuf.
_WITH_ETCD3 = {"PYTHONPATH": ROOT / ".venv-etcd3", "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}


def _workers(pods: Pods, pod: int) -> list[psutil.Process]:
    return [psutil.Process(pid) for pid in pods.pids(pod) if (pods.folder / f"worker-{pid}").exists()]


def _kill_rank(pods: Pods) -> None:
    _workers(pods, 1)[0].kill()


def _stop_rank(pods: Pods) -> None:
    _workers(pods, 1)[0].suspend()


def _block_ports(pods: Pods) -> None:
    pods.firewall(1, 'iifname != "lo" tcp flags syn / syn,ack reject')
    _kill_rank(pods)
    time.sleep(20)
    pods.clear_firewall(1)


def _freeze(pod: int, seconds: float) -> Callable[[Pods], None]:
    def freeze(pods: Pods) -> None:
        processes = list(map(psutil.Process, pods.pids(pod)))
        for process in processes:
            process.suspend()
        time.sleep(seconds)
        for process in processes:
            process.resume()

    return freeze


def _lose_node(pods: Pods) -> None:
    processes = list(map(psutil.Process, pods.pids(_lost_pod(pods))))
    for act in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another die
        for process in processes:
            act(process)


def _lost_pod(pods: Pods) -> int:
    """Each launcher has its own idea of which node is the spare."""
    return next(pod for pod in range(1, pods.count) if _workers(pods, pod))


def _break_script(pods: Pods) -> None:
    (pods.folder / "broken").touch()
    _kill_rank(pods)


@dataclass(frozen=True)
class Case:
    name: str
    strike: Callable[[Pods], None]
    """It returns when the fault is over."""
    cause: str
    nodes: int = 2
    most: int = 2
    """At most this many nodes train, and at least two."""


_NAMES_A_LOST_NODE = r"node \d stopped|(closed|reset) by peer"  # gloo prints either, with the peer's address
CASES = [
    Case("rank-1-is-killed-once", _kill_rank, r"SIGKILL|code -9"),
    Case("rank-1-is-stopped-once", _stop_rank, r"rank 1.* stopped"),
    Case("ports-are-blocked-for-20-s-in-a-restart", _block_ports, r"firewall"),
    Case("node-1-freezes-for-20-s", _freeze(1, 20), r"node 1 (stopped|did not run)"),
    Case("node-0-freezes-for-40-s", _freeze(0, 40), r"node 0 (stopped|did not run)"),
    Case("a-node-is-lost-and-there-is-a-spare", _lose_node, _NAMES_A_LOST_NODE, nodes=3),
    Case("a-node-is-lost-and-the-job-may-shrink", _lose_node, _NAMES_A_LOST_NODE, nodes=3, most=3),
    Case("the-script-fails-at-every-start", _break_script, r"KeyError"),
]


def command(launcher: str, case: Case, pod: int) -> list[object]:
    counts = "2" if case.most == 2 else f"2:{case.most}"
    if launcher == "harness":
        recovery = {"max_restarts": RESTARTS, "shrink_after": SHRINK_AFTER_S, "hang_timeout": HANG_TIMEOUT_S}
        cluster = {"nnodes": case.nodes, "spares": case.nodes - case.most, "min_nodes": 2 if case.most > 2 else "null"}
        keys = [f"recovery.{k}={v}" for k, v in recovery.items()] + [f"cluster.{k}={v}" for k, v in cluster.items()]
        return harness(*keys, "--", sys.executable, JOB, "paddle")
    if launcher == "torchrun":
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=pod-0:{MASTER_PORT}"]
        meeting.append(f"--rdzv-conf=last_call_timeout={SHRINK_AFTER_S}")
        options = [f"--nnodes={counts}", f"--max-restarts={RESTARTS}", *meeting]
        return [REFERENCE_PYTHON, "-m", "torch.distributed.run", *options, JOB, "torch"]
    options = [f"--master=etcd://{address(case.nodes)}:2379", f"--nnodes={counts}", f"--max_restart={RESTARTS}"]
    options += ["--elastic_level=1", f"--elastic_timeout={SHRINK_AFTER_S}", "--job_id=job", f"--log_dir=log-{pod}"]
    return [sys.executable, "-m", "paddle.distributed.launch", *options, JOB, "paddle"]


def run(launcher: str, case: Case, starting: threading.Lock) -> FaultOutcome:
    """The last pod runs etcd for Paddle's launcher, so that no fault touches it."""
    with tempfile.TemporaryDirectory() as folder, Pods(case.nodes + 1, folder, nics=("eth0",)) as pods:
        stock = launcher == LAUNCHERS[0]
        with starting:
            if stock:
                url = f"http://{address(case.nodes)}:2379"
                etcd = [program("etcd"), "--listen-client-urls", url, "--advertise-client-urls", url]
                pods.start(case.nodes, etcd).wait_for("ready to serve client requests")
            nodes = []
            for pod in range(case.nodes):
                if pod == case.most and launcher != "harness":  # they know no spares, so one comes when the rest train
                    _trains_steadily(pods, case)
                nodes.append(pods.start(pod, command(launcher, case, pod), _WITH_ETCD3 if stock else None))
            trains = _trains_steadily(pods, case)
        lost = _lost_pod(pods) if trains and case.strike is _lose_node else None
        started = time.time()
        if trains:
            case.strike(pods)
            (pods.folder / "over").touch()
        while trains and any(node.returncode is None for node in nodes) and time.time() - started < LIMIT_S:
            time.sleep(0.1)
        ended, ends = time.time(), [NodeEnd(node.returncode, node.output) for node in nodes]
    (OUTPUTS / case.name).mkdir(parents=True, exist_ok=True)
    for pod, end in enumerate(ends):
        (OUTPUTS / case.name / f"{launcher}-{pod}.log").write_text(f"{end.output}\nexit code: {end.exit_code}\n")
    left = [end for pod, end in enumerate(ends) if pod != lost]
    outcome = judge(case.cause, left, started, ended)
    if not trains:
        outcome = replace(outcome, note="before the fault, with this many nodes")
    elif outcome.kind != "trains" and all(times := [collective_times(end.output) for end in left]):
        outcome = FaultOutcome("trains", max(map(max, times)) - started, "but not all nodes exit 0")
    print(f"{case.name}, {launcher}: {outcome}", file=sys.stderr)
    return outcome


def _trains_steadily(pods: Pods, case: Case) -> bool:
    """Wait until the same workers have trained for a while: some launchers restart the job when a node joins."""
    deadline, seen, since = time.monotonic() + START_LIMIT_S, [], 0.0
    while (now := time.monotonic()) < deadline:
        with contextlib.suppress(psutil.NoSuchProcess):
            if (workers := [worker for pod in range(case.nodes) for worker in _workers(pods, pod)]) != seen:
                seen, since = workers, now
        if len(seen) == case.most and now - since > (STEADY_S if case.nodes > 2 else 1):
            return True
        time.sleep(0.2)
    return False


def main(names: list[str]) -> None:
    if unknown := set(names) - {case.name for case in CASES}:
        sys.exit(f"no such fault: {', '.join(unknown)}. There are: {', '.join(case.name for case in CASES)}")
    starting = threading.Lock()
    with ThreadPoolExecutor(3) as pool:  # they mostly wait
        cases = [case for case in CASES if case.name in names or not names]
        runs = {case.name: [pool.submit(run, launcher, case, starting) for launcher in LAUNCHERS] for case in cases}
        print(table("fault, with restarts", [(name, [each.result() for each in row]) for name, row in runs.items()]))


if __name__ == "__main__":
    main(sys.argv[1:])
