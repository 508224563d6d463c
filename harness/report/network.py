"""Prepare the preflight's grids and tables for the report. Equal nodes share a row, so that differences stand out."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from netprobe.records.findings import name_nodes
from netprobe.report import NicEntry, NodeEntry, PathEntry, Report
from netprobe.support.redact import Redactor

K = TypeVar("K", bound=Hashable)

MAX_LISTED = 6


@dataclass(frozen=True)
class Cells:
    """A run of adjacent cells in one row of the grid that have the same outcome."""

    source: int
    first: int
    count: int
    outcome: str

    @property
    def level(self) -> str:
        return level_of(self.outcome)


@dataclass(frozen=True)
class Matrix:
    """The grid of TCP results for one NIC name. Rows are the probing nodes, and columns are the probed nodes."""

    nic: str
    role: str
    size: int
    cells: list[Cells]
    passed: int
    tested: int
    faults: list[str]


def level_of(outcome: str) -> str:
    """Return the CSS class for a probe's outcome."""
    return {"ok": "ok", "intercepted": "warning", "not probed": "untested"}.get(outcome, "error")


def matrices(report: Report | None) -> list[Matrix]:
    if not report or len(report.nodes) < 2:
        return []
    by_nic: dict[str, list[PathEntry]] = defaultdict(list)
    for path in sorted(report.paths, key=lambda path: (path.nic, path.source, path.node)):
        if path.outcome != "not probed":
            by_nic[path.nic].append(path)
    found, size = [], max(node.rank for node in report.nodes) + 1  # a lost node leaves a gap
    for name, paths in by_nic.items():
        roles = {role for n in report.nodes for nic in n.nics if nic.name == name for role in nic.role.split("+")}
        role = " and ".join(sorted(roles - {""}, reverse=True)) or "not used"
        passed = sum(level_of(path.outcome) != "error" for path in paths)
        found.append(Matrix(name, role, size, _cells(paths), passed, len(paths), _faults(paths)))
    return found


def _cells(paths: list[PathEntry]) -> list[Cells]:
    runs = itertools.groupby(enumerate(paths), lambda at: (at[1].source, at[1].outcome, at[1].node - at[0]))
    neighbours = ([path for _, path in run] for _, run in runs)
    return [Cells(run[0].source, run[0].node, len(run), run[0].outcome) for run in neighbours]


def _faults(paths: list[PathEntry]) -> list[str]:
    targets = _group((path.node, (path.source, path.outcome)) for path in paths if path.outcome != "ok")
    sources = _group((source, (tuple(nodes), outcome)) for (source, outcome), nodes in targets.items())
    lines = [f"{name_nodes(ranks)} → {name_nodes(nodes)}: {outcome}" for (nodes, outcome), ranks in sources.items()]
    return lines if len(lines) <= MAX_LISTED else [*lines[:MAX_LISTED], f"and {len(lines) - MAX_LISTED} more"]


def nic_table(report: Report | None) -> tuple[list[str], list[tuple[NodeEntry, list[tuple[NicEntry, str] | None]]]]:
    """Return the NIC names, and a row for each node with its NICs and their CSS classes."""
    nodes = report.nodes if report else []
    names = list(dict.fromkeys(nic.name for node in nodes for nic in node.nics))
    rows = []
    for node in nodes:
        own = {nic.name: (nic, level_of(nic.status)) for nic in node.nics}
        rows.append((node, [own.get(name) for name in names]))
    return names, rows


def card_groups(report: Report | None) -> dict[tuple[tuple[str, ...], ...], list[int]]:
    """Map each distinct table of cards to the nodes that have it."""
    return _group((node.rank, _card_rows(node)) for node in (report.nodes if report else []) if node.cards)


def _card_rows(node: NodeEntry) -> tuple[tuple[str, ...], ...]:
    ports = {port.netdev: port for port in node.rdma if port.netdev}
    rows = []
    for slot, (card, rail) in enumerate(zip(node.cards, node.rails or [""] * len(node.cards), strict=False)):
        port = ports.get(rail)
        rdma = f"{port.device}/{port.port}, {port.state}, {port.rate_gbps:g} Gb/s" if port else "–"
        gid = "–" if not port or port.gid_index is None else str(port.gid_index)
        rows.append((str(slot), str(card.index), card.bus_id, rail or "none", rdma, gid))
    return tuple(rows)


def variables(report: Report | None, redactor: Redactor) -> list[tuple[str, str | None, str, list[int]]]:
    """List each variable's name, value (None if it is unset), reason and nodes.

    A node's own address is removed from the reason, so that nodes with the same value can share a row.
    """
    grouped = _group(
        (node.rank, (name, node.env.get(name), node.reasons.get(name, "").replace(f" ({node.address})", "")))
        for node in (report.nodes if report else [])
        for name in node.env | node.reasons
    )
    rows = [
        (name, value and redactor.variable(name, value), why, ranks) for (name, value, why), ranks in grouped.items()
    ]
    return sorted(rows, key=lambda row: (row[0], -len(row[3])))


def _group(pairs: Iterable[tuple[int, K]]) -> dict[K, list[int]]:
    groups: dict[K, list[int]] = defaultdict(list)
    for rank, key in pairs:
        groups[key].append(rank)
    return dict(groups)
