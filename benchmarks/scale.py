"""How the preflight grows: real pods with five NICs, and the decision alone for simulated large jobs.

    python -m benchmarks.scale

Needs root, and for 64 pods a neighbour table beyond Linux's default (net.ipv4.neigh.default.gc_thresh3).
"""

import json
import statistics
import sys
import tempfile
import time

from benchmarks.targets import at_most
from netprobe.control.link import frame
from netprobe.decide.verdict import Evidence, Judge
from netprobe.records.inventory import Node
from netprobe.records.settings import Settings
from netprobe.support.decoding import decode
from tests.preflight.simulation import make_nodes, simulate_probes
from tests.rigs.pods import Pods

ROUNDS = 3


def real_preflight(count: int) -> float:
    times = []
    with tempfile.TemporaryDirectory() as folder, Pods(count, folder) as pods:
        for _ in range(ROUNDS):
            started = time.monotonic()
            nodes = pods.start_all([sys.executable, "-m", "netprobe"])
            assert not any(node.process.wait() for node in nodes), nodes[0].output
            times.append(time.monotonic() - started)
            assert "warning" not in nodes[0].output, nodes[0].output
    return statistics.median(times)


def simulated_decision(count: int) -> tuple[float, int]:
    """Seconds on node 0, from the JSON to the verdict, and the bytes of that JSON. Node 7's first NIC is dead."""
    nodes = make_nodes(count, 5)
    evidence = simulate_probes(
        Judge(nodes, Settings()), lambda _, node, nic, __: "timeout" if (node, nic) == (7, "net0") else "ok"
    )
    inventories, probes = ([frame({"value": value})[4:] for value in values] for values in (nodes, evidence))
    started = time.monotonic()
    judge = Judge([decode(Node, json.loads(message)["value"]) for message in inventories], Settings())
    judge.weigh([decode(Evidence, json.loads(message)["value"]) for message in probes])
    assert judge.verdict([]).assignments[7].socket_nic == "net1"
    return time.monotonic() - started, sum(map(len, inventories + probes))


def main() -> None:
    small, large = real_preflight(8), real_preflight(64)
    print("| pods with five NICs | seconds | of 8 pods' | target |\n|---|---|---|---|")
    print(f"| 8 | {small:.2f} | 1 | |\n| 64 | {large:.2f} | {large / small:.1f} | {at_most(large / small, 12)} |")
    print("\n| simulated nodes | seconds to decide | MiB of observations to node 0 | KiB a node |\n|---|---|---|---|")
    for count in (64, 256, 1024, 4096):
        seconds, size = simulated_decision(count)
        print(f"| {count:,} | {seconds:.2f} | {size / 2**20:.1f} | {size / count / 1024:.1f} |")


if __name__ == "__main__":
    main()
