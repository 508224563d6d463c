"""Clusters as records alone, for testing and timing the decisions."""

from netprobe.decide.plan import plan_dials
from netprobe.decide.verdict import Evidence, Judge
from netprobe.records.inventory import Nic, Node, Wishes
from netprobe.records.probes import Path
from netprobe.records.settings import Settings

EPHEMERAL_PORTS = [33000, 46000, 60000]
STORE_PORTS = [8091, 8092]


def make_nodes(count, nics, pins=None, store_ports=STORE_PORTS):
    return [
        Node(
            rank,
            f"pod-{rank}",
            [Nic(f"net{net}", f"198.18.{net * 16 + rank // 256}.{rank % 256}", 20) for net in range(nics)],
            wishes=Wishes(pinned_nic=(pins or {}).get(rank)),
            ephemeral_ports=EPHEMERAL_PORTS,
            store_ports=store_ports if rank == 0 else [],
        )
        for rank in range(count)
    ]


def simulate_probes(judge, outcome):
    """`outcome(source, node, nic, port)` is the network."""
    return [
        Evidence(
            [
                Path(rank, t.node, t.nic, port, outcome(rank, t.node, t.nic, port), rail=t.rail)
                for t in targets
                for port in t.ports
            ]
        )
        for rank, targets in zip(judge.cluster.by_rank, plan_dials(judge.cluster, judge.rails, False), strict=True)
    ]


def decide(nodes, outcome, **settings):
    judge = Judge(nodes, Settings(**settings))
    judge.weigh(simulate_probes(judge, outcome))
    return judge.verdict([])
