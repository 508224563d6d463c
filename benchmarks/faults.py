"""What `paddle.distributed.launch`, `torchrun` and the harness do about each fault, and how long they take.

    python -m benchmarks.faults [NAME ...]

Each runs one all-reduce on pods of its own. One that has not ended on every node after 30 s "hangs". A failure "names
the cause" if some node's output matches the fault's pattern in CAUSES, and otherwise "misleads". Needs root.
"""

import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.launchers import FLEET_JOB, collective_times, harness, stock, torchrun
from tests.rigs.faults import FATAL, HEALED, HEALTHY, Fault
from tests.rigs.pods import Pods, Running, address

LIMIT_S = 30
LAUNCHERS = ("paddle.distributed.launch", "torchrun", "harness")
TORCH_JOB = """import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
time.sleep(float((sys.argv[1:] or [0])[0]))
dist.new_group()
total = torch.ones(1)
dist.all_reduce(total)
print(f"collective: rank {dist.get_rank()} sum {total.item():g} at {time.time():.3f}", flush=True)
dist.barrier()
dist.destroy_process_group()
"""
CAUSES = {
    "hostname-misleading": r"hostname|name resolution|127\.0\.1\.1",
    "proxy-variable": r"proxy",
    "nic-unusable": r"Unable to find address for|IPv6|no route|unreachable",
    "tcp-intercepted": r"proxy or NAT|sidecar",
    "tcp-blocked": r"firewall|--network host",
    "mtu-black-hole": r"\bMTU\b",
    "port-busy": r"already in use|EADDRINUSE|is held by",
    "rank-conflict": r"claim rank|duplicate",
    "job-mismatch": r"another job|expects \d+ nodes|already in use|EADDRINUSE",
    "node-missing": r"did not join|clients joined",
    "master-unreachable": r"could not reach node 0|timed out .* connect",
}
IDLE_S = 7
CUTS = [
    Fault("sidecar-cuts-idle-connections", lambda p: p.sidecar(0, "meta l4proto tcp", idle_s=5), "tcp-intercepted"),
]
"""Here the job pauses after connecting, as one that loads a model does."""


def command(launcher: str, fault: Fault, pods: Pods, pod: int, env: dict[str, object]) -> list[object]:
    place, pause = pods.place(pod) | env, [IDLE_S] * (fault in CUTS)
    if launcher == "harness":
        return harness(*fault.overrides, "--", sys.executable, FLEET_JOB, *pause)
    if launcher == "torchrun":
        return torchrun(place, "torch_job.py", *pause)
    # It serves only on a literal address, so it gets the one behind the name, if there is one yet.
    named = re.search(r"(\S+) pod-0$", (pods.folder / f".hosts-{pod}").read_text(), re.M)
    line = stock(pods, pod, place, FLEET_JOB, *pause)
    return [str(word).replace(address(0), named[1] if named else "pod-0") for word in line]


def idle(pods: Pods) -> bool:
    """Whether the next run may start beside this one, which only waits."""
    try:
        processes = [psutil.Process(pid) for pod in range(pods.count) for pid in pods.pids(pod)]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(1)
        return sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.2
    except psutil.Error:
        return False


def judge(fault: Fault, nodes: list[Running], started: float, ended: float) -> str:
    outputs = [node.output for node in nodes]
    if all(map(collective_times, outputs)) and not any(node.returncode for node in nodes):
        alarm = ", false alarm" if fault.code is None and "warning [" in outputs[0] else ""
        return f"trains, {max(collective_times(output)[0] for output in outputs) - started:.0f} s{alarm}"
    failed = [node.output for node in nodes if node.returncode]
    named = any(re.search(CAUSES.get(fault.code or "", "$^"), output) for output in failed)
    if any(node.returncode is None for node in nodes):
        return "hangs" + ("; one node names the cause" if named else "; one node misleads" if failed else "")
    return f"{'names the cause' if named else 'misleads'}, {ended - started:.0f} s"


def run(launcher: str, fault: Fault, turn: threading.Semaphore) -> str:
    turn.acquire()
    holding = True
    try:
        with tempfile.TemporaryDirectory() as folder, Pods(fault.pods, folder) as pods:
            Path(folder, "torch_job.py").write_text(TORCH_JOB)
            envs = fault.inject(pods) or [{}] * fault.pods
            pods.settle()
            started = time.time()
            nodes = pods.start_all(lambda pod: command(launcher, fault, pods, pod, envs[pod]), envs.__getitem__)
            while any(node.returncode is None for node in nodes) and time.time() - started < LIMIT_S:
                if holding and time.time() - started > 5 and idle(pods):
                    holding = False
                    turn.release()
                time.sleep(0.1)
            return judge(fault, nodes, started, time.time())
    finally:
        if holding:
            turn.release()


def main() -> None:
    # A pin is a recipe's key, which the other launchers do not have.
    faults = [
        f for f in (*HEALTHY, *CUTS, *HEALED, *FATAL) if "pinned" not in f.name and f.name in (sys.argv[1:] or [f.name])
    ]
    turn = threading.Semaphore()
    print(f"| fault | {' | '.join(LAUNCHERS)} |\n|---|---|---|---|")
    with ThreadPoolExecutor(6) as pool:
        rows = [[pool.submit(run, launcher, fault, turn) for launcher in LAUNCHERS] for fault in faults]
        for fault, row in zip(faults, rows, strict=True):
            print(f"| {fault.name} | {' | '.join(cell.result() for cell in row)} |", flush=True)


if __name__ == "__main__":
    main()
