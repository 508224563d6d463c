"""Find the few nodes that explain a set of failed paths, so that one bad node gives one finding and not many."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from netprobe.records.findings import name_nodes

MAX_SUSPECTS = 3

Pair = tuple[int, int]
"""The node that opened the connection, and the node that it connected to."""


@dataclass(frozen=True)
class Suspect:
    """The nodes that are probably at fault, with the failed pairs that they explain."""

    nodes: list[int]
    pairs: set[Pair]
    where: str
    """The paths in words, such as `from nodes 0-1 to node 2`."""


def blame(failed: set[Pair], tested: set[Pair]) -> list[Suspect]:
    """Group the failed pairs by suspect, taking first the node with the most failures."""
    everyone = sorted({rank for pair in failed for rank in pair})
    if failed >= tested and len(everyone) > 2:
        return [Suspect(everyone, failed, "between all nodes")]
    touching: dict[int, set[Pair]] = defaultdict(set)
    for pair in failed:
        for rank in pair:
            touching[rank].add(pair)
    reached = {node for _, node in tested - failed}
    left = Counter({rank: len(pairs) for rank, pairs in touching.items()})
    unexplained = set(failed)
    suspects = []
    while unexplained:
        rank = max(left, key=lambda rank: (left[rank], rank not in reached, len(touching[rank]), rank))
        pairs = touching[rank] & unexplained
        peers = {peer for pair in touching[rank] for peer in pair} - {rank}
        # Between two nodes alone, nothing says which end is at fault.
        suspects.append(Suspect(sorted({rank, *peers}) if len(peers) == 1 else [rank], pairs, _where(rank, pairs)))
        unexplained -= pairs
        left.subtract(end for pair in pairs for end in pair)
        del left[rank]
    if len(suspects) > MAX_SUSPECTS:
        nodes = sorted({rank for suspect in suspects for rank in suspect.nodes})
        return [Suspect(nodes, failed, f"on {len(failed)} of {len(tested)} tested paths, of {name_nodes(nodes)},")]
    return suspects


def _where(rank: int, pairs: set[Pair]) -> str:
    sources = {source for source, node in pairs if node == rank}
    targets = {node for source, node in pairs if source == rank}
    if sources and targets:
        peers = sources | targets
        first, second = ([rank], peers) if len(peers) > 1 else sorted([[rank], [*peers]])
        return f"between {name_nodes(first)} and {name_nodes(second)}"
    return f"from {name_nodes(sources or [rank])} to {name_nodes(targets or [rank])}"
