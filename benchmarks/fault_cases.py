"""The rows of the fault matrix: those of the tests, faults that strike a running job, and what naming each takes."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from tests.rigs.faults import FATAL, HEALED, HEALTHY, Fault, on_all
from tests.rigs.pods import MASTER_PORT, STORE_PORT, Pods

_CAUSES = {
    "hostname-misleading": r"Unable to resolve hostname|name resolution|127\.0\.[01]\.1\]|198\.19\.0\.1",
    "proxy-variable": r"proxy",
    "nic-unusable": r"Unable to find address for|IPv[46]|Address family",
    "tcp-intercepted": r"sidecar",
    "tcp-blocked": r"firewall|--network host",
    "mtu-black-hole": r"\bMTU\b",
    "mtu-mismatch": r"\bMTU\b",
    "nic-names-differ": r"Unable to find address for",
    "port-busy": r"already in use|EADDRINUSE|is held by",
    "rank-conflict": r"claim rank|[Dd]uplicate",
    "job-mismatch": r"another job|expects \d+ nodes|already in use|EADDRINUSE",
    "node-missing": r"did not join|clients joined",
    "master-unreachable": r"could not reach node 0|timed out .* connect",
}
"""By the fault's code. An error names the cause if it has these words."""


@dataclass(frozen=True)
class Case:
    name: str
    inject: Callable[[Pods], object] = lambda pods: None
    """It may return each pod's extra environment."""
    cause: str | None = None
    """None for a healthy cluster."""
    pods: int = 2
    overrides: list[str] = field(default_factory=list)
    mishap: str = ""
    """For fault_job.py."""
    vanishes: int | None = None
    """A pod that is killed, and so can say nothing."""

    @classmethod
    def of(cls, fault: Fault) -> "Case":
        return cls(fault.name, fault.inject, fault.code and _CAUSES[fault.code], fault.pods, fault.overrides)


def _on_store(cut: Callable[[Pods, str], None]) -> Callable[[Pods], object]:
    """torchrun's store is on the master port, and the other two are told to use the next one."""

    def inject(pods: Pods) -> object:
        cut(pods, f"{{ {MASTER_PORT}, {STORE_PORT} }}")
        return [{"PORT_RANGE": f"{STORE_PORT}:{STORE_PORT}", "FLAGS_FIXED_PORT": 6070}] * pods.count

    return inject


def _kill_pod_1(pods: Pods) -> None:
    def strike() -> None:
        while pods.folder.exists() and not (pods.folder / "connected").exists():
            time.sleep(0.05)
        # Stopped first, so that no process sees another one die.
        processes = [psutil.Process(pid) for pid in pods.pids(1)]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                act(process)

    threading.Thread(target=strike, daemon=True).start()


def _idle_cut(name: str, inject: Callable[[Pods], object]) -> Case:
    return Case(name, inject, r"sidecar|firewall", overrides=[f"network.store_port={STORE_PORT}"], mishap="pause")


def _from_tests(faults: list[Fault]) -> list[Case]:
    """A pin is a recipe's key, which the other launchers do not have."""
    return [Case.of(fault) for fault in faults if "pinned" not in fault.name]


_HANG_TIMEOUT = ["recovery.hang_timeout=10"]
GROUPS = {
    "healthy cluster": [*_from_tests(HEALTHY), Case("idle-connections", mishap="pause", overrides=_HANG_TIMEOUT)],
    "idle connections are cut": [
        _idle_cut("sidecar-on-the-store", _on_store(lambda pods, ports: pods.sidecar(0, f"tcp dport {ports}", 5))),
        _idle_cut(
            "firewall-resets-the-store",
            _on_store(lambda pods, ports: pods.forgetful_firewall(0, "reject with tcp reset", ports, 5)),
        ),
        _idle_cut(
            "firewall-drops-the-store", _on_store(lambda pods, ports: pods.forgetful_firewall(0, "drop", ports, 5))
        ),
        _idle_cut("sidecars-on-every-port", on_all(lambda pods, pod: pods.sidecar(pod, "meta l4proto tcp", 5))),
    ],
    "network fault with a way round": _from_tests(HEALED),
    "network fault without one": _from_tests(FATAL),
    "fault in a running job": [
        Case("rank-1-raises", cause=r"KeyError", mishap="raise"),
        Case("rank-1-segfaults", cause=r"SIGSEGV|Segmentation fault", mishap="crash"),
        Case("rank-1-is-killed", cause=r"SIGKILL|code -9", mishap="die"),
        Case("rank-1-is-stopped", cause=r"rank 1.* stopped", mishap="freeze", overrides=_HANG_TIMEOUT),
        Case(
            "node-1-vanishes",
            _kill_pod_1,
            r"node 1 stopped|(closed|reset) by peer \[198\.18\.0\.2\]",
            mishap="wait",
            vanishes=1,
        ),
    ],
}
